"""Detection of what spreadsheets add to a table: rows of totals, and ids in scientific notation."""

import math
import os
import re
from pathlib import Path

from visionkit.datasets.tabular.table import TextTable, raise_row_errors
from visionkit.utils.csv_files import normalize_number

_SUMMARY_PATTERN = re.compile(
    r"((grand |sub-?)?totals?|totale|totaal|sum|summe|somme|suma|gesamt\w*|count|average|mean):?",
    re.IGNORECASE,
)
_SCIENTIFIC_PATTERN = re.compile(r"\d([.,]\d+)?E\+\d\d")


def drop_summary_rows(table: TextTable, image_column: str, base: Path) -> TextTable:
    """Return `table` without the rows that aggregate the others instead of naming an image under `base`."""

    def is_summary_row(row: int, image_cell: str) -> bool:
        if image_cell:
            return bool(_SUMMARY_PATTERN.fullmatch(image_cell)) and not os.path.isfile(base / image_cell)
        cells = (cells[row] for cells in table.columns.values())
        return any(map(_SUMMARY_PATTERN.fullmatch, cells)) or (
            row == len(table) - 1 and _ends_with_sums(table)
        )

    rows = [row for row, cell in enumerate(table.columns[image_column]) if not is_summary_row(row, cell)]
    return table if len(rows) == len(table) else table.select_rows(rows)


def _ends_with_sums(table: TextTable) -> bool:
    try:
        columns = [[float(cell or 0) for cell in cells] for cells in table.columns.values() if cells[-1]]
    except ValueError:
        return False
    return all(math.isclose(values[-1], sum(values[:-1])) for values in columns)


def is_rounded_id(cell: str) -> bool:
    return bool(_SCIENTIFIC_PATTERN.fullmatch(cell)) and normalize_number(cell) == cell


def reject_rounded_ids(table: TextTable, column: str) -> None:
    """Raise if `column` has ids such as `2.02301E+14`, whose last digits a spreadsheet has discarded."""
    raise_row_errors(
        (
            location,
            f"the id {cell} in the column {column!r} was rounded to scientific notation, as Excel does with "
            "long numbers, so its last digits are lost. Export the original table with this column as text",
        )
        for location, cell in zip(table.row_locations, table.columns[column], strict=True)
        if is_rounded_id(cell)
    )
