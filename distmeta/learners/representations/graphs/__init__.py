"""Learners of new labels on a graph."""
