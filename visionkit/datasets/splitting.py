"""Seeded, stratified splits that never divide a group."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from visionkit.evaluation.arrays import sample_from_strata
from visionkit.tasks import infer_task

# A class needs one group in each of train, val and test.
MIN_GROUPS_PER_CLASS = 3


def merge_groups(*groupings: np.ndarray) -> np.ndarray:
    """Return the (num_images,) connected component ids of the (num_images,) `groupings`.

    The ids are numbered by first appearance.
    """
    # Imported lazily, because the light install reads tables of cases, and has no SciPy.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    image_count = len(groupings[0])
    representatives = []
    for grouping in groupings:
        _, first_indices, inverse = np.unique(grouping, return_index=True, return_inverse=True)
        representatives.append(first_indices[inverse])
    image_indices = np.tile(np.arange(image_count), len(groupings))
    edges = (image_indices, np.concatenate(representatives))
    adjacency = coo_array((np.ones(len(image_indices)), edges), shape=(image_count, image_count))
    return connected_components(adjacency, directed=False)[1]


def count_groups_per_class(labels: np.ndarray, groups: np.ndarray, num_classes: int) -> np.ndarray:
    image_indices, classes = infer_task(labels).find_present_labels(labels)
    unique_pairs = np.unique(groups[image_indices].astype(np.int64) * num_classes + classes)
    return np.bincount(unique_pairs % num_classes, minlength=num_classes)


def find_rare_class_groups(
    labels: np.ndarray, groups: np.ndarray, num_classes: int, min_group_count: int
) -> np.ndarray:
    """Return a (num_images,) mask of the groups with a class that has under `min_group_count` groups.

    `labels` has shape (num_images,) or (num_images, num_classes), and `groups` has shape (num_images,).
    """
    image_indices, classes = infer_task(labels).find_present_labels(labels)
    is_rare = count_groups_per_class(labels, groups, num_classes)[classes] < min_group_count
    rare_groups = groups[image_indices[is_rare]]
    return np.isin(groups, rare_groups)


def assign_splits(
    labels: np.ndarray,
    groups: np.ndarray,
    fractions: Sequence[float],
    seed: int,
    *,
    first_is_training: bool = True,
) -> np.ndarray:
    """Return each image's index into `fractions`, stratified by class, in shape (num_images,).

    Groups are assigned in random order to the split that is furthest below its quota of their classes.
    Groups with over 2% of a class are assigned first, largest first, as they could unbalance the splits.
    The rest stay shuffled, so that held-out splits get a proportional number of single images and groups.

    For multi-label data, all groups are sorted by that fraction, so that rare labels are assigned first.
    With `first_is_training`, split 0 contains every class, and all images of a class with too few groups.
    `labels` has shape (num_images,) or (num_images, num_classes), and `groups` has shape (num_images,).
    """
    _, groups = np.unique(groups, return_inverse=True)
    labels = infer_task(labels).compute_strata(labels, groups) if labels.ndim == 1 else labels
    task = infer_task(labels)
    if task.is_multilabel:  # the negatives of a majority label are stratified too, as an extra class
        negative_matrix = (labels == 0)[:, (labels == 1).sum(axis=0) > (labels == 0).sum(axis=0)]
        labels = np.column_stack([labels, negative_matrix, np.ones(len(labels), np.int8)])
    image_indices, classes = task.find_present_labels(labels)
    num_classes = int(classes.max()) + 1
    group_label_counts: list[Counter[int]] = [Counter() for _ in range(int(groups.max()) + 1)]
    for group, label in zip(groups[image_indices].tolist(), classes.tolist(), strict=True):
        group_label_counts[group][label] += 1
    class_sizes = np.bincount(classes).tolist()
    remaining_groups = count_groups_per_class(labels, groups, num_classes).tolist()
    is_rare = [first_is_training and count < MIN_GROUPS_PER_CLASS for count in remaining_groups]
    splits = [split for split, fraction in enumerate(fractions) if fraction > 0]
    image_counts = [[0] * num_classes for _ in fractions]  # image counts by split and class

    def get_priority(group: int) -> float:
        fraction = max(count / class_sizes[label] for label, count in group_label_counts[group].items())
        return fraction if fraction > 0.02 or task.is_multilabel else 0.0

    def select_split(counts: Counter[int]) -> int:
        untrained_labels = [label for label in counts if first_is_training and not image_counts[0][label]]
        # For multi-label data, force split 0 only if a label that it lacks has <= len(splits) groups left.
        must_train = any(
            not task.is_multilabel or remaining_groups[label] <= len(splits) for label in untrained_labels
        )
        if must_train or any(is_rare[label] for label in counts):
            return 0
        # The last groups of a class are assigned to the splits that do not contain it yet.
        for label in sorted(counts, key=remaining_groups.__getitem__) if task.is_multilabel else counts:
            empty_splits = [split for split in splits if not image_counts[split][label]]
            if remaining_groups[label] <= len(empty_splits) and first_is_training:
                return empty_splits[-1]
        if untrained_labels:
            return 0

        def compute_load(split: int) -> tuple[float, int]:
            load = sum(
                n / class_sizes[c] * (image_counts[split][c] + n / 2) / class_sizes[c]
                for c, n in counts.items()
            )
            return load / fractions[split], 0 if first_is_training else sum(image_counts[split])

        return min(splits, key=compute_load)

    group_splits = np.zeros(len(group_label_counts), np.int64)
    shuffled_groups = np.random.default_rng(seed).permutation(len(group_label_counts)).tolist()
    for group in sorted(shuffled_groups, key=get_priority, reverse=True):
        group_splits[group] = split = select_split(group_label_counts[group])
        for label, count in group_label_counts[group].items():
            image_counts[split][label] += count
            remaining_groups[label] -= 1
    return group_splits[groups]


def draw_stratified_indices(indices: np.ndarray, labels: np.ndarray, max_count: int) -> np.ndarray:
    """Return up to `max_count` of the (N,) `indices`, stratified by (num_images, ...) `labels`, shuffled."""
    return sample_from_strata(indices, infer_task(labels).compute_strata(labels[indices]), max_count)
