"""Datasets, their views and splits, and the streams of batches read from them."""
