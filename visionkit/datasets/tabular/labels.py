"""Conversion of a table's label columns to each image's class or label set."""

import contextlib
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import partial

from visionkit.cases.columns import CASE_COLUMN
from visionkit.datasets import label_normalization
from visionkit.datasets.formats.continuous_labels import describe_continuous_labels
from visionkit.datasets.formats.listing import LabellingWarning, format_quoted_names
from visionkit.datasets.options import DatasetOptions
from visionkit.datasets.tabular import column_names, label_studio, review_manifest
from visionkit.datasets.tabular.columns import is_flag_column, parse_flag, read_splits, reject_invalid_flags
from visionkit.datasets.tabular.label_cells import parse_label_cells
from visionkit.datasets.tabular.numeric_cells import parse_numeric_column
from visionkit.datasets.tabular.table import TextTable, raise_row_errors
from visionkit.errors import DataError
from visionkit.tasks.label_parsing import LABEL_SEPARATOR, UNKNOWN_SUFFIX, format_label_set
from visionkit.utils.csv_files import normalize_column_name
from visionkit.utils.formatting import format_count, shorten_text

# Above this fraction, rows without a positive label are read as negative examples, not as unannotated.
_MAX_UNLABELED_FRACTION = 0.1
_MIN_BLANK_COUNT = 20

# One image's labels: True if positive, None if unknown. Negative labels are omitted.
LabelStates = dict[str, bool | None]


@dataclass(frozen=True)
class ParsedLabels:
    """The labels of a table.

    Attributes:
        rows: The indices of the labelled rows.
        texts: Each labelled row's class, or its label set as formatted by `format_label_set`.
        columns: The names of the columns that were read.
        is_regression: Whether `texts` are the numbers of a regression task.
        info_messages: Why that task was inferred, if it was.
    """

    rows: list[int]
    texts: list[str]
    is_multilabel: bool
    columns: list[str]
    is_regression: bool = False
    info_messages: tuple[str, ...] = ()


def read_labels(
    table: TextTable, columns: list[str], dataset_options: DatasetOptions, warnings: list[str]
) -> ParsedLabels:
    if is_reviewed := review_manifest.is_review_manifest(table, columns):
        default_task = "multi" if columns == ["labels"] else "single"
        dataset_options = replace(dataset_options, task=dataset_options.task or default_task)
    if dataset_options.is_regression and len(columns) > 1:
        raise DataError(f"Regression predicts one column; got {format_quoted_names(columns)}. Pass --label.")
    warning_count = len(warnings)
    column = columns[0]
    is_plural = normalize_column_name(column) in column_names.PLURAL_LABEL
    has_cases = CASE_COLUMN in table.columns  # cases that share an image keep their own labels
    has_repeated_paths = not (is_reviewed or has_cases) and len(set(table.paths)) < len(table)
    presence_columns = table.find_columns(column_names.PRESENCE_FLAG) if has_repeated_paths else []
    presence_column = next((name for name in presence_columns if is_flag_column(table.columns[name])), None)
    missing_values: set[str] = set()
    is_long_format = False
    is_class_column = dataset_options.is_multilabel and column in (dataset_options.classes or ())
    if len(columns) > 1 or (is_class_column and is_flag_column(table.columns[column])):
        states = _parse_flag_columns(table, columns, dataset_options, warnings)
        states = _exclude_unlabelled_test_rows(table, states, dataset_options)
        is_multilabel = states.count({}) > _MAX_UNLABELED_FRACTION * len(states)
    else:
        if dataset_options.is_regression:
            texts, missing_values = parse_numeric_column(table, column)
            states = [{text: True} if text else {} for text in texts]
        else:
            states, missing_values = _parse_name_column(table, column, dataset_options, warnings)
        if has_repeated_paths and not label_studio.is_export(table) and not dataset_options.is_multiclass:
            has_lists = any(len(row or ()) > 1 for row in states)
            is_long_format = bool(presence_column or (not has_lists and (is_plural or dataset_options.task)))
        states = _exclude_unlabelled_test_rows(table, states, dataset_options)
        has_negatives = states.count({}) > _MAX_UNLABELED_FRACTION * len(states)
        is_multilabel = has_negatives and normalize_column_name(column) == "labels"
        if is_long_format:
            states = _merge_rows_by_image(table, states, presence_column)
            if presence_column:
                is_multilabel = True
                columns = [*columns, presence_column]
        elif has_repeated_paths:
            _report_conflicting_rows(table, states, column, warnings)
    is_multilabel |= any(len(row) > 1 or None in row.values() for row in filter(None, states))
    if dataset_options.task:
        is_multilabel = dataset_options.is_multilabel
    if not is_multilabel:
        raise_row_errors(
            (
                location,
                f"the image has multiple or unknown labels, but the task is single-label; got {[*row]}",
            )
            for location, row in zip(table.row_locations, states, strict=True)
            if row and [*row.values()] != [True]
        )
    labelled_rows = [index for index, row in enumerate(states) if (row is not None and is_multilabel) or row]
    if is_multilabel and not is_reviewed and len(columns) == 1 and (empty_count := states.count({})):
        warnings.append(
            f"Parsed {format_count(empty_count, 'empty cell')} as negative for every label. Write #N/A for "
            "an image that has not been annotated."
        )
    if unlabelled_count := (len(set(table.paths)) if is_long_format else len(table)) - len(labelled_rows):
        values = sorted(missing_values - {""})
        detail = f" (treated as missing: {format_quoted_names(values)})" if values else ""
        message = f"Left out {format_count(unlabelled_count, 'unlabelled image')}{detail}."
        if not is_multilabel and (len(columns) > 1 or is_plural):
            message += " To keep them as negative examples, pass --task multi."
        warnings.append(LabellingWarning(message))
    if is_reviewed:
        warnings += map(LabellingWarning, review_manifest.get_selection_bias_warnings(table, labelled_rows))
    label_texts = [format_label_set(states[index] or {}) for index in labelled_rows]
    is_task_known = is_multilabel or dataset_options.task or dataset_options.classes or len(columns) > 1
    if not is_task_known and (reason := describe_continuous_labels(label_texts, column)):
        del warnings[warning_count:]
        labels = read_labels(table, columns, replace(dataset_options, task="regression"), warnings)
        return replace(labels, info_messages=(reason,))
    return ParsedLabels(labelled_rows, label_texts, is_multilabel, columns, dataset_options.is_regression)


