"""A module's weights on their way in and out."""
