"""Ways to obtain a meta-gradient."""
