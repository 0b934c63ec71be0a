"""The rows of a table that name an image but have no label."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from visionkit.datasets.formats.listing import UnlabelledRow, parse_split_name
from visionkit.datasets.options import DatasetOptions
from visionkit.datasets.tabular.columns import is_flag_column, read_groups, read_splits
from visionkit.datasets.tabular.review_manifest import STATUS_COLUMN
from visionkit.datasets.tabular.table import TextTable
from visionkit.errors import DataError


def list_unlabelled_rows(
    table: TextTable,
    label_by_row: Mapping[int, str],
    labelled_groups: Sequence[str | None],
    split_column: str | None,
    options: DatasetOptions,
) -> list[UnlabelledRow]:
    """Return the rows of `table` whose image has no label, except those that a reviewer has excluded.

    `labelled_groups` has the group of each row in `label_by_row`.
    """
    labelled_paths = {table.paths[row] for row in label_by_row}
    statuses = table.columns.get(STATUS_COLUMN) or [""] * len(table)
    rows = [row for row, path in enumerate(table.paths) if path not in labelled_paths and not statuses[row]]
    if not rows:
        return []
    if split_column and not is_flag_column(cells := table.columns[split_column]):
        # An unlabelled row may have a split such as `pool`.
        cells = [cell if parse_split_name(cell) else "" for cell in cells]
        table = replace(table, columns=table.columns | {split_column: cells})
    groups: list[str | None] = [None] * len(table)
    try:
        _, splits = read_splits(table, options.split, [])
        if any(labelled_groups):
            labels = [label_by_row.get(row, "") for row in range(len(table))]
            _, groups = read_groups(table, labels, options.group, [])
    except DataError:  # leakage cannot be checked, so the rows stay unused; the labelled rows are valid
        return []
    if not any(splits[row] == "test" for row in label_by_row):  # `val` then becomes the test split
        splits = ["test" if split == "val" else split for split in splits]
    # A group that merges several ids is named after its first row, which may be unlabelled.
    aliases = {
        groups[row]: group for row, group in zip(label_by_row, labelled_groups, strict=True) if groups[row]
    }
    return [
        UnlabelledRow(
            table.paths[row],
            aliases.get(groups[row], groups[row]),
            splits[row],
            {name: values[row] for name, values in table.columns.items()},
        )
        for row in rows
    ]
