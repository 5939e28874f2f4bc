"""A meta-learned rule that trains a network without labels (Metz et al. 2019)."""
