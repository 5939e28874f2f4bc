"""Flax modules and their fast layers."""
