"""The Python functions that implement the CLI commands."""
