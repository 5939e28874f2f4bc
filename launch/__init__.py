"""Ways to start a run. These are scripts of the checkout, not part of the package."""
