"""Tables, plots and the terminal, and what they read of sessions and studies."""
