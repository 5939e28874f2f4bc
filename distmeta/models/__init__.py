"""The model protocol, its adapters, and the shipped models."""
