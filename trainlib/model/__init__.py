"""An estimator on a device: its batches, its losses, and passes that train nothing."""
