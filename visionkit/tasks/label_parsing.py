"""Parsing and formatting of multi-label annotations: delimited text, lists and label matrices."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from visionkit.errors import DataError
from visionkit.images import natural_key
from visionkit.tasks.classification import is_missing

LABEL_SEPARATOR = "|"
UNKNOWN_SUFFIX = " (unknown)"
MAX_LABEL_COUNT = 5000


def format_label_set(label_states: Mapping[str, bool | None]) -> str:
    """Format labels as `a|b|c (unknown)`. `label_states` is True for present labels and None for unknown."""
    names = sorted(label_states, key=natural_key)
    return LABEL_SEPARATOR.join(
        name + UNKNOWN_SUFFIX if label_states[name] is None else name for name in names
    )


def has_multilabel_format(labels: Any) -> bool:
    """Return whether user-supplied `labels` are multi-label. One-hot rows count as multi-class."""
    if any(
        isinstance(row, set | frozenset) or (isinstance(row, list | tuple) and len(row) != 1)
        for row in labels
    ):
        return (matrix := to_label_matrix(labels)) is None or not is_one_hot(matrix)
    array = np.asarray(labels)
    return array.ndim == 2 and array.shape[1] > 1 and not is_one_hot(array)


def is_one_hot(matrix: np.ndarray) -> bool:
    return bool(np.isin(matrix, (0, 1)).all() and (matrix.sum(axis=1) == 1).all())


def to_label_matrix(labels: Any) -> np.ndarray | None:
    """Return indicator rows of `labels` as a (num_samples, num_classes) array; None for names or indices."""
    if getattr(labels, "ndim", 0) == 2:
        return np.asarray(labels) if np.asarray(labels).dtype.kind in "iubf" else None
    if any(not isinstance(row, list | tuple | np.ndarray) for row in labels) or len({*map(len, labels)}) > 1:
        return None
    matrix = np.asarray(list(labels))
    is_indicator = matrix.dtype.kind in "bf" or (matrix.dtype.kind in "iu" and (np.abs(matrix) <= 1).all())
    return matrix if is_indicator and len(matrix) and matrix.shape[1] > 1 else None


def parse_labels(value: Any, classes: Sequence[str] | None) -> list[str]:
    """Return one sample's label names, from delimited text or from a list of names or class indices."""
    if isinstance(value, str):
        return [*filter(None, value.split(LABEL_SEPARATOR))]
    if not hasattr(value, "__iter__"):
        value = [] if is_missing(value) else [value]
    return [
        str(
            classes[int(item)]
            if classes and isinstance(item, int | np.integer) and 0 <= item < len(classes)
            else item
        )
        for item in value
    ]


def validate_label_names(names: list[str]) -> list[str]:
    for name in names:
        if LABEL_SEPARATOR in name or name.endswith(UNKNOWN_SUFFIX) or not name:
            raise DataError(
                f"A name in `labels` or `classes` must not be empty, contain '{LABEL_SEPARATOR}' or end with "
                f"'{UNKNOWN_SUFFIX}'; got {name!r}."
            )
    if not 0 < len(names) <= MAX_LABEL_COUNT:
        raise DataError(f"`labels` must have 1 to {MAX_LABEL_COUNT:,} distinct labels; got {len(names):,}.")
    return names
