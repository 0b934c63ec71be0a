"""Parsing of label cells, each of which contains one class or a list of labels."""

import ast
import contextlib
import json
import re
from collections.abc import Sequence

from visionkit.datasets.options import DatasetOptions
from visionkit.datasets.tabular import column_names
from visionkit.errors import DataError
from visionkit.tasks.label_parsing import LABEL_SEPARATOR
from visionkit.utils.csv_files import normalize_column_name
from visionkit.utils.formatting import shorten_text

_INDICATOR_PATTERN = re.compile(r"(0|-?1)(\.0*)?|true|false")


def parse_label_cells(
    cells: list[str], column: str, dataset_options: DatasetOptions, warnings: list[str]
) -> dict[str, list[str]]:
    """Return a mapping from each of the unique `cells` to its labels."""
    if _is_indicator_column(cells):
        raise DataError(
            f"The column {column!r} contains 0/1 vectors without class names. "
            "Use one column per class, or list each image's label names. "
            f"The first value is {cells[0][:60]!r}."
        )
    parsed_list_by_cell = {cell: _parse_label_list(cell, column) for cell in cells}
    if dataset_options.is_multiclass or any(labels is not None for labels in parsed_list_by_cell.values()):
        return {cell: [cell] if labels is None else labels for cell, labels in parsed_list_by_cell.items()}
    is_multilabel = dataset_options.is_multilabel
    is_plural = normalize_column_name(column) in column_names.PLURAL_LABEL
    classes = set(dataset_options.classes or ())
    for separator in (LABEL_SEPARATOR, ";", ",", " "):
        if (example := next((cell for cell in cells if separator in cell), None)) is None:
            continue
        labels_by_cell = {cell: [*filter(None, map(str.strip, cell.split(separator)))] for cell in cells}
        label_lists = [*labels_by_cell.values()]
        if classes.issuperset(cells):
            break
        if classes and all(map(classes.issuperset, label_lists)):
            return labels_by_cell
        if separator == "," and not is_plural and all(re.fullmatch(r"-?\d+(,\d+)?", cell) for cell in cells):
            break  # The comma is a decimal separator.
        is_space = separator == " "
        is_id_list = is_space and all(label.isdigit() for labels in label_lists for label in labels)
        if is_id_list or (separator == LABEL_SEPARATOR and is_plural) or (is_multilabel and not is_space):
            return labels_by_cell
        if is_plural or is_multilabel or separator == LABEL_SEPARATOR:
            is_label_list = _has_label_combinations(label_lists)
        else:  # `drusen, mild` is one class, unless `mild` is also a class.
            is_label_list = not is_space and _compute_standalone_fraction(label_lists) >= 0.5
        if is_label_list:
            return labels_by_cell
        if (not is_space or (is_plural and _compute_standalone_fraction(label_lists))) and not classes:
            warnings.append(
                f"Parsed {shorten_text(example)!r} as one class. For multi-label data, separate the labels "
                f"with '{LABEL_SEPARATOR}' in a column named 'labels'."
            )
            break
    return {cell: [cell] for cell in cells}


def _parse_label_list(cell: str, column: str) -> list[str] | None:
    """Parse a JSON or pandas list such as `["a", "b"]`, or Label Studio's `{"choices": ["a", "b"]}`."""
    value = _parse_literal(cell) if cell[0] + cell[-1] in ("[]", "{}") else None
    value = value.get("choices") if isinstance(value, dict) else value
    if not isinstance(value, list | set):
        return None
    if any(isinstance(item, dict) for item in value):
        raise DataError(
            f"The column {column!r} contains regions or nested choices, such as {cell[:60]}, instead of "
            "image-level classes. Select another column with --label."
        )
    is_flat = all(isinstance(item, str | int) for item in value)
    return sorted(str(item).strip() for item in value) if is_flat else None


def _parse_literal(text: str) -> object:
    """Parse `text` as JSON, else as a Python literal. Only `json.loads` decodes escaped slashes."""
    for parser in (json.loads, ast.literal_eval) if len(text) < 10_000 else ():
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parser(text)
    return None


def _is_indicator_column(cells: Sequence[str]) -> bool:
    """Return whether `cells` are equal-length 0/1 vectors in any syntax, such as `[0, 1, 1]`."""
    vector_lengths = set()
    for cell in cells:
        tokens = re.findall(r"""[^][()\s,;|'"]+""", cell.lower())
        min_length = 2 if cell[0] in "[(" else 3  # Without brackets, `0,1` may be a decimal number.
        if len(tokens) < min_length or not all(map(_INDICATOR_PATTERN.fullmatch, tokens)):
            return False
        vector_lengths.add(len(tokens))
    return len(vector_lengths) == 1


def _compute_standalone_fraction(label_lists: Sequence[list[str]]) -> float:
    """Return the fraction of multi-label lists whose labels all also occur as single-label lists."""
    single_labels = {labels[0] for labels in label_lists if len(labels) == 1}
    combinations = [labels for labels in label_lists if len(labels) > 1]
    return sum(map(single_labels.issuperset, combinations)) / max(len(combinations), 1)


def _has_label_combinations(label_lists: Sequence[list[str]]) -> bool:
    """Return True for cells like `rust scab`, `rust` and `scab`; False for `golden retriever` and `pug`."""
    label_count = len({label for labels in label_lists for label in labels})
    has_many_lists = len(label_lists) > label_count and len(set(map(len, label_lists))) > 1
    return has_many_lists or _compute_standalone_fraction(label_lists) >= 0.5
