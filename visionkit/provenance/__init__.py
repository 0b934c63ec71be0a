"""Locating a finished run's images, and detecting data leakage between a run and a dataset."""

from visionkit.provenance.leakage import LeakageLevel, compute_leakage_levels, open_with_run_grouping
from visionkit.provenance.search import ImageSearchResult, find_run_images

__all__ = [
    "ImageSearchResult",
    "LeakageLevel",
    "compute_leakage_levels",
    "find_run_images",
    "open_with_run_grouping",
]
