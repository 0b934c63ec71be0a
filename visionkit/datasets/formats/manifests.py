"""Listing of a manifest's images with their labels, groups and split."""

import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from visionkit.cases.columns import CASE_COLUMN
from visionkit.datasets.formats.archives import restore_unpacked_files
from visionkit.datasets.formats.listing import (
    NONE_OPTION,
    UNLABELLED,
    ImageListing,
    TooFewClassesError,
    extract_groups_by_pattern,
    format_quoted_names,
    normalize_unicode,
)
from visionkit.datasets.formats.path_labels import parse_table_split
from visionkit.datasets.formats.unlabelled_rows import list_unlabelled_rows
from visionkit.datasets.options import DatasetOptions
from visionkit.datasets.tabular.case_rows import (
    CaseRows,
    list_distinct_rows,
    read_case_rows,
    unify_case_cells,
)
from visionkit.datasets.tabular.columns import create_missing_column_error, read_groups, read_splits
from visionkit.datasets.tabular.label_columns import find_label_columns
from visionkit.datasets.tabular.labels import ParsedLabels, read_labels
from visionkit.datasets.tabular.path_resolution import ImagePathIndex, resolve_image_paths
from visionkit.datasets.tabular.reader import create_table_from_rows, read_table
from visionkit.datasets.tabular.review_manifest import STATUS_COLUMN
from visionkit.datasets.tabular.size_limits import explain_memory_error
from visionkit.datasets.tabular.table import TextTable, raise_row_errors
from visionkit.errors import DataError, OptionError
from visionkit.images import without_masks
from visionkit.utils.csv_files import normalize_column_name
from visionkit.utils.formatting import format_count, shorten_text


def list_manifest(path: Path, options: DatasetOptions, image_directory: Path | None = None) -> ImageListing:
    """List the images of the table at `path`, which are under `image_directory` or the table's directory.

    Raises:
        DataError: The table is invalid. The message gives the line and the cause.
    """
    with explain_memory_error(path):
        table = read_table(path)
        root = (image_directory or path.parent).resolve()
        return _list_table_images(table, root, options, parse_table_split(path.name))


def list_rows(
    header: Iterable[object], rows: Iterable[Iterable[object]], root: Path, options: DatasetOptions
) -> ImageListing:
    """List the images of an in-memory table, as `list_manifest` does for a file."""
    return _list_table_images(create_table_from_rows(header, rows), root.resolve(), options, None)


def _list_table_images(
    table: TextTable, root: Path, options: DatasetOptions, split: str | None
) -> ImageListing:
    if options.level:
        raise OptionError(f"`level` applies to class directories, not to a table; got {options.level}.")
    if not len(table):
        raise DataError(f"{table.source} lists no images. Add a row for each image.")
    # A run's `split.csv` may name the files of an unpacked archive, which can be evicted or corrupt.
    restore_unpacked_files(itertools.chain.from_iterable(table.columns.values()))
    if options.case_columns:
        return _list_cases(read_case_rows(table, options.case_columns, root, split), root, options)
    table, errors = resolve_image_paths(table, root, ImagePathIndex(root), split)
    warnings: list[str] = []
    labels = read_labels(table, require_label_columns(table, options, warnings), options, warnings)
    raise_row_errors((table.row_locations[row], errors[row]) for row in labels.rows if row in errors)
    return build_listing(table, labels, root, options, warnings)


def _list_cases(rows: CaseRows, root: Path, options: DatasetOptions) -> ImageListing:
    """List each image once for each of its cases, with the case's label."""
    features = rows.columns.features
    if label_features := set(features) & set(rows.table.find_columns((options.label or "").split(","))):
        raise OptionError(f"The column {min(label_features)!r} cannot be in both --label and --features.")
    input_columns = rows.table.find_columns([CASE_COLUMN, rows.columns.case or "", *features])
    label_columns = require_label_columns(rows.table.drop_columns(input_columns), options, rows.warnings)
    distinct_rows = list_distinct_rows(rows.table)
    table = unify_case_cells(rows.table, label_columns).select_rows(distinct_rows)
    labels = read_labels(table, label_columns, options, rows.warnings)
    errors = (rows.errors.get(distinct_rows[row]) for row in labels.rows)
    raise_row_errors(
        (table.row_locations[row], error) for row, error in zip(labels.rows, errors, strict=True) if error
    )
    listing = build_listing(table, labels, root, options, rows.warnings)
    assert listing.columns
    if reserved_names := [name for name in features if name not in listing.columns[0]]:
        raise OptionError(
            f"The column {reserved_names[0]!r} is read as the group, split or review status, so it cannot be "
            "in --features. Rename it."
        )
    case_keys = [row[CASE_COLUMN] for row in listing.columns]
    case_count = len(set(case_keys))
    numeric_names = rows.columns.numeric_features or []
    names_by_kind = {
        "numeric": numeric_names,
        "categorical": [name for name in features if name not in numeric_names],
    }
    details = "".join(
        f"; {kind} features in {format_quoted_names(names)}" for kind, names in names_by_kind.items() if names
    )
    message = f"The {len(listing.paths):,} images belong to {format_count(case_count, 'case')}{details}."
    return replace(
        listing,
        splits=listing.splits and _unify_case_splits(case_keys, listing.splits),
        case_columns=rows.columns,
        info_messages=[*listing.info_messages, message],
    )


