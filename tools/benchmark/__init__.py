"""Times distmeta beside other implementations of the same methods."""
