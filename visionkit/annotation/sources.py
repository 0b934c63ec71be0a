"""Manifest rows from a dataset and from a directory of unlabelled images."""

import dataclasses
import os
import re
from collections import Counter
from pathlib import Path

from visionkit.annotation.rows import Annotation, ManifestRow
from visionkit.datasets.formats.archives import is_archive
from visionkit.datasets.formats.files import try_list_images
from visionkit.datasets.formats.listing import (
    NONE_OPTION,
    UNLABELLED,
    ImageListing,
    LabellingWarning,
    extract_groups_by_pattern,
    normalize_unicode,
)
from visionkit.datasets.formats.persistent_images import PersistentImages
from visionkit.datasets.formats.source import DataSource
from visionkit.datasets.group_inference import add_implicit_groups
from visionkit.datasets.label_normalization import is_unlabelled_name
from visionkit.datasets.options import DatasetOptions
from visionkit.datasets.tabular.reader import read_table
from visionkit.datasets.tabular.review_manifest import STATUS_COLUMN, STATUS_GIVEN, split_label_cell
from visionkit.errors import DataError, OptionError
from visionkit.images.discovery import CONTAINER_SUFFIXES
from visionkit.tasks import create_task
from visionkit.tasks.classification import require_supervision
from visionkit.utils import progress
from visionkit.utils.csv_files import normalize_column_name
from visionkit.utils.formatting import format_count

PathArgument = str | os.PathLike[str]
# Matches line breaks, and the surrogates that represent non-UTF-8 bytes.
_INVALID_PATH_PATTERN = re.compile("[\n\r\ud800-\udfff]")
# A dataset column with one of these names would collide with a manifest column.
_RESERVED_COLUMNS = ("path", "label", "class", "labels")


def read_dataset_rows(data: PathArgument | None, options: DatasetOptions) -> tuple[list[ManifestRow], bool]:
    """Return a row for each image in `data`, with the labels that `train` reads, and `is_multilabel`.

    `data` may be None or contain no images.
    """
    if options.task:
        require_supervision(create_task(options.task), "Active learning in `review` and `suggest`")
    if data is None:
        if options.root or options.label or options.split or options.level:
            raise OptionError(
                "`label`, `split`, `level` and `root` require DATA, which was not specified; got "
                f"{options.label!r}, {options.split!r}, {options.level} and {options.root}. Pass DATA."
            )
        if options.format:
            raise OptionError(f"`format` requires DATA, which was not specified; got {options.format!r}.")
        return [], options.is_multilabel
    path = Path(data).expanduser()
    options = dataclasses.replace(options, include_unlabelled=True)
    if not path.exists():
        raise DataError(f"DATA must be a directory, an archive or a table of images; got {data}.")
    if options.root and (path.is_dir() or is_archive(path)):
        raise OptionError(
            f"`root` applies only to a table of images, but {data} is not a table; got {options.root}. "
            "Omit `root`."
        )
    source = DataSource(path, options)
    image_paths = source.images if source.path.is_dir() else []
    has_content = (
        bool(image_paths or source.find_files(*CONTAINER_SUFFIXES))
        if source.path.is_dir()
        else not _is_empty_table(path)
    )
    listing = try_list_images(source) if has_content else None
    rows = _build_rows(listing, options) if listing else []
    if not (listing or image_paths):
        progress.log_message(f"Warning: {data} contains no images, so there are no initial labels.")
    listed_ids = {row.id for row in rows}
    unlisted_paths = [file for file in image_paths if ManifestRow(file.absolute()).id not in listed_ids]
    rows += create_unlabelled_rows(unlisted_paths, source.root, options)
    return rows, listing.is_multilabel if listing else options.is_multilabel


def _is_empty_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".jsonl", ".xlsx") and not len(read_table(path))


