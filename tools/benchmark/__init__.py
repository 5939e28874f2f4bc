"""Times distmeta beside other implementations of second-order MAML."""
