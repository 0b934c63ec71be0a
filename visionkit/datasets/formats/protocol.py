"""The protocol of the registry kind `format`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, runtime_checkable

if TYPE_CHECKING:
    from visionkit.datasets.dataset import ImageDataset
    from visionkit.datasets.formats.listing import ImageListing
    from visionkit.datasets.formats.source import DataSource


@dataclass(frozen=True)
class Sample:
    """One image file and its annotation.

    Attributes:
        path: The image file: absolute, or relative to the source's `root`.
        labels: The names of the labels that are present. Empty if none is, and None if not annotated.
        group: A patient, sequence or location id. A computed split never divides a group.
        split: `train`, `val` or `test`, or None if the data does not define one.
        columns: Other attributes, which are treated like the columns of a table.
        unknown_labels: The labels that are neither present nor known to be absent.
    """

    path: Path
    labels: Sequence[str] | None
    group: str | None = None
    split: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    unknown_labels: Sequence[str] = ()


@runtime_checkable
class FormatReader(Protocol):
    """A reader of one data format. Register its class, which takes no arguments, as a `format`."""

    def detect(self, source: DataSource) -> bool:
        """Return whether `source` has this format. It is called for every dataset, so it must be fast."""
        ...

    def read(self, source: DataSource) -> Iterable[Sample] | ImageDataset | ImageListing:
        """Return the samples of `source`, or raise a `DataError` that names the file and the cause.

        visionkit applies the dataset options to samples. A format whose images are not files returns an
        `ImageDataset` instead, and applies `source.options` itself.
        """
        ...
