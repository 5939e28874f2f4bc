"""The networks that turn gradients into updates."""
