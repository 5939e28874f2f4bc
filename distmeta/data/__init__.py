"""Sources of tasks, in a folder for each kind of data."""
