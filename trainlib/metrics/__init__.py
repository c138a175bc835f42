"""Values over a pass, the tests that they are what they claim, and early stopping."""
