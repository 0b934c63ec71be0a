"""Distillation of a run into a small student."""
