"""Merging of new and corrected examples into a run's dataset, preserving its held-out splits."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from visionkit.datasets import ImageDataset
from visionkit.datasets.loader import run_duplicate_search
from visionkit.datasets.partition import EXCLUDED_SPLIT, SPLITS
from visionkit.datasets.splitting import assign_splits, count_groups_per_class
from visionkit.evaluation.arrays import UNKNOWN_LABEL
from visionkit.provenance import compute_leakage_levels
from visionkit.provenance.leakage import assign_inferred_groups
from visionkit.runs.training_hashes import TrainingHashes
from visionkit.tasks import require_classification

# Minimum group count for holding out images of a new class for calibration and scoring.
_MIN_HOLDOUT_GROUP_COUNT = 20
_SPLIT_FRACTIONS = (0.7, 0.15, 0.15)
_SPLIT_FRACTIONS_WITHOUT_TEST = (0.85, 0.15, 0.0)


@dataclass(frozen=True)
class MergeResult:
    """The merged dataset and its statistics.

    Attributes:
        data: The parent run's images, followed by the new examples.
        parent_test_indices: The 1-D indices of the parent run's test images.
        new_train_indices: The 1-D indices of the training images that were passed as new examples.
        counts: The number of new examples by outcome.
    """

    data: ImageDataset
    parent_test_indices: np.ndarray
    new_train_indices: np.ndarray
    counts: dict[str, int]


def merge_datasets(
    parent_data: ImageDataset, new_data: ImageDataset, training_hashes: TrainingHashes
) -> MergeResult:
    """Merge the datasets. `training_hashes` may cover parent images that `parent_data` no longer contains."""
    assert parent_data.user_splits is not None
    duplicate_mode = (
        "pixels" if parent_data.settings.duplicates == "exact" else parent_data.settings.duplicates
    )
    dataset = assign_inferred_groups(parent_data.concatenate_dataset(new_data), ())
    dataset = run_duplicate_search(dataset.resplit(duplicates=duplicate_mode, keep_leaks=False))
    new_splits = np.full(len(new_data), "train") if new_data.user_splits is None else new_data.user_splits
    splits = np.concatenate([parent_data.user_splits, new_splits])
    splits = np.where(dataset.readable, splits, EXCLUDED_SPLIT).astype("<U5")
    is_new = np.arange(len(dataset)) >= len(parent_data)
    original_labels = dataset.labels.copy()
    example_mask = _apply_label_corrections(dataset, splits, is_new)
    if new_data.user_splits is None:
        _hold_out_new_classes(dataset, splits, is_new, parent_data.num_classes)
    # The parent model may have trained on any parent image, so related new images cannot be held out.
    if (is_new & np.isin(splits, ("val", "test"))).any():
        leaked_mask = _find_related_images(dataset, ~is_new) | (
            compute_leakage_levels(dataset, training_hashes) > 0
        )
        splits[is_new & leaked_mask & (splits != EXCLUDED_SPLIT)] = "train"
    dataset = dataset.resplit(splits)
    final_splits = dataset.partition.split_names
    relabelled_mask = ~is_new & _find_label_differences(original_labels, dataset.labels)
    # `withheld_mask` selects examples that are neither trained on nor newly added to `val` or `test`.
    withheld_mask = example_mask & (final_splits != "train") & ~(is_new & (final_splits != EXCLUDED_SPLIT))
    counts = {
        "given": len(new_data),
        **{f"added_to_{name}": int((is_new & (final_splits == name)).sum()) for name in SPLITS},
        **{f"relabelled_in_{name}": int((relabelled_mask & (final_splits == name)).sum()) for name in SPLITS},
        "like_held_out": int(withheld_mask.sum()),
    }
    test_indices = np.flatnonzero(~is_new & (final_splits == "test"))
    return MergeResult(
        dataset, test_indices, np.flatnonzero(example_mask & (final_splits == "train")), counts
    )


def _apply_label_corrections(dataset: ImageDataset, splits: np.ndarray, is_new: np.ndarray) -> np.ndarray:
    """Set identical images to their newest label, in place. Return a mask of new or resubmitted images.

    `splits`, `is_new` and the mask have shape (num_images,).
    """
    duplicates = dataset.duplicate_index.find_duplicates(dataset.settings.duplicates)
    pixels = dataset.store.get_pixels(dataset.store.audit_preprocessing)
    example_mask = is_new & dataset.readable
    groups = duplicates.groups
    has_duplicate = (np.bincount(groups)[groups] > 1) & np.isin(groups, groups[example_mask])
    indices_by_pixels: defaultdict[int, list[int]] = defaultdict(list)
    for index in np.flatnonzero(has_duplicate).tolist():
        indices_by_pixels[hash(pixels[index].tobytes())].append(index)
    for first_index, *other_indices in indices_by_pixels.values():
        if new_indices := [index for index in other_indices if is_new[index]]:
            newest_label = dataset.labels[new_indices[-1]]  # `UNKNOWN_LABEL` entries do not overwrite labels
            label = np.where(newest_label == UNKNOWN_LABEL, dataset.labels[first_index], newest_label)
            dataset.labels[[first_index, *other_indices]] = label
            splits[new_indices] = EXCLUDED_SPLIT
            example_mask[new_indices] = False
            example_mask[first_index] = True
    # Exclude re-encoded or cropped training duplicates whose label differs from the corrected label.
    for source_index, duplicate_index in (*duplicates.pairs.tolist(), *duplicates.pairs[:, ::-1].tolist()):
        is_outdated = (
            not example_mask[duplicate_index]
            and _find_label_differences(dataset.labels[[duplicate_index]], dataset.labels[[source_index]])[0]
        )
        if (
            example_mask[source_index]
            and is_outdated
            and splits[source_index] == splits[duplicate_index] == "train"
        ):
            splits[duplicate_index] = EXCLUDED_SPLIT
    return example_mask


def _find_label_differences(labels: np.ndarray, other_labels: np.ndarray) -> np.ndarray:
    mismatches = (labels != other_labels) & (labels != UNKNOWN_LABEL) & (other_labels != UNKNOWN_LABEL)
    return mismatches.reshape(len(labels), -1).any(axis=1)


def _find_related_images(dataset: ImageDataset, mask: np.ndarray) -> np.ndarray:
    """Return a (num_images,) mask of the images that share a group with, or duplicate, one in `mask`."""
    related_mask = np.isin(dataset.groups, dataset.groups[mask])
    pairs = dataset.duplicate_index.find_duplicates(dataset.settings.duplicates).pairs
    related_mask[pairs[mask[pairs].any(axis=1)]] = True
    return related_mask


def _hold_out_new_classes(
    dataset: ImageDataset, splits: np.ndarray, is_new: np.ndarray, num_parent_classes: int
) -> None:
    task = require_classification(dataset.task, "`update`")
    new_label_mask = task.to_label_matrix(dataset.labels, dataset.num_classes) == 1
    new_label_mask[:, :num_parent_classes] = False
    is_eligible = (splits == "train") & ~_find_related_images(dataset, ~is_new | ~new_label_mask.any(axis=1))
    counts = count_groups_per_class(
        dataset.labels[is_eligible], dataset.groups[is_eligible], dataset.num_classes
    )
    has_frequent_class = (new_label_mask & (counts >= _MIN_HOLDOUT_GROUP_COUNT)).any(axis=1)
    holdout_mask = is_eligible & ~_find_related_images(dataset, is_eligible & ~has_frequent_class)
    if holdout_mask.any():
        # A test split of only new classes would be misread as a score of the whole model.
        fractions = _SPLIT_FRACTIONS if "test" in splits else _SPLIT_FRACTIONS_WITHOUT_TEST
        split_ids = assign_splits(
            dataset.labels[holdout_mask], dataset.groups[holdout_mask], fractions, dataset.settings.seed
        )
        splits[holdout_mask] = np.array(SPLITS)[split_ids]
