"""Baseline scripts that do not use visionkit. Each training script prints its test predictions as JSON."""
