"""An estimator on a device, and its weights on their way in and out."""
