"""Listing of tables whose cells are typed values, under the column rules of text tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from visionkit.datasets.formats.listing import EVAL_SPLIT, ImageListing, LabellingWarning
from visionkit.datasets.formats.manifests import build_listing, require_label_columns
from visionkit.datasets.options import DatasetOptions
from visionkit.datasets.tabular import column_names
from visionkit.datasets.tabular.cell_values import resolve_class_indices
from visionkit.datasets.tabular.columns import read_splits
from visionkit.datasets.tabular.joins import join_tables
from visionkit.datasets.tabular.labels import ParsedLabels, read_labels
from visionkit.datasets.tabular.records import format_cell
from visionkit.datasets.tabular.table import TextTable
from visionkit.errors import DataError, OptionError
from visionkit.tasks import create_task
from visionkit.tasks.label_parsing import has_multilabel_format, to_label_matrix
from visionkit.utils.csv_files import normalize_column_name
from visionkit.utils.formatting import format_count

_MISSING_CELL = "#N/A"


@dataclass(frozen=True)
class Shard:
    """A part of a typed table.

    Attributes:
        name: The name in messages.
        split: A member of `SPLIT_ORDER`, or None.
        paths: Each row's image file.
        columns: The Python values, by column name, without the images.
    """

    name: str
    split: str | None
    paths: list[Path]
    columns: Mapping[str, Sequence[Any]]


def list_shards(
    shards: Sequence[Shard],
    class_names: Mapping[str, list[str]],
    source: str,
    root: Path,
    options: DatasetOptions,
    side_tables: Sequence[TextTable] = (),
) -> ImageListing:
    """List the rows of `shards`, with the columns and splits of `side_tables`.

    `class_names` names the indices in each column that declares classes.
    """
    if options.level:
        raise OptionError(f"`level` applies only to class directories; got {options.level}.")
    shards = [replace(shard, columns=_mask_withheld_labels(shard, options)) for shard in shards]
    values: dict[str, list[Any]] = {
        name: [value for shard in shards for value in shard.columns.get(name, [None] * len(shard.paths))]
        for name in dict.fromkeys(name for shard in shards for name in shard.columns)
    }
    table = TextTable(
        source,
        {name: _format_column(column, class_names.get(name)) for name, column in values.items()},
        [f"{shard.name}, row {row + 1}" for shard in shards for row in range(len(shard.paths))],
        paths=[path for shard in shards for path in shard.paths],
        splits=[shard.split for shard in shards for _ in shard.paths],
    )
    if not len(table):
        raise DataError(f"{source} has no rows.")
    table = join_tables(table, side_tables)
    values = {**table.columns, **values}
    warnings: list[str] = []
    columns = _select_label_columns(table, class_names, options, warnings)
    classes = None
    if len(columns) == 1 and (columns[0] in class_names or _is_label_matrix(values[columns[0]])):
        labels, classes = _encode_labels(values[columns[0]], columns[0], class_names.get(columns[0]), options)
        if unlabelled_count := len(table) - len(labels.rows):
            warnings.append(
                LabellingWarning(f"Left out {format_count(unlabelled_count, 'unlabelled image')}.")
            )
    else:
        # Without a 0, the classes are -1 and 1.
        if len(columns) == 1 and 0 in (column := values[columns[0]]) and not options.is_regression:
            cells = zip(column, table.columns[columns[0]], strict=True)
            table.columns[columns[0]] = ["" if value == -1 else cell for value, cell in cells]
        labels = read_labels(table, columns, options, warnings)
    listing = build_listing(table, labels, root, options, warnings)
    if listing.splits:
        listing = replace(listing, splits=_get_row_splits(table, listing, options))
    return replace(listing, classes=None if options.include_unlabelled else classes)


def _get_row_splits(table: TextTable, listing: ImageListing, options: DatasetOptions) -> list[str | None]:
    """Return the splits of `listing`. A held-out shard overrides a split column, which may predate it."""
    splits = dict(zip(table.paths, read_splits(table, options.split, [])[1], strict=True))
    if not options.split and len(set(table.splits)) > 1:
        shard_splits = zip(table.paths, table.splits, strict=True)
        splits |= {path: split for path, split in shard_splits if split not in (None, "train")}
    # For Hugging Face, `eval` is always a test split.
    return ["test" if splits[path] == EVAL_SPLIT else splits[path] for path in listing.paths]


def _mask_withheld_labels(shard: Shard, options: DatasetOptions) -> dict[str, Sequence[Any]]:
    """Return the columns of `shard`, with None for a held-out split's labels if all of them are -1."""
    if shard.split in (None, "train"):
        return dict(shard.columns)
    label_keys = {*column_names.PRIMARY_LABEL, normalize_column_name(options.label or "")}
    return {
        name: [None] * len(column)
        if normalize_column_name(name) in label_keys and column.count(-1) == len(column)
        else column
        for name, column in shard.columns.items()
    }


def _format_column(column: Sequence[Any], names: Sequence[str] | None) -> list[str]:
    """Format the cells. Among lists, None is unlabelled, because an empty cell is an empty list."""
    null_cell = _MISSING_CELL if any(isinstance(value, list) for value in column) else ""
    return [
        null_cell if value is None else format_cell(resolve_class_indices(value, names)).strip()
        for value in column
    ]


def _select_label_columns(
    table: TextTable, class_names: Mapping[str, list[str]], options: DatasetOptions, warnings: list[str]
) -> list[str]:
    other_roles = table.find_columns((*column_names.METADATA, *column_names.SPLIT, *column_names.GROUP))
    declared_columns = [name for name in class_names if name in table.columns and name not in other_roles]
    named_columns = table.find_columns([options.default_label or "", *column_names.PRIMARY_LABEL])
    if len(declared_columns) == 1 and not (options.label or named_columns):
        return declared_columns
    return require_label_columns(table, options, warnings)


def _is_label_matrix(column: Sequence[Any]) -> bool:
    return to_label_matrix([value for value in column if value is not None]) is not None


def _encode_labels(
    column: Sequence[Any], name: str, classes: list[str] | None, options: DatasetOptions
) -> tuple[ParsedLabels, list[str]]:
    """Parse class indices, lists of them or 0/1 vectors. Text heuristics do not apply to `classes`."""
    rows = [row for row, value in enumerate(column) if value not in (None, -1, [-1])]
    values = [column[row] for row in rows]
    has_lists = any(isinstance(value, list) for value in values)
    is_multilabel = has_multilabel_format(values) or (has_lists and not _is_label_matrix(values))
    if options.is_multiclass and has_multilabel_format(values):
        raise DataError(
            f"The task is single-label, but the column {name!r} has images with no or several labels."
        )
    is_multilabel = options.is_multilabel if options.task else is_multilabel
    if not rows:
        return ParsedLabels([], [], is_multilabel, [name]), classes or []
    task = create_task("multi" if is_multilabel else "single")
    classes, labels = task.encode_labels(values, classes)
    return ParsedLabels(rows, task.format_labels(labels, classes), is_multilabel, [name]), classes
