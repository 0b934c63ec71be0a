"""Conversion of a table of cases to one row for each image, for training and for prediction."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from visionkit.cases.columns import CASE_COLUMN, CaseColumns
from visionkit.datasets.label_normalization import (
    find_case_conflict,
    is_missing_id,
    is_missing_value,
    normalize_group_ids,
)
from visionkit.datasets.tabular.columns import create_missing_column_error
from visionkit.datasets.tabular.numeric_cells import parse_numeric_column
from visionkit.datasets.tabular.path_resolution import (
    AmbiguousPathMessage,
    ImagePathIndex,
    find_image_column,
    resolve_image_paths,
)
from visionkit.datasets.tabular.spreadsheet_artifacts import reject_rounded_ids
from visionkit.datasets.tabular.table import TextTable, raise_row_errors
from visionkit.errors import DataError
from visionkit.tasks.numeric_labels import parse_number
from visionkit.utils.csv_files import normalize_id
from visionkit.utils.formatting import format_count, shorten_text

# With fewer distinct numbers, a column that also has text is categorical, like the stages 1, 2, 3a and 3b.
_MIN_DISTINCT_NUMBER_COUNT = 6
# With this many distinct values that start with a number, a categorical column is probably a measurement.
_MIN_DISTINCT_QUANTITY_COUNT = 12
_QUANTITY_PATTERN = re.compile(r"\W*\d")


class CaseRows(NamedTuple):
    """A table with one row for each image of each case, and the column `CASE_COLUMN`.

    Attributes:
        columns: The case columns, with `numeric_features` set.
        errors: By row index, why the row's image was not found.
        incomplete_cases: The keys of the cases that name a missing file beside an existing one.
    """

    table: TextTable
    columns: CaseColumns
    errors: dict[int, str]
    incomplete_cases: set[str]
    warnings: list[str]


def read_case_rows(table: TextTable, columns: CaseColumns, root: Path, split: str | None = None) -> CaseRows:
    """List the images of each case of `table`, whose relative paths start at `root`."""
    path_index = ImagePathIndex(root)
    is_training = columns.numeric_features is None
    table, columns = parse_features(table, columns)
    warnings = [*_check_categories(table, columns)] if is_training else []
    is_run_table = CASE_COLUMN in table.columns and "path" in table.columns  # such as `split.csv`
    if is_run_table and table.find_columns(["predicted", "likeliest"]):
        raise DataError(
            f"{table.source} lists only the deciding image of each case. Pass the original table, or the "
            "run's split.csv."
        )
    image_columns = ["path"] if is_run_table else _find_columns(table, columns.images, "--images")
    image_columns = image_columns or [*filter(None, [find_image_column(table, root, path_index)])]
    if not image_columns:
        raise DataError(f"No column of {table.source} matches images in {root}. {table.describe_columns()}")
    image_cells = [
        [cell for cell in row if not is_missing_value(cell)]
        for row in zip(*map(table.get_column, image_columns), strict=True)
    ]
    case_column = (
        CASE_COLUMN if is_run_table and not table.find_columns([columns.case or ""]) else columns.case
    )
    name_by_row_key = {
        f"row {row}": "|".join(cells) or table.row_locations[row] for row, cells in enumerate(image_cells)
    }
    keys = _read_keys(table, case_column) if case_column else [*name_by_row_key]
    table = unify_case_cells(replace(table, columns=table.columns | {CASE_COLUMN: keys}), columns.features)
    # A case without an image keeps a row, for which path resolution reports an error.
    rows, cells = zip(
        *((row, cell) for row, cells in enumerate(image_cells) for cell in cells or [""]), strict=True
    )
    table = table.select_rows(rows).drop_columns(image_columns)
    table = replace(table, columns={image_columns[0]: [*cells]} | table.columns)
    table, errors = resolve_image_paths(table, root, path_index, split, image_columns[0])
    keys = table.columns[CASE_COLUMN] if case_column else _merge_row_keys(table, name_by_row_key, columns)
    table = replace(table, image_column=", ".join(image_columns), columns=table.columns | {CASE_COLUMN: keys})
    # A sheet with a column for each view often names a view that was never taken, or was discarded.
    found_keys = {key for row, key in enumerate(keys) if row not in errors}
    skipped_rows = {
        row
        for row, error in errors.items()
        if len(image_columns) > 1 and keys[row] in found_keys and not isinstance(error, AmbiguousPathMessage)
    }
    incomplete_cases = {keys[row] for row in skipped_rows}
    warnings += [
        f"Used the remaining images of {format_count(len(incomplete_cases), 'case')} with a missing file, "
        f"such as {shorten_text(table.paths[row].name)!r} in {table.row_locations[row]}."
        for row in sorted(skipped_rows)[:1]
    ]
    rows = tuple(row for row in range(len(table)) if row not in skipped_rows)
    errors = {index: errors[row] for index, row in enumerate(rows) if row in errors}
    return CaseRows(table.select_rows(rows), columns, errors, incomplete_cases, warnings)


def list_distinct_rows(table: TextTable) -> list[int]:
    """Return the first row of each image of each case, because a sheet may repeat a case's row."""
    first_rows: dict[tuple[str, Path], int] = {}
    for row, key in enumerate(zip(table.columns[CASE_COLUMN], table.paths, strict=True)):
        first_rows.setdefault(key, row)
    return [*first_rows.values()]