def persist_cached_images(rows: list[ManifestRow], manifest_path: Path) -> list[ManifestRow]:
    """Copy unpacked images from the cache to the manifest's directory, and return the updated `rows`."""
    persistent_images = PersistentImages((row.path for row in rows), manifest_path)
    persistent_images.copy_missing_files()
    if conflicting_paths := persistent_images.conflicting_paths:
        progress.log_message(
            "Warning: the archive has a different version of "
            f"{format_count(len(conflicting_paths), 'image')}, such as {conflicting_paths[0]}. "
            "The existing file is kept. Delete it to use the archive's version."
        )
    persistent_paths = persistent_images.persistent_paths
    return [
        dataclasses.replace(row, path=persistent_paths[row.path]) if row.path in persistent_paths else row
        for row in rows
    ]


def create_unlabelled_rows(
    files: list[Path], directory: PathArgument, options: DatasetOptions
) -> list[ManifestRow]:
    """Return unlabelled rows for `files`, grouped by path or file header as labelled images would be."""
    if not files:
        return []
    paths = [Path(os.path.abspath(file)) for file in files]
    root = Path(os.path.abspath(Path(directory).expanduser()))
    groups: list[str | None] | None = None
    if options.group == "subfolder":
        groups = [
            next((normalize_unicode(name) for name in parent_names if not is_unlabelled_name(name)), None)
            for parent_names in (path.relative_to(root).parts[:-1] for path in paths)
        ]
    elif options.group not in (None, NONE_OPTION):
        try:
            groups = extract_groups_by_pattern(paths, str(options.group), [])
        except DataError:  # `group` is a column of the dataset, or a pattern for its file names only
            progress.log_message(f"Warning: --group {options.group} does not match the unlabelled images.")
    return _build_rows(ImageListing(paths, [UNLABELLED] * len(paths), groups, None, root), options)


def _build_rows(listing: ImageListing, options: DatasetOptions) -> list[ManifestRow]:
    listing = add_implicit_groups(listing, options)
    for message in listing.info_messages:
        progress.log_message(message)
    for warning in listing.warnings:
        if not isinstance(warning, LabellingWarning):
            progress.log_message(f"Warning: {warning}")
    added_columns: dict[str, list[str | None]] = {}
    # A group column that `train` detects automatically keeps its name and is not duplicated as `group`.
    if listing.groups and (options.group or not listing.grouping):
        added_columns["group"] = listing.groups
    if listing.splits or options.split == NONE_OPTION:
        added_columns["split"] = listing.splits or [None] * len(listing.paths)
    reserved_names = (*_RESERVED_COLUMNS, *added_columns)
    rows = []
    path_counts = Counter[Path]()
    for index, (path, label_text) in enumerate(zip(listing.paths, listing.labels, strict=True)):
        source_values = dict(listing.columns[index]) if listing.columns else {}
        status = source_values.pop(STATUS_COLUMN, "")
        column_values = {name: values[index] or "" for name, values in added_columns.items()}
        for name, value in source_values.items():
            column_values[f"given {name}" if normalize_column_name(name) in reserved_names else name] = value
        labels = None
        if label_text != UNLABELLED:
            labels = tuple(split_label_cell(label_text, is_multilabel=listing.is_multilabel))
            status = status or STATUS_GIVEN
        rows.append(ManifestRow(path, Annotation(labels, status), column_values, path_counts[path]))
        path_counts[path] += 1
    return _exclude_invalid_paths(rows)


def _exclude_invalid_paths(rows: list[ManifestRow]) -> list[ManifestRow]:
    if invalid_paths := [row.path for row in rows if _INVALID_PATH_PATTERN.search(str(row.path))]:
        progress.log_message(
            f"Warning: skipped {format_count(len(invalid_paths), 'image')} whose path contains a line break "
            f"or is not UTF-8, such as {str(invalid_paths[0])!a}. Rename these files."
        )
    return [row for row in rows if not _INVALID_PATH_PATTERN.search(str(row.path))] if invalid_paths else rows
