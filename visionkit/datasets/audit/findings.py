"""Warning messages of the dataset audit."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np

from visionkit.datasets.splitting import MIN_GROUPS_PER_CLASS, count_groups_per_class
from visionkit.utils.csv_files import normalize_column_name
from visionkit.utils.display_names import create_path_formatter
from visionkit.utils.formatting import format_count

if TYPE_CHECKING:
    from visionkit.datasets.dataset import ImageDataset

_MAX_LISTED_NAMES = 10
_MAX_LISTED_PAIRS = 3
# The maximum fraction of the duplicates in a manifest's `group` column that the duplicate search may miss.
_MAX_UNDETECTED_FRACTION = 0.2
# Larger sets of near-duplicates are video clips or slice series, each of which is an independent case.
_MAX_MEAN_DUPLICATE_COUNT = 8


def collect_audit_warnings(dataset: ImageDataset) -> list[str]:
    warnings = [*dataset.warnings, *describe_unreadable_images(dataset)]
    if leak_count := len(dataset.partition.leaks):
        action = "are kept, which inflates the score" if dataset.settings.keep_leaks else "are excluded"
        warnings.append(f"{leak_count} images duplicate or share a group with held-out images, and {action}.")
    warnings += dataset.inferred_groups.warnings
    return [*warnings, *describe_merged_groups(dataset), *describe_class_problems(dataset)]


def describe_unreadable_images(dataset: ImageDataset) -> list[str]:
    errors = sorted(dataset.store.decode_errors.items())
    messages = [f"excluded {dataset.paths[index]}: {reason}" for index, reason in errors[:_MAX_LISTED_NAMES]]
    if (unlisted_count := len(errors) - _MAX_LISTED_NAMES) > 0:
        messages.append(f"excluded {unlisted_count} more unreadable files; `audit` lists them.")
    return messages


def has_only_duplicate_groups(dataset: ImageDataset) -> bool:
    """Return whether a generic `group` column contains duplicate set ids rather than patient ids."""
    if dataset.user_groups is None or normalize_column_name(dataset.grouping or "group") != "group":
        return False
    group_sizes = [size for size in Counter(filter(None, dataset.user_groups)).values() if size > 1]
    if not group_sizes or np.mean(group_sizes) > _MAX_MEAN_DUPLICATE_COUNT:
        return False
    duplicate_groups = dataset.duplicate_index.find_duplicates(dataset.settings.duplicates).groups
    undetected_count = len(np.unique(duplicate_groups)) - len(np.unique(dataset.groups))
    return undetected_count <= _MAX_UNDETECTED_FRACTION * (sum(group_sizes) - len(group_sizes))


def find_merged_groups(dataset: ImageDataset) -> list[dict[str, Any]]:
    """Return the specified groups that duplicates merge, largest first, with the duplicate pairs."""
    names = dataset.user_groups
    if names is None:
        return []
    group_names: defaultdict[int, dict[str, None]] = defaultdict(dict)
    for cluster, name in zip(dataset.existing_groups.tolist(), names, strict=True):
        group_names[cluster].update({name: None} if name else {})
    clusters = dataset.existing_groups
    cluster_pairs = defaultdict(list)
    cluster_sizes = np.bincount(clusters)
    for first, second in dataset.duplicate_index.find_duplicates(dataset.settings.duplicates).pairs.tolist():
        if clusters[first] == clusters[second] and (names[first] != names[second] or not names[first]):
            cluster_pairs[int(clusters[first])].append([dataset.paths[first], dataset.paths[second]])
    merged_clusters = sorted(
        (cluster for cluster in cluster_pairs if len(group_names[cluster]) > 1),
        key=lambda cluster: -cluster_sizes[cluster],
    )
    return [
        {
            "groups": [*group_names[cluster]],
            "images": int(cluster_sizes[cluster]),
            "pairs": cluster_pairs[cluster],
        }
        for cluster in merged_clusters
    ]


def describe_merged_groups(dataset: ImageDataset) -> list[str]:
    if not (merges := find_merged_groups(dataset)):
        return []
    group_count = sum(len(merge["groups"]) for merge in merges)
    pairs = [pair for merge in merges for pair in merge["pairs"]]
    format_path = create_path_formatter(dataset.paths)
    examples = "; ".join(" and ".join(map(format_path, pair)) for pair in pairs[:_MAX_LISTED_PAIRS])
    hint = f" `audit` lists all {len(pairs):,} pairs." if len(pairs) > _MAX_LISTED_PAIRS else ""
    return [
        f"duplicate images are in different groups, which merges {group_count:,} of your groups into "
        f"{len(merges):,}, the largest with {format_count(merges[0]['images'], 'image')}. "
        f"Check the ids of {examples}.{hint}"
    ]


def _describe_unused_images(dataset: ImageDataset) -> list[str]:
    test_only_mask = dataset.readable & ~dataset.task.find_trainable_labels(dataset.labels)
    if not (count := int((test_only_mask & (dataset.partition.split_names != "test")).sum())):
        return []
    names = " or ".join(dataset.classes[index] for index in dataset.task.test_only_classes)
    return [
        f"{count:,} of {test_only_mask.sum():,} {names} images are not used: they are outside the predefined "
        "test split (see --split none), or share a group with training images (see split.keep_leaks)."
    ]


def describe_class_problems(dataset: ImageDataset) -> list[str]:
    """Return warnings about the classes that cannot be learnt or evaluated."""
    is_trainable = ~np.isin(np.arange(dataset.num_classes), dataset.task.test_only_classes)
    is_in_train = dataset.counts(dataset.partition.split_names == "train") > 0
    is_in_test = dataset.counts(dataset.partition.split_names == "test") > 0
    is_rare = (
        count_groups_per_class(dataset.labels, dataset.groups, dataset.num_classes) < MIN_GROUPS_PER_CLASS
    )
    is_untested = is_in_train & ~is_in_test & is_rare
    problems = {
        "have no training images, so they cannot be learnt": is_trainable & ~is_in_train,
        "have too few independent images to hold any out, so they are trained but not tested": is_untested,
    }
    if dataset.task.is_multilabel:
        has_negatives = (dataset.labels[dataset.partition.split_names == "train"] == 0).any(axis=0)
        problems["have no negative training images, so they cannot be learnt"] = is_in_train & ~has_negatives
    messages = _describe_unused_images(dataset)
    for problem, class_mask in problems.items():
        if names := [dataset.classes[index] for index in np.flatnonzero(class_mask)]:
            suffix = f" and {len(names) - _MAX_LISTED_NAMES} more" if len(names) > _MAX_LISTED_NAMES else ""
            messages.append(f"these classes {problem}: {', '.join(names[:_MAX_LISTED_NAMES])}{suffix}.")
    return messages