def parse_features(table: TextTable, columns: CaseColumns) -> tuple[TextTable, CaseColumns]:
    """Return `table` with the feature names of `columns`, plain numbers, and "" for missing values."""
    features = {}
    numeric_features = []
    source_names = _find_columns(table, columns.features, "--features")
    for name, source_name in zip(columns.features, source_names, strict=True):
        cells = ["" if is_missing_value(cell) else cell for cell in table.get_column(source_name)]
        if _is_numeric(cells) if columns.numeric_features is None else name in columns.numeric_features:
            cells = [text or "" for text in parse_numeric_column(table, source_name, "--features")[0]]
            numeric_features.append(name)
        features[name] = cells
    table = table.drop_columns(source_names)
    table = replace(table, columns=table.columns | features)
    return table, replace(columns, numeric_features=numeric_features)


def unify_case_cells(table: TextTable, names: Sequence[str]) -> TextTable:
    """Fill the empty cells of the columns `names` from the case's other rows, and reject different values."""
    keys = table.columns[CASE_COLUMN]
    columns = dict(table.columns)
    for name in names:
        cell_by_key = {key: cell for key, cell in reversed([*zip(keys, columns[name], strict=True)]) if cell}
        raise_row_errors(
            (
                location,
                f"the case {shorten_text(key)!r} has both {shorten_text(cell_by_key[key])!r} and "
                f"{shorten_text(cell)!r} in the column {name!r}, but a case has one label and one value of "
                "each feature. To predict for each image, pass --group instead of --case",
            )
            for location, key, cell in zip(table.row_locations, keys, columns[name], strict=True)
            if cell and normalize_id(cell) != normalize_id(cell_by_key[key])
        )
        columns[name] = [cell_by_key.get(key, "") for key in keys]
    return replace(table, columns=columns)


def _find_columns(table: TextTable, names: Sequence[str], option: str) -> list[str]:
    for name in names:
        if not table.find_columns([name]):
            raise create_missing_column_error(table, name, option)
    return table.find_columns(names)


def _is_numeric(cells: Sequence[str]) -> bool:
    numbers = [cell for cell in cells if parse_number(cell.replace(",", ".")) is not None]
    text_count = sum(
        not is_missing_id(cell) for cell in cells if parse_number(cell.replace(",", ".")) is None
    )
    return len(numbers) > text_count and (not text_count or len(set(numbers)) >= _MIN_DISTINCT_NUMBER_COUNT)


def _read_keys(table: TextTable, case_column: str) -> list[str]:
    [name] = _find_columns(table, [case_column], "--case")
    reject_rounded_ids(table, name)
    keys = normalize_group_ids(table.get_column(name), name, [])
    raise_row_errors(
        (location, f"the case id is missing in the column {name!r}")
        for location, key in zip(table.row_locations, keys, strict=True)
        if not key
    )
    return [*filter(None, keys)]


def _merge_row_keys(table: TextTable, name_by_row_key: Mapping[str, str], columns: CaseColumns) -> list[str]:
    """Return each image's case key. Source rows with the same files and features are one case.

    Resolved paths are compared, because one file name, such as `left.png`, can be in many directories.
    """
    row_keys = table.columns[CASE_COLUMN]
    inputs_by_row_key = defaultdict(list)
    for row, row_key in enumerate(row_keys):
        cells = [table.columns[feature][row] for feature in columns.features]
        inputs_by_row_key[row_key].append((table.paths[row], *cells))
    key_by_inputs: dict[tuple[object, ...], str] = {}
    key_by_row_key = {}
    name_counts: Counter[str] = Counter()
    for row_key, image_inputs in inputs_by_row_key.items():
        name = name_by_row_key[row_key]
        if (inputs := (name, *image_inputs)) not in key_by_inputs:
            name_counts[name] += 1
            key_by_inputs[inputs] = name if name_counts[name] == 1 else f"{name} ({name_counts[name]})"
        key_by_row_key[row_key] = key_by_inputs[inputs]
    return [key_by_row_key[row_key] for row_key in row_keys]


def _check_categories(table: TextTable, columns: CaseColumns) -> Iterator[str]:
    """Yield a warning for each categorical feature that the encoding may misread."""
    for name in columns.features:
        if name in (columns.numeric_features or ()):
            continue
        values = [*dict.fromkeys(table.columns[name])]
        quantities = [*filter(_QUANTITY_PATTERN.match, values)]
        if len(quantities) >= _MIN_DISTINCT_QUANTITY_COUNT:
            example = next((value for value in quantities if parse_number(value) is None), quantities[0])
            yield (
                f"The feature {name!r} is read as unordered categories, although {len(quantities):,} of its "
                f"values start with a number, such as {shorten_text(example)!r}. If it is a measurement, "
                "remove the units and other text."
            )
        elif spellings := find_case_conflict(values):
            yield (
                f"The values {' and '.join(repr(shorten_text(text)) for text in spellings)} of the feature "
                f"{name!r} are one category, because letter case is ignored. If they differ, rename one."
            )
