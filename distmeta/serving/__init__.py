"""A trained model apart from its run: exports, and answers for new inputs."""
