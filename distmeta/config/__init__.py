"""Builds an experiment from gin recipes. Only this package and the command line know gin."""
