"""What a session leaves on disk: its directories, checkpoints and history."""
