"""Capture a step once, and replay its kernels with none of its Python."""
