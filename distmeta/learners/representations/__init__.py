"""Learners whose product is a set of features."""
