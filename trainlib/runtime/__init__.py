"""Devices, precision, random state, processes, signals and compilation."""
