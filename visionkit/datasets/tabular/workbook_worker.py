"""A child process that pickles the sheets of the workbook `sys.argv[1]`, or an error message, to stdout."""

import bisect
import pickle
import sys
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook


def _read_sheet(sheet: CalamineSheet, has_merged_cells: bool) -> tuple[int, dict[int, list[Any]]]:
    """Return `first_column`, the first used column's index, and the non-empty rows by row index."""
    if sheet.start is None:
        return 0, {}
    first_column = sheet.start[1]
    rows = {index: row for index, row in enumerate(sheet.iter_rows()) if row.count("") < len(row)}
    row_indices = list(rows)
    # Copy the value of a vertically merged cell, such as a patient id, to every row in its range.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merged_cells else ():
        if top in rows and 0 <= (column := left - first_column) < len(rows[top]):
            for index in row_indices[bisect.bisect(row_indices, top) : bisect.bisect(row_indices, bottom)]:
                rows[index][column] = rows[top][column]
    return first_column, rows


def _read_workbook(path: Path) -> dict[str, tuple[int, dict[int, list[Any]]]] | str:
    has_merged_cells = path.suffix.lower() != ".ods"  # calamine cannot load ODS merged cells.
    try:
        with CalamineWorkbook.from_path(path) as workbook:
            sheets = {}
            for name in workbook.sheet_names:
                sheet = workbook.get_sheet_by_name(name, load_merged_cells=has_merged_cells)
                sheets[name] = _read_sheet(sheet, has_merged_cells)
                del sheet  # Free the cells before the next sheet is loaded.
            return sheets
    except (CalamineError, OSError) as error:
        return str(error)


if __name__ == "__main__":
    pickle.dump(_read_workbook(Path(sys.argv[1])), sys.stdout.buffer)
