"""Linear models that are fitted inside a task."""
