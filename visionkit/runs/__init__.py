"""The run directory: its files, lock and image index. This package does not import torch."""

from visionkit.runs.directory import RunDirectory, RunFile
from visionkit.runs.image_index import ImageIndex, RunImage

__all__ = ["ImageIndex", "RunDirectory", "RunFile", "RunImage"]
