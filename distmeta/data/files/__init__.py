"""Finds and parses the files of any kind of data."""
