"""Detection and parsing of a table's group and split columns."""

import functools
from collections.abc import Sequence

import numpy as np

from visionkit.datasets.formats import listing
from visionkit.datasets.label_normalization import is_missing_value, normalize_group_ids
from visionkit.datasets.splitting import merge_groups
from visionkit.datasets.tabular import column_names
from visionkit.datasets.tabular.spreadsheet_artifacts import reject_rounded_ids
from visionkit.datasets.tabular.table import TextTable, raise_row_errors
from visionkit.errors import DataError, format_suggestion
from visionkit.utils.csv_files import normalize_column_name, normalize_number
from visionkit.utils.formatting import format_count, shorten_text

# If `is_valid` is true in a larger fraction of rows, it is read as a data quality flag, not a split.
# The threshold exceeds 0.5 because some datasets use slightly over half of their rows for validation.
_MAX_VALIDATION_FRACTION = 0.6
_FLAG_VALUES = {"1": 1, "true": 1, "yes": 1, "y": 1, "x": 1, "0": 0, "false": 0, "no": 0, "n": 0, "-1": -1}


@functools.lru_cache(1024)
def parse_flag(cell: str) -> int | None:
    """Parse `cell` as 1, 0 or -1. Return None for any other text."""
    return _FLAG_VALUES.get(normalize_number(listing.casefold_text(cell)))


def is_flag_column(column_values: Sequence[str]) -> bool:
    unique_values = {cell for cell in set(column_values) if not is_missing_value(cell) and cell != "NA"}
    return bool(unique_values) and all(parse_flag(cell) is not None for cell in unique_values)


def reject_invalid_flags(table: TextTable, columns: Sequence[str]) -> None:
    """Raise a `DataError` that locates the cells of `columns` that are neither flags nor missing."""
    raise_row_errors(
        (location, f"multiple label columns must all be 0/1, but {name!r} contains {shorten_text(cell)!r}")
        for name in columns
        if not is_flag_column(table.columns[name])
        for location, cell in zip(table.row_locations, table.columns[name], strict=True)
        if not is_flag_column([cell, "0"])
    )


def is_same_partition(first_values: Sequence[object], second_values: Sequence[object]) -> bool:
    return (
        len(set(first_values))
        == len(set(second_values))
        == len(set(zip(first_values, second_values, strict=True)))
    )


def is_split_column(column_values: Sequence[str]) -> bool:
    splits = {listing.parse_split_name(cell) for cell in set(column_values) if cell}
    return None not in splits and len(splits) > 1


def create_missing_column_error(table: TextTable, name: str, option: str) -> DataError:
    return DataError(
        f"{table.source} has no column {name!r} for {option}.{format_suggestion(name, table.columns)} "
        f"{table.describe_columns()}"
    )


def find_group_columns(table: TextTable) -> list[str]:
    """Return the names of the group columns, from the coarsest grouping to the finest."""
    pattern = column_names.PATIENT_PATTERN
    names = table.find_columns(column_names.CASE)
    names += [name for name in table.columns if pattern.fullmatch(normalize_column_name(name))]
    names += table.find_columns(column_names.PATIENT_SUBGROUP)
    return list(dict.fromkeys(names))


def read_groups(
    table: TextTable, labels: Sequence[str], requested_name: str | None, warnings: list[str]
) -> tuple[str | None, list[str | None]]:
    """Return the primary group column and each row's group, merged with any other group columns."""
    names = table.find_columns([requested_name]) if requested_name else _select_group_columns(table, labels)
    if not names:
        _report_id_columns(table, labels, [] if requested_name else warnings)
        return None, [None] * len(table)
    for name in names:
        reject_rounded_ids(table, name)
    groups = normalize_group_ids(table.get_column(names[0]), names[0], warnings if len(names) == 1 else [])
    for name in names[1:]:
        ids = normalize_group_ids(table.columns[name], name, [])
        if normalize_column_name(name) in column_names.PATIENT_SUBGROUP:
            # Subgroup ids may restart at 1 per patient, so use `ids` only for rows without a group.
            id_group_pairs = list(zip(ids, groups, strict=True))
            group_by_id = {id_: group for id_, group in id_group_pairs if id_ and group}
            groups = [
                group or (id_ and group_by_id.get(id_, f"{name} {id_}")) for id_, group in id_group_pairs
            ]
        else:
            groups = _merge_group_names(groups, [id_ and f"{name} {id_}" for id_ in ids])
    return names[0], groups


def _select_group_columns(table: TextTable, labels: Sequence[str]) -> list[str]:
    names = [name for name in find_group_columns(table) if any(table.columns[name])]
    # These column names can also denote a study arm, a photo's subject or a finding.
    ambiguous_names = table.find_columns(["subject", "case", "lesion"])
    if len(names) > 1:
        ambiguous_names += table.find_columns(["group"])

    def contains_group_ids(name: str) -> bool:
        column_values = table.columns[name]
        if name in table.find_columns(["case", "lesion"]) and not any(
            map(str.isdigit, "".join(set(column_values)))
        ):
            return False
        return not (
            is_flag_column(column_values)
            or (len(set(labels)) > 1 and is_same_partition(column_values, labels))
        )

    return [name for name in names if name not in ambiguous_names or contains_group_ids(name)]


