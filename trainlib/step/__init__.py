"""The kinds of step: from micro-batches to updated parameters."""
