"""Learners that fit a support set and answer queries. Each has a file of its own."""