def _exclude_unlabelled_test_rows(
    table: TextTable, states: list[LabelStates | None], dataset_options: DatasetOptions
) -> list[LabelStates | None]:
    """Return `states` with None for the test rows if all test labels are empty or -1 (withheld)."""
    with contextlib.suppress(DataError):  # An invalid split is reported later.
        state_split_pairs = list(zip(states, read_splits(table, dataset_options.split, [])[1], strict=True))
        if all(row in (None, {}, {"-1": True}) for row, split in state_split_pairs if split == "test"):
            return [None if split == "test" else row for row, split in state_split_pairs]
    return states


def _parse_flag_columns(
    table: TextTable, columns: list[str], dataset_options: DatasetOptions, warnings: list[str]
) -> list[LabelStates | None]:
    reject_invalid_flags(table, columns)
    for name in columns:
        if LABEL_SEPARATOR in name:
            raise DataError(
                f"A label cannot contain '{LABEL_SEPARATOR}'. Rename the column {name!r} of {table.source}."
            )
    flag_by_cell = {cell: parse_flag(cell) for name in columns for cell in set(table.get_column(name))}
    # The negative value is the first of 0, -1 and empty that occurs in `columns`. The others mean unknown.
    unknown_flags: set[int | None] = {None} if -1 in flag_by_cell.values() else set()
    if 0 in flag_by_cell.values():
        unknown_flags = {None, -1}
    if not unknown_flags and None in flag_by_cell.values():
        warnings.append("The label columns contain no 0, so empty cells are negative, not unknown.")
    checkbox_columns = {
        name
        for name in columns
        if unknown_flags
        and table.columns[name].count("") >= _MIN_BLANK_COUNT
        and {*map(parse_flag, set(table.columns[name]))} == {1, None}
    }
    if checkbox_columns:
        names = format_quoted_names(sorted(checkbox_columns))
        warnings.append(f"There is no 0 in {names}, so empty cells there are negative, not unknown.")
    class_names = label_normalization.normalize_class_names(columns, dataset_options.classes)
    classes = (dataset_options.classes or ()) if dataset_options.is_multilabel else ()
    unobserved_labels: LabelStates = dict.fromkeys(
        name for name in classes if name not in class_names.values()
    )
    unlabelled_names = set(filter(label_normalization.is_unlabelled_name, class_names.values()))
    states: list[LabelStates | None] = []
    for cells in zip(*(table.columns[name] for name in columns), strict=True):
        row: LabelStates = {
            class_names[name]: True if flag == 1 else None
            for name, flag in zip(columns, map(flag_by_cell.get, cells), strict=True)
            if flag == 1 or (flag in unknown_flags and name not in checkbox_columns)
        }
        is_all_unknown = len(row) == len(columns) and not any(row.values())
        is_unlabelled = any(map(row.get, unlabelled_names))
        row = {name: state for name, state in row.items() if name not in unlabelled_names}
        states.append(None if is_all_unknown or is_unlabelled else row | unobserved_labels)
    return states