def _merge_group_names(
    primary_names: list[str | None], secondary_names: list[str | None]
) -> list[str | None]:
    group_keys = (
        [name or f"\n{row}" for row, name in enumerate(names)] for names in (primary_names, secondary_names)
    )
    component_ids = merge_groups(*map(np.array, group_keys)).tolist()
    name_by_component: dict[int, str] = {}
    for component_id, name in zip(component_ids * 2, primary_names + secondary_names, strict=True):
        if name:
            name_by_component.setdefault(component_id, name)
    return [name_by_component.get(component_id) for component_id in component_ids]


def _report_id_columns(table: TextTable, labels: Sequence[str], warnings: list[str]) -> None:
    for name, column_values in table.columns.items():
        unique_count = len(set(column_values))
        if (
            normalize_column_name(name).endswith("id")
            and not is_flag_column(column_values)
            and 2 < unique_count < 0.9 * len(set(table.paths))
            and not is_same_partition(column_values, labels)
        ):
            warnings.append(
                f"The column {name!r} has {format_count(unique_count, 'id')} that repeat. If each is one "
                f"patient or object, pass --group {name!r}. Otherwise only similar images are grouped by it."
            )


def read_splits(
    table: TextTable, requested_name: str | None, warnings: list[str]
) -> tuple[str | None, list[str | None]]:
    """Return the name of the split column, and each row's split."""
    if requested_name and not table.find_columns([requested_name]):
        if requested_name == listing.NONE_OPTION:
            return None, [None] * len(table)
        raise create_missing_column_error(table, requested_name, "--split")
    names = table.find_columns([requested_name or "split"]) or _find_split_columns(table, warnings)
    has_multiple_splits = len({split or "train" for split in table.splits}) > 1
    defaults: list[str | None] = table.splits if has_multiple_splits else [None] * len(table)
    if not names:
        return None, defaults
    # Use `defaults` for empty cells, as in rows from another table or a test directory.
    split_columns = [
        [split or default for split, default in zip(_parse_split_column(table, name), defaults, strict=True)]
        for name in names
    ]
    column_keys = [normalize_column_name(name) for name in names]
    if len(names) > 1 and all(key in column_names.SPLIT_FLAGS for key in column_keys):
        order = (None, *listing.SPLIT_ORDER)
        holdout_columns = [
            column for key, column in zip(column_keys, split_columns, strict=True) if "train" not in key
        ]
        rows = zip(*(holdout_columns or split_columns), strict=True)
        return names[0], [max(row, key=order.index) for row in rows]
    if any(column != split_columns[0] for column in split_columns):
        raise DataError(
            f"{table.source} has conflicting split columns: {listing.format_quoted_names(names)}. "
            "Select one with --split, or pass --split none."
        )
    return names[0], split_columns[0]


def _find_split_columns(table: TextTable, warnings: list[str]) -> list[str]:
    columns = table.columns
    name_matches = table.find_columns(column_names.SPLIT)
    split_columns = [name for name in name_matches if any(map(listing.parse_split_name, set(columns[name])))]
    flag_columns = [
        name for name in table.find_columns(column_names.SPLIT_FLAGS) if is_flag_column(columns[name])
    ]
    for name in table.find_columns(["is_valid"]):
        true_count = sum(parse_flag(cell) == 1 for cell in columns[name])
        if name in flag_columns and true_count > _MAX_VALIDATION_FRACTION * len(table):
            flag_columns.remove(name)
            warnings.append(
                f"{name!r} is true in most rows, so it was ignored. To split by it, pass --split {name}."
            )
    return (
        split_columns
        or flag_columns
        or [name for name, column_values in columns.items() if is_split_column(column_values)]
    )


def _parse_split_column(table: TextTable, column: str) -> list[str | None]:
    column_values = table.get_column(column)
    key = normalize_column_name(column)
    split_names = column_names.SPLIT_FLAGS.get(key) or column_names.SPLIT_FLAGS.get(f"is{key}")
    if split_names and is_flag_column(column_values):
        split_by_flag = {1: split_names[1], 0: split_names[0], -1: split_names[0], None: None}
        return [split_by_flag[parse_flag(cell)] for cell in column_values]
    split_by_cell = {cell: listing.parse_split_name(cell) for cell in set(column_values)}
    raise_row_errors(
        (location, f"unknown split {shorten_text(cell)!r} in the column {column!r}. Use train, val or test")
        for location, cell in zip(table.row_locations, column_values, strict=True)
        if not split_by_cell[cell] and not is_missing_value(cell)
    )
    return [split_by_cell[cell] for cell in column_values]
