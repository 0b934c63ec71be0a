"""Parsing of a table column of numbers."""

import re

from visionkit.datasets.label_normalization import find_missing_labels
from visionkit.datasets.tabular.table import TextTable, raise_row_errors
from visionkit.tasks.numeric_labels import format_number, parse_number
from visionkit.utils.formatting import shorten_text

_THOUSANDS_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def parse_numeric_column(
    table: TextTable, column: str, purpose: str = "regression"
) -> tuple[list[str | None], set[str]]:
    """Return each row's number as text, or None if it is missing, and the cells that denote that.

    Raises:
        DataError: A cell is neither a number nor missing. The message names its line.
    """
    cells = table.get_column(column)
    # A comma is the decimal separator, unless every comma in the column could separate thousands.
    has_decimal_commas = any("," in cell and not _THOUSANDS_PATTERN.fullmatch(cell) for cell in cells)
    values = [parse_number(cell.replace(",", ".") if has_decimal_commas else cell) for cell in cells]
    texts = [cell for cell, value in zip(cells, values, strict=True) if value is None]
    missing_values = find_missing_labels([*texts, "0"], None, [])  # `NA` is missing only among numbers
    raise_row_errors(
        (location, f"{purpose} requires a plain number in the column {column!r}; got {shorten_text(cell)!r}")
        for location, cell, value in zip(table.row_locations, cells, values, strict=True)
        if value is None and cell not in missing_values
    )
    return [None if value is None else format_number(value) for value in values], missing_values
