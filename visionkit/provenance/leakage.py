"""Detection of data leakage between a model's training images and another dataset."""

from collections.abc import Collection, Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from visionkit.datasets import ImageDataset
from visionkit.datasets.duplicates.orientations import ORIENTATION_COUNT, orient_image
from visionkit.datasets.formats.directory_groups import get_subdirectory_group
from visionkit.datasets.formats.listing import extract_groups_by_pattern
from visionkit.datasets.inferred_groups import match_group_names
from visionkit.datasets.inferred_groups.codes import encode_values
from visionkit.datasets.loader import open_data_for_model
from visionkit.datasets.splitting import merge_groups
from visionkit.errors import DataError, OptionError
from visionkit.model_card import ModelCard
from visionkit.provenance.locations import IN_MEMORY_PATH_PATTERN
from visionkit.runs import RunImage
from visionkit.runs.image_index import INFERRED_GROUP_COLUMN
from visionkit.runs.perceptual_hash import compute_perceptual_hashes, match_perceptual_hashes
from visionkit.runs.training_hashes import PRIMARY_GROUP_KEY, TrainingHashes
from visionkit.utils.csv_files import normalize_column_name

_ORIENTATION_BATCH_SIZE = 256


class LeakageLevel(IntEnum):
    NONE = 0
    GROUP = 1
    DUPLICATE = 2
    IDENTICAL = 3


def open_with_run_grouping(
    data: Any, model_card: ModelCard, grouping: str | None, **options: Any
) -> ImageDataset:
    """Open `data` with the `grouping` of the model's training data, unless `options` specifies `group`."""
    if grouping is None or options.get("group"):
        return open_data_for_model(model_card, data, **options)
    try:
        return open_data_for_model(model_card, data, **options | {"group": grouping})
    except DataError, OptionError:  # e.g. a feedback directory, whose files are named by hash
        dataset = open_data_for_model(model_card, data, **options).resplit()
        if dataset.user_groups is None:
            warning = f"cannot apply the training data's grouping {grouping!r} to these images."
            dataset.warnings = [*dataset.warnings, warning]
        return dataset


def assign_inferred_groups(dataset: ImageDataset, group_names: Collection[str]) -> ImageDataset:
    """Return a copy of `dataset` with `columns` and `linked_groups` set for matches of `group_names`."""
    matches = (
        match_group_names(group_names, dataset.paths, dataset.label_texts, dataset.columns)
        if group_names
        else []
    )
    grouped_data = dataset.resplit()
    vars(grouped_data).pop("inferred_groups", None)
    if any(matches):
        grouped_data.columns = [
            {**row, INFERRED_GROUP_COLUMN: name} if name else row
            for row, name in zip(dataset.columns, matches, strict=True)
        ]
    names = (row.get(INFERRED_GROUP_COLUMN) or index for index, row in enumerate(grouped_data.columns))
    grouped_data.linked_groups = merge_groups(dataset.linked_groups, encode_values(names))
    return grouped_data


def extract_run_groups(images: Sequence[RunImage], grouping: str) -> list[str | None]:
    """Return the group of each image under `grouping`: a column name, a path pattern or `subfolder`."""
    key = normalize_column_name(grouping)
    names = {name for image in images for name in image.columns}
    if columns := sorted(name for name in names if normalize_column_name(name) == key):
        return [next(filter(None, map(image.columns.get, columns)), None) for image in images]
    paths = [
        Path("" if IN_MEMORY_PATH_PATTERN.fullmatch(image.path) else image.path.replace("\\", "/"))
        for image in images
    ]
    if grouping == "subfolder":
        return [get_subdirectory_group(path, image.label) for path, image in zip(paths, images, strict=True)]
    try:
        return extract_groups_by_pattern(paths, grouping, []) if paths else []
    except DataError, OptionError:
        return [None] * len(images)


def get_image_keys(dataset: ImageDataset, training_hashes: TrainingHashes) -> list[str]:
    """Return the hash of each image, of the type that `training_hashes` uses as its keys."""
    return (
        dataset.store.perceptual_hashes
        if training_hashes.uses_perceptual_keys
        else dataset.store.content_hashes
    )


