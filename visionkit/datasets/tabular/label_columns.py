"""Detection of a table's label columns."""

from collections import Counter
from collections.abc import Sequence
from enum import IntEnum
from statistics import median
from typing import NamedTuple

from visionkit.datasets.formats.listing import format_quoted_names
from visionkit.datasets.label_normalization import is_missing_value, is_unlabelled_name
from visionkit.datasets.options import DatasetOptions
from visionkit.datasets.tabular import column_names, label_studio
from visionkit.datasets.tabular.columns import (
    find_group_columns,
    is_flag_column,
    is_same_partition,
    is_split_column,
    parse_flag,
)
from visionkit.datasets.tabular.table import TextTable
from visionkit.errors import DataError
from visionkit.utils.csv_files import normalize_column_name
from visionkit.utils.formatting import shorten_text

_MIN_VALID_FRACTION = 0.9
_MIN_FREE_TEXT_VALUES = 20


class MatchStrength(IntEnum):
    """The confidence with which columns were identified as label columns."""

    CONTENT = 0
    WEAK_NAME = 1
    STRONG = 2


class LabelColumns(NamedTuple):
    """One column of class names, several 0/1 columns, or an empty list if no label column was detected."""

    columns: list[str]
    match_strength: MatchStrength


class AmbiguousLabelColumnError(DataError):
    """The error for a table with multiple candidate label columns."""

    match_strength = MatchStrength.CONTENT


def find_label_columns(
    table: TextTable, dataset_options: DatasetOptions, warnings: list[str]
) -> LabelColumns:
    for option in filter(None, (dataset_options.label, dataset_options.default_label)):
        names = [option] if table.find_columns([option]) else [name.strip() for name in option.split(",")]
        if len(matches := table.find_columns(names)) == len(names):
            return LabelColumns(matches, MatchStrength.STRONG)
        if option == dataset_options.label:
            return LabelColumns([], MatchStrength.CONTENT)
    reserved_columns = table.find_columns(column_names.SPLIT_FLAGS) + label_studio.get_reserved_columns(table)
    reserved_columns += table.find_columns(filter(None, (dataset_options.group, dataset_options.split)))
    candidates = [
        name for name, cells in table.columns.items() if any(cells) and name not in reserved_columns
    ]
    primary_columns = table.find_columns(column_names.PRIMARY_LABEL)[:1]
    # A Label Studio export contains both the imported label column and the annotations.
    if (
        primary_columns
        and label_studio.is_export(table)
        and (choices := table.find_columns(["choice", "choices"]))
    ):
        return _select_label_column(table, choices + primary_columns, dataset_options, MatchStrength.STRONG)
    if primary_columns and not is_flag_column(table.columns[primary_columns[0]]):
        return LabelColumns(primary_columns, MatchStrength.STRONG)
    # A class can have any name, even `label` or `camera`, so check all 0/1 columns for one-hot first.
    all_flag_columns = [name for name in candidates if is_mostly_flags(table.columns[name])]
    name_matches = [
        name
        for name in table.find_columns([*column_names.SECONDARY_LABEL, *column_names.POSSIBLE_LABEL])
        if name in candidates and not (normalize_column_name(name) == "y" and table.find_columns(["x"]))
    ]
    metadata_columns = table.find_columns(
        key for key in column_names.METADATA + column_names.SPLIT if key != "text"
    )
    metadata_columns += [
        name
        for name in candidates
        if name not in all_flag_columns
        and column_names.REMARKS_PATTERN.fullmatch(normalize_column_name(name))
    ]
    flag_columns = [name for name in all_flag_columns if name not in metadata_columns]
    flag_columns = [name for name in flag_columns if not normalize_column_name(name).endswith("id")]
    if set(name_matches) <= set(all_flag_columns):
        for names in (all_flag_columns, flag_columns):
            if len(names) > 1 + len(primary_columns) and _is_one_hot(table, names):
                return LabelColumns(names, MatchStrength.STRONG)
    if primary_columns:
        return LabelColumns(primary_columns, MatchStrength.STRONG)
    if set(name_matches) & set(table.find_columns(column_names.SECONDARY_LABEL)):
        return _select_label_column(table, name_matches, dataset_options, MatchStrength.STRONG)
    if name_matches:
        names = (
            flag_columns if set(name_matches) <= set(flag_columns) and len(flag_columns) > 2 else name_matches
        )
        return _select_label_column(table, names, dataset_options, MatchStrength.WEAK_NAME)
    excluded_columns = {*flag_columns, *metadata_columns, *find_group_columns(table)}
    excluded_columns.update(table.find_columns([*column_names.IMAGE, *column_names.METADATA]))
    remaining_columns = [name for name in candidates if name not in excluded_columns]
    categorical_columns = [name for name in remaining_columns if _is_categorical(table.columns[name])]
    if len(flag_columns) > 1:
        if remarks_columns := [name for name in categorical_columns if _is_remarks(table.columns[name])]:
            categorical_columns = [name for name in categorical_columns if name not in remarks_columns]
            warnings.append(
                f"These columns of {table.source} are free text, constant or mostly empty, so they were not "
                f"read as labels: {format_quoted_names(remarks_columns)}. To use one, pass it as --label."
            )
        if all(is_mostly_flags(table.columns[name], allow_numbers=True) for name in categorical_columns):
            # `read_labels` reports the invalid cells.
            flag_columns = [name for name in candidates if name in {*flag_columns, *categorical_columns}]
            categorical_columns = []
    if not categorical_columns and len(flag_columns) != 1:
        return LabelColumns(flag_columns, MatchStrength.CONTENT)
    return _select_label_column(
        table, categorical_columns + flag_columns, dataset_options, MatchStrength.CONTENT
    )


