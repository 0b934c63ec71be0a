"""Files that assign images to splits by numeric codes, by JSON keys or in numbered folds."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from visionkit.datasets.formats.listing import parse_split_name
from visionkit.datasets.formats.path_labels import parse_table_split
from visionkit.datasets.formats.source import contains_markers
from visionkit.datasets.tabular import column_names
from visionkit.datasets.tabular.reader import read_json_document
from visionkit.datasets.tabular.records import flatten_records
from visionkit.datasets.tabular.table import TextTable
from visionkit.images import natural_key

SPLIT_FILE_PATTERN = re.compile(r"(?<![a-z])(split|partition)s?(?![a-z])", re.I)
# The codes of CelebA's `list_eval_partition`, and of CUB's `train_test_split`.
_SPLITS_BY_CODE = {
    "eval_partition": {"0": "train", "1": "val", "2": "test"},
    "train_test_split": {"1": "train", "0": "test"},
}


def decode_split_codes(table: TextTable) -> TextTable:
    """Replace a numeric split column by its splits, if the file's name implies what the numbers mean."""
    stem = Path(table.source).stem.lower()
    codes = next((codes for name, codes in _SPLITS_BY_CODE.items() if name in stem), {})
    for column in table.find_columns(column_names.SPLIT):
        if set(table.columns[column]) <= codes.keys():
            return replace(
                table.drop_columns([column]), splits=[codes[cell] for cell in table.columns[column]]
            )
    return table


def read_split_document(path: Path) -> TextTable | None:
    """Read a JSON object that maps split names to lists of images. Return None for any other file."""
    if not contains_markers(path, [b'"train']) or not isinstance(document := read_json_document(path), dict):
        return None
    records = []
    for key, entries in document.items():
        if (split := parse_table_split(key)) and isinstance(entries, list):
            records += [record | {"split": split} for record in map(_parse_entry, entries) if record]
    return flatten_records(str(path), records) if records else None


def _parse_entry(entry: object) -> dict[str, Any]:
    match entry:
        case dict():
            return entry
        case str() | [str()]:
            return {"path": entry}
        case [str(name), *_, label]:
            return {"path": name, "label": label}
    return {}  # a number may be an id or a position


def select_first_fold(tables: list[TextTable], warnings: list[str]) -> list[TextTable]:
    """Keep one cross-validation fold. Fold tables are numbered, and list the same image in the same split."""
    fold_tables = [table for table in tables if table.splits[0] and re.search(r"\d", table.source)]
    occurrence_counts = Counter((table.splits[0], path) for table in fold_tables for path in set(table.paths))
    name_patterns = Counter(re.sub(r"\d+", "", table.source) for table in fold_tables)
    path_splits = {(path, split) for split, path in occurrence_counts}
    is_overlapping = len(path_splits) > len({path for path, _ in path_splits})  # two folds swap their splits
    if len(name_patterns) == len(fold_tables) or not (is_overlapping or max(occurrence_counts.values()) > 1):
        return tables
    first_sources: dict[str, str] = {}
    for source in sorted((table.source for table in fold_tables), key=natural_key):
        first_sources.setdefault(re.sub(r"\d+", "", source), source)
    skipped_sources = {table.source for table in fold_tables} - set(first_sources.values())
    warnings.append(f"Used the first of several folds: {', '.join([*first_sources.values()][:3])}.")
    return [table for table in tables if table.source not in skipped_sources]


def defines_split(table: TextTable) -> bool:
    return any(table.splits) or any(
        parse_split_name(cell) or name in table.find_columns(column_names.SPLIT_FLAGS)
        for name, cells in table.columns.items()
        for cell in set(cells)
    )
