"""The readers of annotation tools and object detection datasets."""
