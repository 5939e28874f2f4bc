"""Tasks that are made up, and need no file."""
