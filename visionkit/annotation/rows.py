"""Manifest rows and their annotations."""

import csv
import hashlib
import io
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from visionkit.datasets.formats.listing import parse_split_name
from visionkit.datasets.tabular.review_manifest import STATUS_GIVEN, STATUS_LABELLED
from visionkit.tasks.label_parsing import LABEL_SEPARATOR

STATUS_EXCLUDED = "left out"
STATUS_CLEARED = "cleared"
_VERIFIED_SUFFIX = ", checked"
_CONFLICT_KEPT_SUFFIX = ", conflict kept" + _VERIFIED_SUFFIX
_LABELLED_STATUS = rf"(?:{STATUS_GIVEN}|{STATUS_LABELLED})(?:{_VERIFIED_SUFFIX}|{_CONFLICT_KEPT_SUFFIX})?"
_EXCLUDED_STATUS_PATTERN = re.compile(
    rf"{STATUS_EXCLUDED} \(was (?:({_LABELLED_STATUS}): )?(.*)\)", re.DOTALL
)
_STATUS_EXCLUDED_CLEARED = f"{STATUS_EXCLUDED} ({STATUS_CLEARED})"


class Annotation(NamedTuple):
    """An image's labels and review status. A prediction is stored only after the user confirms it.

    Attributes:
        labels: None if unlabelled. For multi-label data, it may be empty or have names with `UNKNOWN_SUFFIX`.
        status: The value of the `review_status` column.
    """

    labels: tuple[str, ...] | None = None
    status: str = ""

    @property
    def is_excluded(self) -> bool:
        return self.labels is None and self.status.startswith(STATUS_EXCLUDED)

    @property
    def is_pending(self) -> bool:
        return self.labels is None and not self.is_excluded

    @property
    def is_prelabelled(self) -> bool:
        """Whether the source dataset labelled the image."""
        return self.status.startswith(STATUS_GIVEN)

    @property
    def is_verified(self) -> bool:
        """Whether the user has reviewed an existing label."""
        return self.status.endswith(_VERIFIED_SUFFIX)

    @property
    def is_conflict_kept(self) -> bool:
        """Whether the user kept these labels although a duplicate has different ones."""
        return self.status.endswith(_CONFLICT_KEPT_SUFFIX)

    def keep_conflict(self) -> Annotation:
        source = STATUS_GIVEN if self.is_prelabelled else STATUS_LABELLED
        return self if self.labels is None else self._replace(status=source + _CONFLICT_KEPT_SUFFIX)

    def assign_labels(self, labels: tuple[str, ...]) -> Annotation:
        is_confirmed = self.labels is not None and set(labels) == set(self.labels)
        if is_confirmed and self.is_conflict_kept:
            return self
        if self.to_included().is_prelabelled:
            return Annotation(labels, STATUS_GIVEN + _VERIFIED_SUFFIX)
        return Annotation(labels, STATUS_LABELLED + _VERIFIED_SUFFIX if is_confirmed else STATUS_LABELLED)

    def to_excluded(self) -> Annotation:
        """Return an excluded annotation whose `status` encodes `self`, as in `left out (was given: a|b)`."""
        if self.is_excluded:
            return self
        if self.labels is None:
            status = _STATUS_EXCLUDED_CLEARED if self.status == STATUS_CLEARED else STATUS_EXCLUDED
            return Annotation(None, status)
        prefix = f"{match[0]}: " if (match := re.match(_LABELLED_STATUS, self.status)) else ""
        buffer = io.StringIO()  # CSV quoting is needed because a single-label class may contain the separator
        csv.writer(buffer, delimiter=LABEL_SEPARATOR).writerow(self.labels)
        return Annotation(None, f"{STATUS_EXCLUDED} (was {prefix}{buffer.getvalue().rstrip()})")

    def to_included(self) -> Annotation:
        """Return the annotation as it was before `to_excluded`."""
        if not self.is_excluded:
            return self
        if not (match := _EXCLUDED_STATUS_PATTERN.fullmatch(self.status)):
            return Annotation(None, STATUS_CLEARED if self.status == _STATUS_EXCLUDED_CLEARED else "")
        labels = next(csv.reader(io.StringIO(match[2], newline=""), delimiter=LABEL_SEPARATOR), [])
        return Annotation(tuple(labels), match[1] or "")

    @property
    def retained_labels(self) -> tuple[str, ...] | None:
        """The current labels or, for an excluded image, the labels that `to_included` restores."""
        return self.to_included().labels

    def replace_labels(self, labels: tuple[str, ...]) -> Annotation:
        """Return a copy whose `retained_labels` are `labels`."""
        annotation = self.to_included()._replace(labels=labels)
        return annotation.to_excluded() if self.is_excluded else annotation


@dataclass(frozen=True)
class ManifestRow:
    """An image and its annotation.

    Attributes:
        path: The image's absolute path.
        column_values: The other columns, including `group` and `split`.
        occurrence_index: The number of preceding rows with the same file.
    """

    path: Path
    annotation: Annotation = field(default_factory=Annotation)
    column_values: Mapping[str, str] = field(default_factory=dict)
    occurrence_index: int = 0

    @cached_property
    def id(self) -> str:
        """A hash of `path` and `occurrence_index`, stable across processes and directory symlinks."""
        path = os.path.join(_resolve_directory(os.path.dirname(self.path)), self.path.name)
        return hashlib.sha256(os.fsencode(f"{self.occurrence_index} {path}")).hexdigest()[:16]

    @cached_property
    def is_test(self) -> bool:
        return parse_split_name(self.column_values.get("split", "")) == "test"


@lru_cache(4096)
def _resolve_directory(directory: str) -> str:
    return os.path.realpath(directory)
