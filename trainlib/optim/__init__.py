"""Optimizers, schedulers and the average of the weights."""
