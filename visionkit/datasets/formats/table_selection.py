"""Selection of the tables that hold the labels, among a directory's tables and its directory names."""

import re
from collections.abc import Sequence
from pathlib import Path

from visionkit.datasets.formats.listing import ImageListing, casefold_text, format_quoted_names
from visionkit.datasets.formats.path_labels import create_path_matcher
from visionkit.datasets.options import DatasetOptions
from visionkit.datasets.tabular import column_names
from visionkit.datasets.tabular.discovery import is_geometry_file_name, is_label_file_name
from visionkit.datasets.tabular.label_columns import (
    AmbiguousLabelColumnError,
    MatchStrength,
    find_label_columns,
)
from visionkit.datasets.tabular.labels import ParsedLabels
from visionkit.datasets.tabular.table import TextTable
from visionkit.errors import DataError
from visionkit.utils.csv_files import normalize_number
from visionkit.utils.formatting import format_count

DIRECTORY_LABEL_OPTION = "folder"
# Beside class directories, these possible label columns more often describe something else.
_METADATA_NAMES = ("level", "tag", "tags", "y")
# A column such as `gt_label`, or one of a table without a header.
_LABEL_COLUMN_PATTERN = re.compile(r"(label|class|category)(s|es|.?name|.?id)?$|^column \d+$")

TableWithLabelColumns = tuple[TextTable, list[str]]


def select_label_tables(
    tables: Sequence[TextTable], listing: ImageListing | None, options: DatasetOptions, warnings: list[str]
) -> list[TableWithLabelColumns]:
    """Select the tables that label disjoint sets of images. The others only add columns or a split."""
    candidates: list[tuple[TextTable, list[str], MatchStrength]] = []
    ambiguities: list[tuple[TextTable, AmbiguousLabelColumnError]] = []
    path_labels = dict(zip(listing.paths, listing.labels, strict=True)) if listing else {}
    for table in sorted(tables, key=lambda table: -len(set(table.paths))):
        # Beside other tables, boxes and landmarks are labels only on request.
        if (
            len(tables) > 1
            and is_geometry_file_name(table.source)
            and not options.label
            and not table.find_columns(column_names.PRIMARY_LABEL)
        ):
            continue
        try:
            columns, strength = find_label_columns(table, options, warnings)
        except AmbiguousLabelColumnError as error:
            if error.match_strength == MatchStrength.STRONG:
                raise
            ambiguities.append((table, error))
            continue
        if columns and not (len(tables) > 1 and _has_placeholder_labels(table, columns)):
            candidates.append((table, columns, strength))
    # Apply `STRONG` column matches to all tables, because a small table may have too few rows for detection.
    strong_columns = {
        name for _, names, strength in candidates if strength == MatchStrength.STRONG for name in names
    }
    if strong_columns:
        selected_tables = [(table, names) for table, names, _ in candidates if strong_columns & set(names)]
        return _select_disjoint_tables(selected_tables, warnings)
    if any(_has_directory_labels(table, name, path_labels) for table in tables for name in table.columns):
        return []
    overriding_columns = [
        names for table, names, strength in candidates if _should_override_directories(table, strength)
    ]
    eligible_tables = [
        (table, names, strength)
        for table, names, strength in candidates
        if not listing
        or _should_override_directories(table, strength)
        or (table.splits[0] and names in overriding_columns)  # `test.csv` beside `train.csv`
    ]
    max_strength = max((strength for _, _, strength in eligible_tables), default=MatchStrength.CONTENT)
    for table, ambiguity in ambiguities:
        if (not listing or is_label_file_name(table.source)) and (
            not eligible_tables or (ambiguity.match_strength >= max_strength and table.splits[0] != "test")
        ):
            raise ambiguity
    if eligible_tables or listing is None:
        selected_tables = [
            (table, names) for table, names, strength in eligible_tables if strength == max_strength
        ]
        return _select_disjoint_tables(selected_tables, warnings)
    for table, columns, strength in candidates:
        message = f"{table.source} may contain labels in {format_quoted_names(columns, 4)}"
        if is_label_file_name(table.source) or _is_rival_labelling(table, columns[0], strength, path_labels):
            raise DataError(
                f"{message}, but the directory or file names define the classes "
                f"{format_quoted_names(dict.fromkeys(listing.labels), 4)}. "
                f"Pass --label with a column, or --label {DIRECTORY_LABEL_OPTION}. {table.describe_columns()}"
            )
        warnings.append(f"{message}, but the directory names were used. Pass --label to select a column.")
    return []


