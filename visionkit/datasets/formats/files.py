"""Datasets backed by the user's files, which are never modified."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from visionkit.cases.columns import CASE_COLUMN
from visionkit.datasets.dataset import ImageDataset
from visionkit.datasets.formats.detection import read_source
from visionkit.datasets.formats.directories import list_class_directories
from visionkit.datasets.formats.listing import UNLABELLED, ImageListing, TooFewClassesError
from visionkit.datasets.formats.source import DataSource
from visionkit.datasets.group_inference import add_implicit_groups
from visionkit.datasets.options import DatasetOptions
from visionkit.datasets.splitting import merge_groups
from visionkit.errors import DataError
from visionkit.registry import register


def create_dataset_from_listing(
    listing: ImageListing, options: DatasetOptions, images: Sequence[Any] | None = None
) -> ImageDataset:
    """Create the dataset of `listing`. In-memory `images` replace its paths."""
    listing = add_implicit_groups(listing, options)
    task = "regression" if listing.value_column else "multi" if listing.is_multilabel else "single"
    if options.task and options.is_multilabel == listing.is_multilabel:
        task = options.task
    # If all labels are empty, the classes cannot be inferred; use the model's `options.classes`.
    classes = listing.classes if any(listing.labels) else options.classes
    dataset = ImageDataset(
        listing.paths if images is None else images,
        listing.labels,
        classes=[listing.value_column] if listing.value_column else classes,
        groups=listing.groups,
        splits=listing.splits,
        task=task,
    )
    dataset.warnings = list(listing.warnings)
    dataset.info_messages = list(listing.info_messages)
    dataset.format = listing.format
    dataset.grouping = listing.grouping
    dataset.columns = listing.columns or dataset.columns
    dataset.unlabelled_rows = listing.unlabelled_rows if images is None else []
    dataset.should_infer_groups = dataset.uses_patient_ids = not options.group
    if listing.link_keys:
        link_keys = [key or f"alone {i}" for i, key in enumerate(listing.link_keys)]
        dataset.linked_groups = merge_groups(np.array(link_keys))
    if listing.case_columns:  # no split divides a case, even with `--group none`
        dataset.case_columns = listing.case_columns
        case_keys = np.array([row[CASE_COLUMN] for row in dataset.columns])
        dataset.linked_groups = merge_groups(dataset.linked_groups, case_keys)
    return dataset


def open_path_dataset(path: str | Path, options: DatasetOptions) -> ImageDataset:
    """Open a directory, an archive or a file with the reader of its format."""
    result = read_source(DataSource(path, options))
    return result if isinstance(result, ImageDataset) else create_dataset_from_listing(result, options)


def try_list_images(source: DataSource) -> ImageListing | None:
    """List the image files of `source`, accepting a single class. Return None if no image is labelled."""
    try:
        result = read_source(source)
    except TooFewClassesError:
        if source.path.is_file():
            raise
        try:
            return list_class_directories(
                source.root, dataclasses.replace(source.options, classes=()), source
            )
        except TooFewClassesError:
            return None
    if isinstance(result, ImageDataset):
        raise DataError(
            f"This command requires image files, but {source.path} has the format {result.format!r}, which "
            "embeds its images. Save them as files."
        )
    if result.value_column or source.options.is_regression:
        raise DataError(
            f"This command requires classes, but the labels of {source.path} are regression targets. If the "
            "numbers are classes, pass --task single."
        )
    return result


def open_unlabelled_dataset(path: Path, options: DatasetOptions) -> ImageDataset:
    """Open a directory or table with at most one class. Without any, all labels are `UNLABELLED`."""
    source = DataSource(path, dataclasses.replace(options, include_unlabelled=True))
    if (listing := try_list_images(source)) is None:
        listing = ImageListing(source.images, [UNLABELLED] * len(source.images), None, None, source.root)
    return create_dataset_from_listing(listing, source.options)


@register("dataset", "folder")
def create_directory_dataset(
    root: str | Path,
    group: str | None = None,
    label: str | None = None,
    split: str | None = None,
    level: int | None = None,
    task: str | None = None,
    format: str | None = None,
) -> ImageDataset:
    """Open a directory or archive that is labelled by a table inside it or by one directory per class.

    Args:
        root: The directory, or a zip or tar file.
        group: The source of the group ids, each of which stays within one split: a table's column,
            `"subfolder"` for the first directory inside a class, a regular expression on the file name,
            such as `"patient([0-9]+)"`, or `"none"`.
        label: A table's label column, several comma-separated 0/1 columns, or `"folder"`.
        split: A table's split column, or `"none"`.
        level: The depth of the directories that name the classes, from 1.
        task: `"single"` (multi-class) or `"multi"` (multi-label).
        format: A registered format, which overrides the detection.
    """
    return open_path_dataset(root, DatasetOptions(label, group, split, level, task, format=format))


@register("dataset", "csv")
def create_csv_dataset(
    root: str | Path,
    group: str | None = None,
    label: str | None = None,
    split: str | None = None,
    task: str | None = None,
    images: str | Path | None = None,
) -> ImageDataset:
    """Open a CSV, workbook, JSON or XML table of images and labels, with optional groups and splits.

    Args:
        root: The table's path. Its columns are detected by name and content.
        group: A column to group by, a regular expression on the file name, or `"none"`.
        label: The label column, or several comma-separated 0/1 columns.
        split: The split column, or `"none"`.
        task: `"single"` (multi-class) or `"multi"` (multi-label).
        images: The image directory, if the images are not under the table's directory.
    """
    return open_path_dataset(root, DatasetOptions(label, group, split, task=task, root=images))
