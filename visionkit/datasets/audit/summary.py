"""Collect the findings of the dataset audit."""

from typing import Any

import numpy as np

from visionkit.cases.columns import CASE_COLUMN
from visionkit.datasets.audit import findings
from visionkit.datasets.dataset import ImageDataset
from visionkit.datasets.partition import SPLITS
from visionkit.datasets.shortcuts import Shortcut, find_shortcuts
from visionkit.datasets.splitting import count_groups_per_class
from visionkit.runs.image_index import INFERRED_GROUP_COLUMN
from visionkit.tasks import require_classification
from visionkit.tasks.anomaly import SOURCE_CLASS_COLUMN
from visionkit.utils.csv_files import normalize_column_name
from visionkit.utils.display_names import find_common_directory
from visionkit.utils.formatting import capitalize_first_letter

# An image is an outlier if its size or aspect ratio differs from the median's by more than this factor.
_MAX_SIZE_RATIO = 4
_MAX_ASPECT_RATIO_FACTOR = 3


def audit_dataset(
    dataset: ImageDataset, *, split: bool = True, search_shortcuts: bool = True
) -> dict[str, Any]:
    """Return the audit's findings. With `split=False`, as for an evaluation, no split is computed."""
    paths = dataset.paths
    readable_mask = dataset.readable
    binned = dataset.discretize_labels()
    labels = binned.labels[readable_mask]
    duplicates = list_duplicate_groups(dataset)
    counts = {"images": binned.counts(readable_mask)}
    counts["groups"] = count_groups_per_class(labels, dataset.groups[readable_mask], binned.num_classes)
    for name in SPLITS:
        counts[name] = binned.counts(dataset.partition.split_names == name if split else np.arange(0))
    class_sizes = np.trim_zeros(np.sort(dataset.counts(readable_mask)))
    decode_errors = sorted(dataset.store.decode_errors.items())
    warnings = [*dataset.warnings, *findings.describe_merged_groups(dataset)]
    if split:
        warnings += [*dataset.inferred_groups.warnings, *findings.describe_class_problems(dataset)]
    shortcuts = _find_dataset_shortcuts(dataset) if search_shortcuts else []
    audit: dict[str, Any] = {
        "task": dataset.task.name,
        "format": dataset.format,
        "images": len(labels),
        "classes": {
            name: {key: int(values[index]) for key, values in counts.items()}
            for index, name in enumerate(binned.classes)
        },
        "unreadable": [paths[index] for index, _ in decode_errors],
        "unreadable_reasons": {paths[index]: reason for index, reason in decode_errors},
        "duplicates": [[paths[index] for index in group] for group in duplicates],
        "conflicts": [[paths[i] for i in group] for group in duplicates if dataset.has_label_conflict(group)],
        "joined_groups": findings.find_merged_groups(dataset),
        "leaks": [
            {"path": paths[index], "split": leak_split, "matches": paths[match], "matches_split": match_split}
            for index, leak_split, match, match_split in (dataset.partition.leaks if split else ())
        ],
        "leaks_left_out": not dataset.settings.keep_leaks,
        "odd_sizes": _find_size_outliers(dataset),
        "typical_size": list(dataset.store.typical_size),
        "imbalance": float(class_sizes.max() / class_sizes.min()) if len(class_sizes) > 1 else None,
        "remarks": [*dataset.info_messages, *dataset.inferred_groups.info_messages],
        "shortcuts": [shortcut.to_dict() for shortcut in shortcuts],
        "groups_given": dataset.user_groups is not None,
        "groups_are_duplicates": findings.has_only_duplicate_groups(dataset),
        "groups_inferred": any(map(dataset.get_inferred_group_column, range(len(dataset)))),
        "warnings": list(map(capitalize_first_letter, warnings)),
    }
    listed_paths = {path for group in audit["duplicates"] for path in group}
    listed_paths |= {path for merge in audit["joined_groups"] for pair in merge["pairs"] for path in pair}
    listed_paths |= {path for shortcut in audit["shortcuts"] for path in shortcut["examples"]}
    audit["labels"] = {
        path: text for path, text in zip(paths, dataset.label_texts, strict=True) if path in listed_paths
    }
    return audit | {"folder": find_common_directory(paths)}


def list_duplicate_groups(dataset: ImageDataset) -> list[list[int]]:
    groups = dataset.duplicate_index.find_duplicates(dataset.settings.duplicates).groups
    indices_by_group: dict[int, list[int]] = {}
    for index in np.flatnonzero(np.bincount(groups)[groups] > 1).tolist():
        indices_by_group.setdefault(int(groups[index]), []).append(index)
    return sorted(indices_by_group.values(), key=len, reverse=True)


def _find_dataset_shortcuts(dataset: ImageDataset) -> list[Shortcut]:
    binned = dataset.discretize_labels()
    task = require_classification(binned.task, "Shortcut detection")
    label_matrix = task.to_label_matrix(binned.labels, binned.num_classes)
    id_names = (
        dataset.grouping or "",
        INFERRED_GROUP_COLUMN,
        CASE_COLUMN,
        dataset.case_columns.case or "" if dataset.case_columns else "",
        SOURCE_CLASS_COLUMN,
        *dataset.inferred_groups.columns,
    )
    feature_names = dataset.case_columns.features if dataset.case_columns else []  # intended inputs
    excluded_names = set(map(normalize_column_name, (*id_names, *feature_names)))
    # Patient ids must not appear in the report. An id occurs in one split only and cannot be a shortcut.
    columns = [
        {name: value for name, value in row.items() if normalize_column_name(name) not in excluded_names}
        for row in dataset.columns
    ]
    indices = np.flatnonzero(dataset.readable)
    return find_shortcuts(dataset.store, label_matrix, binned.classes, dataset.groups, columns, indices)


def _find_size_outliers(dataset: ImageDataset) -> list[dict[str, Any]]:
    image_sizes = dataset.store.sizes
    log_ratios = np.log(np.maximum(image_sizes, 1) / dataset.store.typical_size)
    is_size_outlier = np.abs(log_ratios).max(axis=1) > np.log(_MAX_SIZE_RATIO)
    is_aspect_outlier = np.abs(log_ratios[:, 0] - log_ratios[:, 1]) > np.log(_MAX_ASPECT_RATIO_FACTOR)
    return [
        {
            "path": dataset.paths[index],
            "width": int(image_sizes[index, 0]),
            "height": int(image_sizes[index, 1]),
        }
        for index in np.flatnonzero((is_size_outlier | is_aspect_outlier) & dataset.readable).tolist()
    ]