def _is_rival_labelling(
    table: TextTable, column: str, strength: MatchStrength, path_labels: dict[Path, str]
) -> bool:
    """Return whether a column that is named like labels is independent of the directory names."""
    has_label_name = strength == MatchStrength.WEAK_NAME and column not in table.find_columns(_METADATA_NAMES)
    has_label_name |= bool(_LABEL_COLUMN_PATTERN.search(casefold_text(column)))
    if not (has_label_name or re.search("label|annot", casefold_text(Path(table.source).stem))):
        return False
    rows = [
        (path_labels[path], cell)
        for path, cell in zip(table.paths, table.columns[column], strict=True)
        if path in path_labels
    ]
    pairs = {(name, cell) for name, cell in rows if cell and name not in cell.split()}
    is_hierarchy = len(pairs) in (len({name for name, _ in pairs}), len({cell for _, cell in pairs}))
    return len(rows) > len(path_labels) / 2 and not is_hierarchy


def _has_placeholder_labels(table: TextTable, columns: list[str]) -> bool:
    """Return whether `table` is a test table with one placeholder label in every row, as in competitions."""
    distinct_rows = set(zip(*(table.columns[name] for name in columns), strict=True))
    is_constant = table.splits[0] == "test" and len(distinct_rows) == 1 < len(table)
    return is_constant and normalize_number(next(iter(distinct_rows))[0]) in ("", "-1", "0", "?")


def _should_override_directories(table: TextTable, strength: MatchStrength) -> bool:
    """Return whether the file name denotes labels. `metadata` also needs a match stronger than `CONTENT`."""
    return is_label_file_name(table.source) and (
        strength > MatchStrength.CONTENT or Path(table.source).stem != "metadata"
    )


def _has_directory_labels(table: TextTable, column: str, path_labels: dict[Path, str]) -> bool:
    rows = zip(table.paths, table.columns[column], strict=True)
    label_pairs = {(path_labels[path], value) for path, value in rows if path in path_labels}
    return len(label_pairs) > 1 and all(
        casefold_text(name) == casefold_text(value) for name, value in label_pairs
    )


def _select_disjoint_tables(
    tables: list[TableWithLabelColumns], warnings: list[str]
) -> list[TableWithLabelColumns]:
    """Keep the largest of overlapping `tables`. Raise on label conflicts, except from much smaller tables."""
    selected_tables: list[TableWithLabelColumns] = []
    source_by_path: dict[Path, tuple[TextTable, list[str]]] = {}
    for table, columns in tables:
        label_rows = map(list, zip(*(table.columns[name] for name in columns), strict=True))
        rows = list(zip(table.paths, label_rows, strict=True))
        overlapping_rows = [(source_by_path[path], row) for path, row in rows if path in source_by_path]
        if len(overlapping_rows) <= len(table) / 2:
            selected_tables.append((table, columns))
            source_by_path |= {path: (table, row) for path, row in rows}
        elif conflicts := [source for (source, source_row), row in overlapping_rows if source_row != row]:
            if len(table) > len(conflicts[0]) / 2 or len(conflicts) < len(overlapping_rows) / 2:
                raise DataError(
                    f"{conflicts[0].source} and {table.source} label {format_count(len(conflicts), 'image')} "
                    "differently. Pass the correct table as `data`, instead of its directory."
                )
            warnings.append(f"Ignored the labels of {table.source}, since {conflicts[0].source} has more.")
    return selected_tables


def should_prefer_directories(listing: ImageListing, table: TextTable, labels: ParsedLabels) -> bool:
    """Return whether `table` repeats a subset of the directory labels. Raise if a small subset differs."""
    path_labels = dict(zip(listing.paths, listing.labels, strict=True))
    listed_count = len(path_labels.keys() & set(table.paths))
    if listed_count == len(path_labels):
        return False
    matcher = create_path_matcher(list(dict.fromkeys(listing.labels)))
    directory_labels = [path_labels.get(table.paths[row]) for row in labels.rows]
    label_pairs = set(zip(directory_labels, labels.texts, strict=True))
    if all(name and matcher.find_class(text) == name for name, text in label_pairs):
        return True
    if listed_count < len(path_labels) / 2:
        raise DataError(
            f"{table.source} labels only {listed_count:,} of the {len(path_labels):,} images, and disagrees "
            "with their directory or file names. Pass the table as `data` to use it, or pass "
            f"--label {DIRECTORY_LABEL_OPTION}."
        )
    return False
