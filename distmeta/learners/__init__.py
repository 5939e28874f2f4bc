"""The methods, in a folder for each family."""
