"""Conformance checks for datasets."""

import os
from collections import Counter
from typing import Any

import numpy as np

from visionkit.datasets import ImageDataset
from visionkit.testing.contract import ComponentUnderTest, require_condition


def check_dataset(dataset: Any, /, **options: Any) -> None:
    """Check that a dataset has readable images, valid classes and labels, and a split without data leakage.

    Every image is read, so use a small sample.

    Args:
        dataset: A registered name, a factory, or an `ImageDataset`.
        **options: The factory's options, such as `root`.
    """
    subject = ComponentUnderTest("dataset", dataset, options)
    data = dataset
    is_instance = isinstance(dataset, ImageDataset)
    if not is_instance:  # do not copy an existing `dataset`: it may be large, and the checks are read-only
        data = subject.create_typed_instance(ImageDataset, "a visionkit.datasets.ImageDataset")
    with subject.check_clause("have at least two classes (one if multi-label), with unique names"):
        has_valid_classes = len(set(data.classes)) == data.num_classes >= data.task.min_class_count
        require_condition(has_valid_classes, f"Got {data.classes}.")
    with subject.check_clause("have one class index per image, or a label matrix of 1, 0 and -1"):
        shape = (len(data.paths), data.num_classes) if data.task.is_multilabel else (len(data.paths),)
        require_condition(data.labels.shape == shape, f"`labels` has shape {data.labels.shape}, not {shape}.")
        valid_labels = (-1, 0, 1) if data.task.is_multilabel else range(data.num_classes)
        is_valid = data.labels.dtype.kind == "f" or np.isin(data.labels, valid_labels).all()  # regression
        require_condition(is_valid, f"`labels` has values outside {valid_labels}.")
    with subject.check_clause("contain only readable images"):
        for index, reason in data.store.decode_errors.items():
            require_condition(False, f"{data.paths[index]}: {reason}")
    with subject.check_clause("assign each group to a single split"):
        if data.user_groups is not None and data.user_splits is not None:
            assignments = set(zip(data.user_groups, data.user_splits.tolist(), strict=True))
            for group, split_count in Counter(group for group, _ in assignments if group is not None).items():
                require_condition(split_count == 1, f"The group {group!r} is in {split_count} splits.")
    with subject.check_clause("have training images of every class"):
        train_mask = data.resplit(duplicates="exact").partition.split_names == "train"
        for name, count in zip(data.classes, data.counts(train_mask), strict=True):
            require_condition(count, f"The class {name!r} has none.")
    if not is_instance:
        _check_reproducibility(subject, data)


def _check_reproducibility(subject: ComponentUnderTest, dataset: ImageDataset) -> None:
    with subject.check_clause("have the same content and order each time it is built"):
        first_content = get_dataset_content(dataset)
        second_content = get_dataset_content(subject.create_instance())
        for key in first_content:
            require_condition(first_content[key] == second_content[key], f"The {key} changed.")
    # A dataset whose data is passed as an option cannot be rebuilt from its name.
    is_rebuildable = all(
        isinstance(value, str | os.PathLike | int | float | None) for value in subject.options.values()
    )
    if subject.name is not None and is_rebuildable and not os.path.isabs(dataset.paths[0]):
        clause = "prefix in-memory image paths with its name, so that split.csv is loadable"
        with subject.check_clause(clause):
            hint = f"Pass name={subject.name!r} to ImageDataset."
            require_condition(dataset.paths[0].startswith(f"{subject.name}#"), hint)


def get_dataset_content(dataset: ImageDataset) -> dict[str, Any]:
    return {
        "images": dataset.store.combined_hash,
        "classes": dataset.classes,
        "labels": dataset.labels.tolist(),
        "groups": dataset.user_groups,
        "split": None if dataset.user_splits is None else dataset.user_splits.tolist(),
    }
