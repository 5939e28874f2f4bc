"""The files of run directories and exports, and the cache."""
