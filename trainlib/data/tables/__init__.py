"""Frames and their columns: values, dates, classes and names."""
