"""Write `forward` as a file, and check that file."""