def _parse_name_column(
    table: TextTable, column: str, dataset_options: DatasetOptions, warnings: list[str]
) -> tuple[list[LabelStates | None], set[str]]:
    """Return each row's label states, and the cell values that were treated as missing."""
    cells = table.get_column(column)
    if review_manifest.is_review_manifest(table, [column]):
        missing_values = {*filter(review_manifest.is_unlabelled_cell, set(cells))}
        unique_cells = [cell for cell in dict.fromkeys(cells) if cell not in missing_values]
        split_cell = partial(review_manifest.split_label_cell, is_multilabel=column == "labels")
        labels_by_cell = {cell: split_cell(cell) for cell in unique_cells}
    else:
        missing_values = label_normalization.find_missing_labels(cells, dataset_options.classes, warnings)
        unique_cells = [cell for cell in dict.fromkeys(cells) if cell not in missing_values]
        labels_by_cell = parse_label_cells(unique_cells, column, dataset_options, warnings)
    label_names = [
        label.removesuffix(UNKNOWN_SUFFIX) for cell in unique_cells for label in labels_by_cell[cell]
    ]
    if conflict := label_normalization.find_case_conflict(label_names):
        first_row, second_row = (next(i for i, cell in enumerate(cells) if name in cell) for name in conflict)
        location = table.row_locations[first_row].removeprefix(f"{table.source}, ")
        raise DataError(
            f"{table.row_locations[second_row]}: the label {shorten_text(conflict[1])!r} differs only in "
            f"letter case from {shorten_text(conflict[0])!r} in {location}. Use one spelling."
        )
    class_names = label_normalization.normalize_class_names(label_names, dataset_options.classes)
    is_list_column = (
        normalize_column_name(column) in column_names.PLURAL_LABEL and not dataset_options.is_multiclass
    )
    states_by_cell: dict[str, LabelStates] = {"": {}}
    for cell in unique_cells:
        states_by_cell[cell] = {}
        for label in labels_by_cell[cell]:
            name = class_names[label.removesuffix(UNKNOWN_SUFFIX)]
            if not label.endswith(UNKNOWN_SUFFIX):
                states_by_cell[cell][name] = True
            else:
                states_by_cell[cell] |= {name: None} if is_list_column else {name + UNKNOWN_SUFFIX: True}
    unannotated_rows = label_studio.find_unannotated_rows(table)
    row_states = [
        None if row in unannotated_rows and not cell else states_by_cell.get(cell)
        for row, cell in enumerate(cells)
    ]
    return row_states, missing_values


def _merge_rows_by_image(
    table: TextTable, states: list[LabelStates | None], presence_column: str | None
) -> list[LabelStates | None]:
    """Merge long-format rows, one per image and label, into each image's first row. The rest become None."""
    flags_by_path: defaultdict[object, dict[str, int | None]] = defaultdict(dict)
    first_row_by_path: dict[object, int] = {}
    for index, (path, row) in enumerate(zip(table.paths, states, strict=True)):
        if row is not None:
            first_row_by_path.setdefault(path, index)
        for name in row or ():
            flag = parse_flag(table.columns[presence_column][index]) if presence_column else 1
            if flags_by_path[path].setdefault(name, flag) != flag:
                message = f"the value of {name!r} conflicts with an earlier row for this image"
                raise_row_errors([(table.row_locations[index], message)])
    # If the table lists negative labels explicitly, the labels that it omits are unknown.
    unknown_labels: LabelStates = {}
    if any(0 in flags.values() for flags in flags_by_path.values()):
        unknown_labels = dict.fromkeys(name for flags in flags_by_path.values() for name in flags)
    merged_states: list[LabelStates | None] = [None] * len(table)
    for image_path, index in first_row_by_path.items():
        flags = flags_by_path[image_path]
        names = (name for name in unknown_labels | flags if flags.get(name) != 0)
        merged_states[index] = {name: True if flags.get(name) == 1 else None for name in names}
    return merged_states


def _report_conflicting_rows(
    table: TextTable, states: list[LabelStates | None], column: str, warnings: list[str]
) -> None:
    annotations = {(path, tuple(row)) for path, row in zip(table.paths, states, strict=True) if row}
    annotation_counts = Counter(path for path, _ in annotations)
    if conflict_count := sum(count > 1 for count in annotation_counts.values()):
        hint = "" if label_studio.is_export(table) else " If each row adds a label, pass --task multi."
        warnings.append(
            f"Found {format_count(conflict_count, 'image')} in multiple rows that differ in {column!r}; "
            f"this is treated as a label conflict.{hint}"
        )
