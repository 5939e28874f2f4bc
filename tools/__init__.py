"""Scripts for developing and measuring distmeta."""
