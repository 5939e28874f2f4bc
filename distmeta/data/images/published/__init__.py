"""The standard image sets, as their authors publish them."""
