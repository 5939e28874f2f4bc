"""Sources of tasks, and the pipeline that batches them. NumPy only."""
