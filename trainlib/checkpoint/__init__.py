"""One session's files: reading, writing, their schema and their migrations."""
