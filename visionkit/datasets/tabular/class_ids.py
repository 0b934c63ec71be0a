"""Replacement of the class ids in text lists by the names that the dataset gives them elsewhere."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from visionkit.datasets.formats.path_labels import infer_classes, is_generic_name
from visionkit.datasets.tabular.columns import is_same_partition
from visionkit.datasets.tabular.reader import read_text_lines
from visionkit.datasets.tabular.table import TextTable
from visionkit.datasets.tabular.text_lists import LABEL_COLUMN
from visionkit.errors import DataError

NAME_FILE_PATTERN = re.compile(r"_?classes|synsets|(class|label)[_-]?(names|list|map)|categories\w*|names")
_ID_LIST_COLUMN = f"{LABEL_COLUMN}s"
_FLAG_COLUMN_PATTERN = re.compile(rf"{LABEL_COLUMN} (\d+)")


def name_class_ids(
    tables: Sequence[TextTable], name_files: Sequence[Path], classes: Sequence[str] | None
) -> list[TextTable]:
    """Return `tables` with class names, from the images' directories, `name_files` or the file names.

    The ids are kept if nothing names them unambiguously, or if they are a model's `classes`.
    """
    # If one list has several ids in a line, all of them are lists of labels.
    column = _ID_LIST_COLUMN if any(_ID_LIST_COLUMN in table.columns for table in tables) else LABEL_COLUMN
    tables = [_rename_columns(table, {LABEL_COLUMN: column}) for table in tables]
    rows = [
        (path, label_id)
        for table in tables
        for path, cell in zip(table.paths, table.columns.get(column, ()), strict=False)
        for label_id in cell.split("|")
        if label_id not in ("", "-1")
    ]
    ids = {label_id for _, label_id in rows}
    if not ids:
        return [_name_flag_columns(table, name_files) for table in tables]
    if not all(map(str.isdecimal, ids)) or ids <= set(classes or ()):
        return tables
    paths = [path for path, _ in rows]
    row_ids = [label_id for _, label_id in rows]
    name_maps = [
        _match_names(row_ids, [path.parent.name for path in paths]),
        *(_read_name_file(path, ids) for path in name_files),
        _match_names(row_ids, infer_classes([path.name for path in paths]) or []),
    ]
    names = next(filter(None, name_maps), {})

    def name_cell(cell: str) -> str:
        return "|".join(names.get(label_id, label_id) for label_id in cell.split("|"))

    return [
        replace(table, columns=table.columns | {column: [*map(name_cell, table.columns[column])]})
        if column in table.columns
        else table
        for table in tables
    ]


def _match_names(ids: list[str], names: list[str]) -> dict[str, str] | None:
    """Return the name of each id if `ids` and `names` correspond one to one."""
    is_named = len(set(names)) > 1 and not any(
        name.isdecimal() or is_generic_name(name) for name in set(names)
    )
    return dict(zip(ids, names, strict=True)) if is_named and is_same_partition(ids, names) else None


def _read_name_file(path: Path, ids: set[str]) -> dict[str, str] | None:
    """Read lines of `ID NAME`, `NAME ID` or `NAME`. Return None unless they name all of `ids`."""
    lines = [line for line in read_text_lines(path) if line]
    numbers = sorted(map(int, ids))
    for pairs in (
        [line.split(maxsplit=1) for line in lines],
        [line.rsplit(maxsplit=1)[::-1] for line in lines],
    ):
        if all(len(pair) == 2 and pair[0].isdecimal() for pair in pairs):
            names = {int(number): name for number, name in pairs}
            lines = [*names.values()]
            if len(set(lines)) == len(pairs) and names.keys() >= set(numbers):
                return {label_id: names[int(label_id)] for label_id in ids}
            break
    # Lines are numbered from 0, as in Datumaro's `synsets.txt`, unless the ids reach the line count.
    first_id = int(numbers[-1] == len(lines) and numbers[0] > 0)
    is_certain = first_id == 1 or numbers[0] == 0 or path.stem == "synsets"
    if not is_certain or len(set(lines)) < len(lines):
        return None
    if numbers[-1] - first_id >= len(lines):
        if path.stem == "synsets":
            raise DataError(f"The label id {numbers[-1]} is not among the {len(lines):,} classes of {path}.")
        return None
    return {label_id: lines[int(label_id) - first_id] for label_id in ids}


def _name_flag_columns(table: TextTable, name_files: Sequence[Path]) -> TextTable:
    """Name the 0/1 columns of a list after a file that has one name for each of them."""
    ids = {match[1] for name in table.columns if (match := _FLAG_COLUMN_PATTERN.fullmatch(name))}
    names = next(filter(None, (_read_name_file(path, ids) for path in name_files if ids)), {})
    return _rename_columns(table, {f"{LABEL_COLUMN} {index}": name for index, name in names.items()})


def _rename_columns(table: TextTable, names: dict[str, str]) -> TextTable:
    return replace(table, columns={names.get(name, name): cells for name, cells in table.columns.items()})
