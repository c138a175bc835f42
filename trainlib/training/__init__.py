"""The training loop, one update, one evaluation, and the decision to stop."""
