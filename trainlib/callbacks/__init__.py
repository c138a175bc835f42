"""Callbacks that show a run. They use the trainer as a user would."""
