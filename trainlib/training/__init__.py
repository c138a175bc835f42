"""One call of `train`: its state, its loop, and when it is saved."""
