"""The loop: how a run starts or resumes, trains, and is scored."""
