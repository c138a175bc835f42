"""What a run leaves on disk: directories, checkpoints and history."""
