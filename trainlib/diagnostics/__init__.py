"""Trials that leave the trainer as they found it: `check`, `find_lr` and `benchmark`."""
