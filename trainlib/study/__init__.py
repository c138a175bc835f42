"""Folds, seeds and grids in one call. It trains through `Trainer`, as a user would."""
