"""Readers that turn directories, archives, manifests and in-memory data into datasets."""
