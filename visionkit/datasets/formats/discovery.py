"""Discovery of a directory's labels: from a table inside it, or else from directory and file names."""

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from visionkit.datasets.formats.directories import list_class_directories
from visionkit.datasets.formats.listing import NONE_OPTION, ImageListing, LabellingWarning, parse_split_name
from visionkit.datasets.formats.manifests import build_listing, require_label_columns
from visionkit.datasets.formats.mask_directories import reject_mask_classes
from visionkit.datasets.formats.path_labels import parse_directory_split
from visionkit.datasets.formats.source import DataSource, cache_per_source
from visionkit.datasets.formats.table_selection import (
    DIRECTORY_LABEL_OPTION,
    select_label_tables,
    should_prefer_directories,
)
from visionkit.datasets.options import DatasetOptions
from visionkit.datasets.tabular.discovery import find_image_tables, is_ignored_file
from visionkit.datasets.tabular.joins import concatenate_tables, join_tables
from visionkit.datasets.tabular.label_columns import (
    AmbiguousLabelColumnError,
    MatchStrength,
    find_label_columns,
)
from visionkit.datasets.tabular.labels import ParsedLabels, read_labels
from visionkit.datasets.tabular.reader import TABLE_SUFFIXES
from visionkit.datasets.tabular.table import TextTable
from visionkit.errors import DataError, OptionError
from visionkit.utils.formatting import format_count

_MAX_LISTED_WARNINGS = 5


def is_labelled_by_directories(options: DatasetOptions) -> bool:
    """Return whether `options` select the directory or file names as the labels."""
    label_option = options.label or options.default_label
    return label_option == DIRECTORY_LABEL_OPTION or bool(options.level) or options.format == "directory"


def find_dataset_files(source: DataSource, *suffixes: str) -> list[Path]:
    """Return the files with `suffixes` that may describe many images, as opposed to sidecars of one image."""
    paths = source.find_files(*suffixes)
    if not source.path.is_dir():
        return paths
    return [path for path in paths if not is_ignored_file(path, _get_image_stems(source))]


@cache_per_source
def _get_image_stems(source: DataSource) -> set[str]:
    return {image.stem for image in source.images}


@cache_per_source
def find_tables(source: DataSource) -> tuple[list[TextTable], list[str]]:
    """Return the tables in the directory that name its images, and warnings about skipped files and rows."""
    warnings: list[str] = []
    paths = [path for path in find_dataset_files(source, *TABLE_SUFFIXES) if path not in source.used_files]
    is_strict = not is_labelled_by_directories(source.options)
    tables = find_image_tables(source, paths, warnings, strict=is_strict) if source.images else []
    if (omitted_count := len(warnings) - _MAX_LISTED_WARNINGS) > 0:
        warnings[_MAX_LISTED_WARNINGS:] = [f"There are {omitted_count:,} more such warnings."]
    return tables, warnings


def find_named_label_tables(source: DataSource) -> list[tuple[TextTable, list[str]]]:
    """Return the tables with a column that is named as the labels, each with its label columns."""
    label_tables = []
    for table in find_tables(source)[0]:
        with contextlib.suppress(AmbiguousLabelColumnError):
            columns, strength = find_label_columns(table, source.options, warnings=[])
            if strength == MatchStrength.STRONG:
                label_tables.append((table, columns))
    return label_tables


def list_table_images(source: DataSource) -> ImageListing | None:
    """List the images with the labels of the directory's tables. Return None if no table has the labels."""
    return _read_label_tables(source)[0]


def list_directory_images(source: DataSource) -> ImageListing:
    """List the images with their directory or file names as labels, and the groups and splits of any tables.

    Raises:
        DataError: There are no labelled images, or there is only one class.
    """
    options = source.options
    tables, warnings = find_tables(source)
    if not is_labelled_by_directories(options):
        _, tables, warnings = _read_label_tables(source)
    if options.label not in (None, DIRECTORY_LABEL_OPTION) and is_labelled_by_directories(options):
        raise OptionError(f"--label {options.label} names a column, so omit --level and --format directory.")
    listing = try_class_directories(source)
    if isinstance(listing, DataError):
        # A skipped table may be the cause, so the warnings are appended to the message.
        hints = [
            f"If a column of {table.source} contains the labels, select it with --label. "
            f"{table.describe_columns()}"
            for table in tables
            if table.columns and not is_labelled_by_directories(options)
        ]
        raise type(listing)(" ".join([str(listing), *source.warnings[:1], *warnings, *hints[:1]]))
    if not is_labelled_by_directories(options):
        reject_mask_classes(listing.paths, listing.labels)
    return _add_table_columns(listing, tables, options, warnings)


def report_unlisted_images(source: DataSource, listed_paths: Sequence[Path]) -> list[str]:
    """Return a warning if the directory has images besides `listed_paths`."""
    if not (unlisted_paths := sorted(set(source.images) - set(listed_paths))):
        return []
    count_text = format_count(len(unlisted_paths), "image")
    example = source.format_path(unlisted_paths[0])
    return [LabellingWarning(f"Left out {count_text} that no label table lists, such as {example}.")]


