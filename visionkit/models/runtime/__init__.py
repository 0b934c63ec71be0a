"""Device selection, precision and batching for running a model."""
