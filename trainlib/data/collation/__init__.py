"""From items to a batch."""
