"""Exports that timm loads without visionkit."""