def _unify_case_splits(case_keys: Sequence[str], splits: Sequence[str | None]) -> list[str | None]:
    """Return each image's split, which is its case's. Otherwise a test case would lose images as leaks."""
    split_by_key: dict[str, str] = {}
    for key, split in zip(case_keys, splits, strict=True):
        if split and split_by_key.setdefault(key, split) != split:
            raise DataError(
                f"The case {shorten_text(key)!r} has images in both the {split_by_key[key]} and the {split} "
                "split. Give its rows one split, or pass --split none."
            )
    return [*map(split_by_key.get, case_keys)]


def require_label_columns(table: TextTable, options: DatasetOptions, warnings: list[str]) -> list[str]:
    if columns := find_label_columns(table, options, warnings).columns:
        return columns
    if options.label:
        missing_columns = [
            name.strip() for name in options.label.split(",") if not table.find_columns([name])
        ]
        raise create_missing_column_error(table, missing_columns[0], "--label")
    raise DataError(
        f"{table.source} has no 'label' column. {table.describe_columns()} Select one with --label."
    )


def build_listing(
    table: TextTable, labels: ParsedLabels, root: Path, options: DatasetOptions, warnings: list[str]
) -> ImageListing:
    full_table = table
    row_labels = dict(zip(labels.rows, labels.texts, strict=True))
    if options.include_unlabelled:
        labelled_paths = {table.paths[row] for row in row_labels}
        unlabelled_rows = [
            row for row, path in enumerate(table.paths) if path not in labelled_paths and path.is_file()
        ]
        row_labels = dict(sorted((row_labels | dict.fromkeys(unlabelled_rows, UNLABELLED)).items()))
    else:
        table = table.drop_columns([STATUS_COLUMN])
    sample_paths = set(without_masks(table.paths[row] for row in row_labels))
    sample_labels = {row: text for row, text in row_labels.items() if table.paths[row] in sample_paths}
    if not sample_labels:
        no_labels_text = f"no image with a label in {format_quoted_names(labels.columns)}"
        raise TooFewClassesError(f"{table.source} lists {'only masks' if labels.rows else no_labels_text}.")
    if mask_count := len(row_labels) - len(sample_labels):
        warnings.append(f"Skipped {format_count(mask_count, 'mask')}: masks are not samples.")
    table = table.select_rows([*sample_labels]).drop_columns(labels.columns)
    label_texts = [*sample_labels.values()]
    split_column, splits = read_splits(table, options.split, warnings)
    group_column, groups = read_groups(table, label_texts, options.group, warnings)
    is_default_column = normalize_column_name(group_column or "") == "group" and not options.group
    grouping = None if is_default_column else group_column
    if options.group not in (None, NONE_OPTION) and not group_column:
        grouping = options.group
        if grouping == "subfolder":
            groups = [normalize_unicode(path.parent.name) for path in table.paths]
        else:
            groups = extract_groups_by_pattern(table.paths, str(grouping), warnings)
    # A named group column is retained, so that `split.csv` also contains it under its original name.
    extra_columns = table.drop_columns([split_column or "", "" if grouping else group_column or ""]).columns
    label_role = "regression targets" if labels.is_regression else "classes"
    columns_by_role: dict[str, Sequence[str | None]] = {
        "images": [table.image_column],
        "multi-label targets" if labels.is_multilabel else label_role: labels.columns,
        "groups": [group_column],
        "the split": [split_column],
    }
    role_texts = {
        role: format_quoted_names(filter(None, names), 4) for role, names in columns_by_role.items()
    }
    summary = "; ".join(f"{role} in {text}" for role, text in role_texts.items() if text)
    table_name = table.source.removeprefix(f"{root}{os.sep}")
    return ImageListing(
        paths=table.paths,
        labels=label_texts,
        groups=groups if any(groups) else None,
        splits=splits if any(splits) else None,
        root=root,
        warnings=warnings,
        grouping=grouping if any(groups) else None,
        columns=[
            {name: normalize_unicode(values[row]) for name, values in extra_columns.items()}
            for row in range(len(table))
        ],
        is_multilabel=labels.is_multilabel,
        value_column=labels.columns[0] if labels.is_regression else None,
        info_messages=[f"Read {table_name}: {summary}.", *labels.info_messages] if summary else [],
        unlabelled_rows=list_unlabelled_rows(full_table, sample_labels, groups, split_column, options),
    )
