"""Training callbacks, one per module."""
