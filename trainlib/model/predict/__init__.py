"""Run `forward` over data, and join its outputs in order."""
