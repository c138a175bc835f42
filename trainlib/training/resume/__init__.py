"""Which session a call of `train` belongs to, and what it starts from."""
