"""Detection of numeric labels that are measurements, for which regression is the default task."""

import re
from collections import Counter
from collections.abc import Iterable

import numpy as np

_NUMBER_PATTERN = re.compile(r"[-+]?(0|[1-9]\d*|(?=[.,]\d))([.,]\d+)?([eE][-+]?\d{1,2})?")
_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_MEASUREMENT_WORDS = re.compile(
    "(age|boneage|year|month|week|day|weight|mass|height|length|width|depth|diameter|thickness|area|volume"
    "|distance|angle|speed|duration|temperature|pressure|bmi|price|cost|count|score|percent|percentage"
    "|measurement|concentration|dose|density|moisture|yield)s?"
)
_IDENTIFIER_WORDS = re.compile("(id|idx|index|code|class|category|group|bin)s?")
# Up to this many distinct numbers are treated as grades, such as 0 to 10, regardless of the column name.
_MAX_GRADE_COUNT = 12
# The same limit for non-integer grades, such as 0 to 10 in steps of 0.5, with a median count of at least 2.
_MAX_FRACTIONAL_GRADE_COUNT = 21
# The minimum fraction of numeric labels; below 1 to allow censored values, such as ">89".
_MIN_NUMERIC_FRACTION = 0.9
# Class indices start at 0 or 1 and cover at least this fraction of the integers in their range.
_MIN_INDEX_DENSITY = 0.9
_MIN_Z_SCORE = 3.0


def describe_continuous_labels(labels: Iterable[str], column: str | None = None) -> str | None:
    """Return a message if the single-label `labels` are a continuous quantity, or None if they are classes.

    Args:
        labels: Each image's label, as text.
        column: The name of the label column, or None for in-memory labels.
    """
    label_counts = Counter(labels)
    value_counts: Counter[float] = Counter()
    for label, count in label_counts.items():
        if label and _NUMBER_PATTERN.fullmatch(label):
            value_counts[float(label.replace(",", "."))] += count
    is_numeric = value_counts.total() >= _MIN_NUMERIC_FRACTION * label_counts.total()
    if not is_numeric or len(value_counts) <= _MAX_GRADE_COUNT:
        return None
    values, counts = np.transpose(sorted(value_counts.items()))
    if not (reason := _explain_continuity(values, counts, column)):
        return None
    subject = "The labels are" if column is None else f"The label column {column!r} is"
    return (
        f"{subject} continuous: {len(values):,} distinct numbers from {values[0]:g} to {values[-1]:g}, and "
        f"{reason}. The task is therefore regression. If they are classes, pass --task single."
    )


def _explain_continuity(values: np.ndarray, counts: np.ndarray, column: str | None) -> str | None:
    """Return why the sorted `values` are measurements, or None. `values` and `counts` are (num_values,)."""
    words = [word.lower() for word in _WORD_PATTERN.findall(column or "")]
    is_sparse = np.median(counts) < 2
    if (values % 1).any():
        is_graded = len(values) <= _MAX_FRACTIONAL_GRADE_COUNT and not is_sparse
        return None if is_graded else "they are not integers"
    if any(map(_IDENTIFIER_WORDS.fullmatch, words)):
        return None
    if any(map(_MEASUREMENT_WORDS.fullmatch, words)):
        return "the column name denotes a measurement"
    if values[0] in (0, 1) and len(values) >= _MIN_INDEX_DENSITY * (values[-1] - values[0] + 1):
        return None
    if _is_bell_shaped(counts):
        return "their distribution is bell-shaped"
    # In-memory integers may be a small sample of a large model's class indices.
    return "nearly every value is unique" if column and len(values) > 0.8 * counts.sum() else None


def _is_bell_shaped(counts: np.ndarray) -> bool:
    """Return whether the (num_values,) `counts` peak in the interior, unlike the counts of class ids."""
    first_mean, *middle_means, last_mean = (bin_counts.mean() for bin_counts in np.array_split(counts, 7))
    if 2 * max(first_mean, last_mean) > np.mean(middle_means):
        return False
    centrality = -np.abs(np.linspace(-1, 1, len(counts)))
    return bool(np.corrcoef(np.log(counts), centrality)[0, 1] * np.sqrt(len(counts) - 1) > _MIN_Z_SCORE)
