"""Concatenation and joining of a dataset's tables."""

from collections.abc import Sequence
from dataclasses import replace

from visionkit.datasets.formats.listing import select_held_out_split
from visionkit.datasets.tabular import column_names
from visionkit.datasets.tabular.columns import parse_flag
from visionkit.datasets.tabular.table import TextTable
from visionkit.utils.csv_files import normalize_column_name


def concatenate_tables(labelled_tables: Sequence[tuple[TextTable, list[str]]]) -> tuple[TextTable, list[str]]:
    """Concatenate the rows of `(table, label_columns)` pairs, and return one such pair."""
    first_table, label_columns = labelled_tables[0]
    name_by_key: dict[str, str] = {}
    tables = []
    for table, names in labelled_tables:
        aliases = {names[0]: label_columns[0]} if len(names) == len(label_columns) == 1 else {}
        new_names = {}
        for name in table.columns:
            alias = aliases.get(name, name)
            new_names[name] = name_by_key.setdefault(normalize_column_name(alias), alias)
        renamed_columns = {new_names[name]: cells for name, cells in table.columns.items()}
        tables.append(replace(table, columns=renamed_columns))
        label_columns = list(dict.fromkeys([*label_columns, *(new_names[name] for name in names)]))
    # A split's table omits the 0/1 column of a class that has no images in it. In multi-label data, an
    # omitted column may instead be unobserved, so fill with 0 only if `is_one_hot`.
    label_rows = (
        row
        for table, names in labelled_tables
        for row in zip(*(table.columns[name] for name in names), strict=True)
    )
    is_one_hot = len(label_columns) > 1 and all([*map(parse_flag, row)].count(1) <= 1 for row in label_rows)
    columns: dict[str, list[str]] = {}
    for name in name_by_key.values():
        fill_value = "0" if is_one_hot and name in label_columns else ""
        columns[name] = [
            cell for table in tables for cell in table.columns.get(name, [fill_value] * len(table))
        ]
    return replace(
        first_table,
        source=" and ".join(table.source for table in tables[:3])
        + (" and others" if len(tables) > 3 else ""),
        columns=columns,
        row_locations=[location for table in tables for location in table.row_locations],
        paths=[path for table in tables for path in table.paths],
        splits=[split for table in tables for split in table.splits],
    ), label_columns


def join_tables(table: TextTable, right_tables: Sequence[TextTable]) -> TextTable:
    """Left-join the columns and splits of `right_tables` to `table`, on the image path."""
    columns = dict(table.columns)
    splits = list(table.splits)
    existing_keys = set(map(normalize_column_name, columns))
    name_by_key: dict[str, str] = {}
    rows_by_path: dict[object, list[int]] = {}
    for row, path in enumerate(table.paths):
        rows_by_path.setdefault(path, []).append(row)
    for right_table in right_tables:
        # A table keyed by patient id does not list images, even if the image files are also numbered.
        if normalize_column_name(right_table.image_column) in existing_keys - set(column_names.IMAGE):
            continue
        row_pairs = [
            (row, index) for index, path in enumerate(right_table.paths) for row in rows_by_path.get(path, ())
        ]
        is_complete = len({row for row, _ in row_pairs}) == len(table) and len(set(right_table.splits)) == 1
        can_override = not (is_complete or _has_own_numbering(right_table))
        for row, right_row in row_pairs:
            # A held-out split overrides "train", which often names a table of all images.
            if splits[row] is None or can_override:
                splits[row] = select_held_out_split([splits[row], right_table.splits[right_row]])
        for name, values in right_table.columns.items():
            if row_pairs and (key := normalize_column_name(name)) not in existing_keys:
                column = columns.setdefault(name_by_key.setdefault(key, name), [""] * len(table))
                for row, right_row in row_pairs:
                    column[row] = column[row] or values[right_row]
    return replace(table, columns=columns, splits=splits)


def _has_own_numbering(table: TextTable) -> bool:
    """Return whether `table` is a competition's test table, whose ids 1, 2, ... refer to absent images."""
    stems = [path.stem for path in table.paths]
    is_numbered = stems in ([*map(str, range(start, start + len(stems)))] for start in (0, 1))
    return is_numbered and set(table.splits) == {"test"} and not table.source.endswith(".txt")
