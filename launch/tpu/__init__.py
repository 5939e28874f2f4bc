"""Runs distmeta on Cloud TPU queued resources."""
