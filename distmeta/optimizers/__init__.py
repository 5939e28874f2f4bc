"""Optax factories."""
