"""Divide a dataset into parts and folds."""
