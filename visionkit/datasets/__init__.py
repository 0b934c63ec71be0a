"""Labelled image datasets: readers, caches, duplicate detection and splitting."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from visionkit.datasets.dataset import ImageDataset
    from visionkit.datasets.formats.protocol import FormatReader, Sample
    from visionkit.datasets.formats.source import DataSource
    from visionkit.datasets.loader import open_data
    from visionkit.datasets.options import DatasetKeywords
    from visionkit.datasets.partition import SplitSettings

__all__ = [
    "DataSource",
    "DatasetKeywords",
    "FormatReader",
    "ImageDataset",
    "Sample",
    "SplitSettings",
    "open_data",
]

# Imported lazily, so that listing a directory or the cache does not import torch.
_LAZY_EXPORT_MODULES = {
    "DataSource": "formats.source",
    "DatasetKeywords": "options",
    "FormatReader": "formats.protocol",
    "Sample": "formats.protocol",
    "ImageDataset": "dataset",
    "SplitSettings": "partition",
    "open_data": "loader",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _LAZY_EXPORT_MODULES:
            return getattr(importlib.import_module(f"{__name__}.{_LAZY_EXPORT_MODULES[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
