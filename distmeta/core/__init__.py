"""The protocols, and the few tools that every other package uses."""