@cache_per_source
def try_class_directories(source: DataSource) -> ImageListing | DataError:
    """Return the listing that the directory or file names define, or the reason why they define none."""
    options = source.options
    if options.group and any(table.find_columns([options.group]) for table in find_tables(source)[0]):
        options = replace(options, group=None)
    try:
        return list_class_directories(source.root, options, source)
    except DataError as error:
        return error


@cache_per_source
def _read_label_tables(source: DataSource) -> tuple[ImageListing | None, list[TextTable], list[str]]:
    """Return the listing that the tables label. Without one, return the tables to join, and the warnings."""
    options = source.options
    tables, warnings = find_tables(source)
    if not tables and options.label:
        message = f"--label {options.label} names a column, but no table in {source.root} lists its images."
        raise DataError(" ".join([message, *warnings]))
    if not tables:
        return None, tables, warnings
    has_class_columns = any(len(table.find_columns(options.classes or ())) > 1 for table in tables)
    listing = None if options.format == "table" else try_class_directories(source)
    # For a model, even one directory is a class, but not if a table has the model's classes as columns.
    if (
        has_class_columns
        and isinstance(listing, ImageListing)
        and set(listing.labels).isdisjoint(options.classes or ())
    ):
        listing = None
    listing = listing if isinstance(listing, ImageListing) else None
    warnings = list(warnings)
    if not (label_tables := select_label_tables(tables, listing, options, warnings)):
        if options.label:
            require_label_columns(tables[0], options, warnings)
        return None, tables, warnings
    table, columns = concatenate_tables(label_tables)
    extra_tables = [other for other in tables if not any(other is selected for selected, _ in label_tables)]
    if listing and len(columns) == 1:
        table = _append_directory_rows(table, columns[0], listing)
    table = join_tables(table, extra_tables)
    table_warnings = list(warnings)
    labels = read_labels(table, columns, options, table_warnings)
    if listing and should_prefer_directories(listing, table, labels):
        return None, [table.drop_columns(columns) for table in tables], warnings
    table_warnings += report_unlisted_images(source, table.paths)
    table = assign_directory_splits(table, source.root)
    return build_listing(table, labels, source.root, options, table_warnings), [], []


def assign_directory_splits(table: TextTable, root: Path) -> TextTable:
    """Assign splits from the images' paths, where the tables' names define none."""
    depth = len(root.parts)
    directories = {path.parent: path.parts[depth:-1][::-1] for path in table.paths}

    def parse_splits(parse_name: Callable[[str], str | None]) -> list[str | None]:
        splits = {
            path: next(filter(None, map(parse_name, names)), None) for path, names in directories.items()
        }
        return [splits[path.parent] for path in table.paths]

    has_table_splits = len({split or "train" for split in table.splits}) > 1
    if not has_table_splits and all(splits := parse_splits(parse_directory_split)):
        return replace(table, splits=splits)
    if not any(table.splits) and not any(parse_splits(parse_split_name)):
        splits = [parse_split_name(re.split(r"[\W_]", path.name)[0]) for path in table.paths]
        if all(splits):  # `train_0001.jpg`, `test_0001.jpg`
            return replace(table, splits=splits)
    # Only some directories are splits, so a name such as `negative_test` is not one.
    pairs = zip(table.splits, parse_splits(parse_split_name), strict=True)
    return replace(
        table, splits=[split if split and has_table_splits else name or split for split, name in pairs]
    )


def _append_directory_rows(table: TextTable, column: str, listing: ImageListing) -> TextTable:
    """Add the images of class directories to a `table` that labels other images with the same classes."""
    if not (set(table.paths).isdisjoint(listing.paths) and set(table.columns[column]) <= set(listing.labels)):
        return table
    row_count = len(listing.paths)
    splits = listing.splits or [None] * row_count
    rows = TextTable(
        "directories",
        {column: listing.labels},
        ["directories"] * row_count,
        paths=listing.paths,
        splits=splits,
    )
    return concatenate_tables([(table, [column]), (rows, [column])])[0]


def _add_table_columns(
    listing: ImageListing, tables: Sequence[TextTable], options: DatasetOptions, warnings: list[str]
) -> ImageListing:
    """Add the groups, split and other columns of `tables` to a `listing` that is labelled by its paths."""
    image_count = len(listing.paths)
    warnings = listing.warnings + warnings
    if not tables:
        if options.split not in (None, NONE_OPTION):
            raise DataError(
                f"--split {options.split} names a column, but no table in {listing.root} lists its images."
            )
        splits = None if options.split else listing.splits
        return replace(listing, splits=splits, warnings=warnings, is_multilabel=options.is_multilabel)
    source = " and ".join(table.source for table in tables[:3])
    splits = listing.splits or [None] * image_count
    path_table = TextTable(source, {}, [source] * image_count, paths=listing.paths, splits=splits)
    labels = ParsedLabels(list(range(image_count)), listing.labels, options.is_multilabel, [])
    table_options = replace(options, group=NONE_OPTION) if listing.groups else options
    result = build_listing(join_tables(path_table, tables), labels, listing.root, table_options, warnings)
    message = "The classes were read from the directory or file names."
    result = replace(result, info_messages=[message, *result.info_messages])
    return replace(result, groups=listing.groups, grouping=listing.grouping) if listing.groups else result
