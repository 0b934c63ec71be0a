"""Normalization of class names and group ids, and detection of missing values."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from visionkit.datasets.formats.listing import casefold_text, format_quoted_names
from visionkit.utils.class_matching import ClassMatcher, Tolerance
from visionkit.utils.csv_files import normalize_column_name, normalize_id, normalize_number
from visionkit.utils.formatting import format_count

REVIEW_DIRECTORY = "_review"
_UNLABELLED_PATTERN = re.compile(r"unlabell?ed(images|data)?|nolabels?|(not|non)labell?ed|unannotated")
# Spreadsheet error values, in English and German, and pandas' representations of an empty cell.
_MISSING_VALUE_PATTERN = re.compile(r"#(n/a|nv|name\?|[a-z/0]+!)|n/a|nan|<na>|nat")
_AMBIGUOUS_MISSING_VALUES = frozenset({"na", "none", "null", "unknown", "?"})
_MISSING_IDS = _AMBIGUOUS_MISSING_VALUES | {"-", "-1"}
_NUMBER_PATTERN = re.compile(r"-?\d+(\.\d+)?")


def is_unlabelled_name(name: str) -> bool:
    return name == REVIEW_DIRECTORY or bool(_UNLABELLED_PATTERN.fullmatch(normalize_column_name(name)))


def is_missing_value(text: str) -> bool:
    return not text or bool(_MISSING_VALUE_PATTERN.fullmatch(casefold_text(text)))


def find_missing_labels(
    labels: Iterable[str], classes: Sequence[str] | None, warnings: list[str]
) -> set[str]:
    """Return the `labels` that denote a missing value. `NA` does so only among numeric labels."""
    counts = Counter(labels)
    unmatched_labels = [label for label in counts if label not in (classes or ())]
    missing_labels = {
        label for label in unmatched_labels if is_missing_value(label) or is_unlabelled_name(label)
    }
    ambiguous_labels = {
        label for label in unmatched_labels if casefold_text(label) in _AMBIGUOUS_MISSING_VALUES
    }
    if (other_labels := counts.keys() - missing_labels - ambiguous_labels) and all(
        map(_NUMBER_PATTERN.fullmatch, other_labels)
    ):
        missing_labels |= ambiguous_labels - {"None", "none"}  # `None` is a valid grade in None, 1, 2
    for label in sorted(ambiguous_labels - missing_labels):
        warnings.append(
            f"Treated {label!r} as a class, with {format_count(counts[label], 'image')}. "
            "If it denotes a missing label, leave those cells empty."
        )
    return missing_labels


def normalize_class_names(labels: Iterable[str], classes: Sequence[str] | None) -> dict[str, str]:
    """Map each label to its class name, merging `1` and `1.0`. The spelling in `classes` takes precedence."""
    unique_labels = list(dict.fromkeys(labels))
    has_no_decimals = not any(re.search(r"\d[.,]\d", normalize_number(label)) for label in unique_labels)
    matcher = ClassMatcher(classes or (), Tolerance.NUMBER_FORMAT)
    new_classes: dict[str, str] = {}
    for label in unique_labels:
        new_classes.setdefault(normalize_number(label), normalize_number(label) if has_no_decimals else label)
    return {
        label: matcher.find_class(label) or new_classes[normalize_number(label)] for label in unique_labels
    }


def find_case_conflict(labels: Iterable[str]) -> tuple[str, str] | None:
    """Return two labels that differ only in case, or None. Single letters are exempt, as in handwriting."""
    first_spellings: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        if label[1:] and (spelling := first_spellings.setdefault(casefold_text(label), label)) != label:
            return spelling, label
    return None


def is_missing_id(value: str) -> bool:
    return is_missing_value(value) or casefold_text(value) in _MISSING_IDS


def normalize_group_ids(column_values: Sequence[str], column: str, warnings: list[str]) -> list[str | None]:
    """Return the first spelling of each id, and None for missing ids, which must not form one group."""
    missing_ids = {value for value in set(column_values) if is_missing_id(value)}
    spelling_by_id: dict[str, str] = {}
    group_ids = [
        None
        if text in missing_ids
        else spelling_by_id.setdefault(normalize_id(text), re.sub(r"^(\d+)\.0$", r"\1", text))
        for text in column_values
    ]
    if spelling_by_id and missing_ids:
        placeholders = sorted(missing_ids - {""})
        detail = f" (treated as missing: {format_quoted_names(placeholders)})" if placeholders else ""
        count_text = format_count(group_ids.count(None), "image")
        warnings.append(f"Found {count_text} without a {column!r}{detail}. Each forms its own group.")
    return group_ids
