"""Content-addressed disk caches of pixels, features and unpacked archives."""
