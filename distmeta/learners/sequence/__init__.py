"""Learners that read a task as a sequence, with no inner loop."""
