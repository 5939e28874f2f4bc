"""The benchmark of learned optimizers."""