def _is_remarks(cells: Sequence[str]) -> bool:
    """Return whether `cells` are unlikely to be classes: free text, constant or mostly empty."""
    counts = Counter(filter(None, cells))
    is_long_tailed = len(counts) >= _MIN_FREE_TEXT_VALUES and max(counts.values()) >= 10 * median(
        counts.values()
    )
    is_free_text = is_long_tailed and median(len(value.split()) for value in counts) >= 3
    return is_free_text or len(counts) == 1 or counts.total() < len(cells) / 2


def is_mostly_flags(cells: Sequence[str], *, allow_numbers: bool = False) -> bool:
    """Return whether `cells` are flags with at most a few typos, which are reported as errors later."""
    typos = {cell for cell in set(cells) if cell and not is_flag_column([cell])}
    typos = typos if allow_numbers else {cell for cell in typos if not cell.isdecimal()}
    max_typo_count = (1 - _MIN_VALID_FRACTION) * len(cells)
    return is_flag_column([*set(cells) - typos]) and sum(cell in typos for cell in cells) <= max_typo_count


def _is_one_hot(table: TextTable, columns: list[str]) -> bool:
    rows = zip(*(table.columns[name] for name in columns), strict=True)
    positive_counts = [sum(parse_flag(cell) == 1 for cell in row) for row in rows]
    return max(positive_counts) == 1 and sum(positive_counts) >= _MIN_VALID_FRACTION * len(positive_counts)


def _select_label_column(
    table: TextTable, candidates: list[str], dataset_options: DatasetOptions, strength: MatchStrength
) -> LabelColumns:
    """Select one of `candidates`, or raise unless they are equivalent, like a class id and its name."""
    values_by_column = {name: set(table.columns[name]) - {""} for name in candidates}
    preferred_columns = [
        name for name in candidates if values_by_column[name] <= set(dataset_options.classes or ())
    ] or candidates
    best_column, *alternatives = sorted(
        preferred_columns, key=lambda name: all(value[-1].isdigit() for value in values_by_column[name])
    )
    if all(is_same_partition(table.columns[best_column], table.columns[name]) for name in alternatives):
        return LabelColumns([best_column], strength)
    flag_columns = [name for name in candidates if is_flag_column(table.columns[name])]
    example = f", as in --label {shorten_text(','.join(flag_columns), 200)!r}" * (len(flag_columns) > 1)
    error = AmbiguousLabelColumnError(
        f"{table.source} has multiple candidate label columns: {format_quoted_names(candidates, 30)}. "
        f"Select one, as in --label {best_column!r}, or a comma-separated list of 0/1 columns{example}."
    )
    error.match_strength = strength
    raise error


def _is_categorical(cells: Sequence[str]) -> bool:
    values = [cell for cell in cells if not (is_missing_value(cell) or is_unlabelled_name(cell))]
    return not is_split_column(cells) and len(set(values)) <= max(2, len(values) / 2)