def compute_leakage_levels(
    dataset: ImageDataset,
    training_hashes: TrainingHashes,
    originals: ImageDataset | None = None,
    run_groups: Sequence[str | None] | None = None,
) -> np.ndarray:
    """Return the `LeakageLevel` of each image, as an array of shape `(num_samples,)`.

    Args:
        dataset: The dataset to check.
        training_hashes: The hashes and groups of the model's training images.
        originals: The available training images, used to detect cropped duplicates by pixel comparison.
        run_groups: Each image's group under the run's grouping, if `dataset` is grouped differently.
    """
    keys = get_image_keys(dataset, training_hashes)
    identical_mask = np.array([key in training_hashes.content_hashes for key in keys])
    unmatched_mask = (
        ~identical_mask & dataset.readable & [key not in training_hashes.holdout_hashes for key in keys]
    )
    duplicate_mask = np.zeros(len(dataset), bool)
    if unmatched_mask.any():
        query_hashes = [
            image_hash if is_unmatched else ""
            for image_hash, is_unmatched in zip(dataset.store.perceptual_hashes, unmatched_mask, strict=True)
        ]
        matches = match_perceptual_hashes(query_hashes, training_hashes.perceptual_hashes)
        duplicate_mask |= [bool(indices) for indices in matches]
        if originals is not None:  # `find_duplicates` below handles the originals in `dataset`
            absent_mask = ~np.isin(originals.store.content_hashes, keys) & (originals.user_splits != "test")
            duplicate_mask |= unmatched_mask & dataset.duplicate_index.match_originals(
                originals.store, np.flatnonzero(absent_mask)
            )
        elif not dataset.store.has_small_images:  # rotation can change a small image's class (6 to 9)
            indices = np.flatnonzero(unmatched_mask & ~duplicate_mask)
            duplicate_mask |= _find_reoriented_duplicates(dataset, indices, training_hashes)
    duplicate_groups = dataset.duplicate_index.find_duplicates(dataset.settings.duplicates).groups
    duplicate_mask = np.isin(duplicate_groups, duplicate_groups[identical_mask | duplicate_mask])
    related_mask = duplicate_mask.copy()
    if run_groups is not None:
        related_mask |= training_hashes.match_groups(run_groups)
    if dataset.user_groups is not None:
        for column in find_comparable_columns(dataset, training_hashes, run_groups):
            related_mask |= training_hashes.match_groups(dataset.user_groups, column)
    if names := training_hashes.groups.get(INFERRED_GROUP_COLUMN):
        group_names = match_group_names(names, dataset.paths, dataset.label_texts, dataset.columns)
        related_mask |= [name is not None for name in group_names]
    related_mask = np.isin(dataset.existing_groups, dataset.existing_groups[related_mask])
    return np.select(
        [identical_mask, duplicate_mask, related_mask],
        [LeakageLevel.IDENTICAL, LeakageLevel.DUPLICATE, LeakageLevel.GROUP],
        LeakageLevel.NONE,
    )


def _find_reoriented_duplicates(
    dataset: ImageDataset, indices: np.ndarray, training_hashes: TrainingHashes
) -> np.ndarray:
    """Return a (num_images,) mask of the 1-D `indices` whose rotation or flip matches a training hash."""
    pixels = dataset.store.get_pixels(dataset.store.audit_preprocessing)
    duplicate_mask = np.zeros(len(dataset), bool)
    for chunk in np.array_split(indices, len(indices) // _ORIENTATION_BATCH_SIZE + 1) if len(indices) else ():
        # Average the channels first, as `compute_perceptual_hashes` does.
        grayscale_images = (pixels[i].mean(axis=2, dtype=np.float32) for i in chunk)
        thumbnails = [cv2.resize(image, (64, 64), interpolation=cv2.INTER_AREA) for image in grayscale_images]
        oriented_images = [
            np.atleast_3d(orient_image(image, orientation))
            for image in thumbnails
            for orientation in range(1, ORIENTATION_COUNT)
        ]
        variant_hashes = compute_perceptual_hashes(np.stack(oriented_images))
        matches = match_perceptual_hashes(variant_hashes, training_hashes.perceptual_hashes)
        duplicate_mask[chunk] = np.reshape([*map(bool, matches)], (len(chunk), -1)).any(axis=1)
    return duplicate_mask


def find_comparable_columns(
    dataset: ImageDataset, training_hashes: TrainingHashes, run_groups: Sequence[str | None] | None
) -> list[str]:
    """Return the keys of `training_hashes.groups` whose ids are comparable with `dataset.user_groups`."""
    key = normalize_column_name(dataset.grouping or "")
    columns = [column for column in training_hashes.groups if key and normalize_column_name(column) == key]
    has_same_grouping = not columns or key == normalize_column_name(training_hashes.grouping or "")
    uses_run_groups = has_same_grouping if run_groups is None else run_groups == dataset.user_groups
    if uses_run_groups:
        columns.append(PRIMARY_GROUP_KEY)
    return [column for column in columns if training_hashes.groups.get(column)]
