"""Detection of duplicate images and of frames that show the same scene."""

from visionkit.datasets.duplicates.finder import Duplicates, find_duplicates

__all__ = ["Duplicates", "find_duplicates"]
