"""From the user's data to each step's batches, and which items those have held."""
