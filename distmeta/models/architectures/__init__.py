"""The shipped flax modules that are trained from scratch."""
