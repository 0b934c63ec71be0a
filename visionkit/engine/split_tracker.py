"""Tracking of an Engine's training data, which determines the images that `validate` and `test` evaluate."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from visionkit.datasets import ImageDataset
from visionkit.datasets.index_builder import build_image_index
from visionkit.engine.data_adapter import DataAdapter
from visionkit.engine.inputs import EngineData, TensorData, apply_task, convert_data
from visionkit.runs import RunImage
from visionkit.tasks import Task
from visionkit.utils import progress


class SplitTracker:
    def __init__(self) -> None:
        self.classes: list[str] | None = None
        self._training_data: list[tuple[Any, EngineData]] = []
        self._has_feature_cache = False

    def record_training(self, user_data: Any, data_adapter: DataAdapter, classes: list[str]) -> None:
        """Record `user_data`. To free memory, drop earlier entries that are not distinct image datasets."""
        data = data_adapter.data
        fingerprint = data.fingerprint if isinstance(data, ImageDataset) else None
        previous_entries = [
            (source, dataset)
            for source, dataset in self._training_data
            if isinstance(dataset, ImageDataset) and dataset.fingerprint != fingerprint
        ]
        self._training_data = [(user_data, data), *previous_entries]
        self.classes = classes
        self._has_feature_cache = data_adapter.cache_frozen

    @property
    def is_trained_on_images(self) -> bool:
        """Whether the latest training used images rather than preprocessed tensors."""
        return bool(self._training_data) and isinstance(self._training_data[0][1], ImageDataset)

    def list_previous_images(self) -> list[RunImage]:
        """Return the training and validation images of the datasets used before the latest one."""
        return _list_train_val_images(
            dataset for _, dataset in self._training_data[1:] if isinstance(dataset, ImageDataset)
        )

    def has_cached_features(self, data: EngineData) -> bool:
        """Return whether training cached the outputs of the frozen stages for `data`."""
        return self._has_feature_cache and self._training_data[0][1] is data

    def align_labels(self, data: EngineData, task: Task) -> EngineData:
        if isinstance(data, TensorData):
            return apply_task(data, task)
        if self.classes and isinstance(data, ImageDataset):
            return data.with_classes(self.classes, task)
        return data

    def select_evaluation_data(self, user_data: Any, split: str) -> tuple[EngineData, np.ndarray | None]:
        """Return the converted data and the (num_samples,) indices to evaluate, or None for all images."""
        matches = (dataset for source, dataset in self._training_data if _is_same_source(user_data, source))
        data = next(matches, None)
        use_split = data is not None or (
            not self._training_data and isinstance(user_data, ImageDataset | str | os.PathLike)
        )
        data = convert_data(user_data) if data is None else data
        if not isinstance(data, ImageDataset):
            return data, None
        datasets = [dataset for _, dataset in self._training_data if isinstance(dataset, ImageDataset)]
        indices = None
        if use_split or data.user_splits is not None:
            data.report_findings()
            indices = data.splits[split]
        elif match := next((dataset for dataset in datasets if _has_same_images(data, dataset)), None):
            data = match
            indices = data.splits[split]
        if split == "test" and indices is not None and any(dataset is data for dataset in datasets):
            indices = _exclude_leaked_images(
                data, indices, [dataset for dataset in datasets if dataset is not data]
            )
        training_hashes = {
            dataset.store.content_hashes[index] for dataset in datasets for index in dataset.splits["train"]
        }
        evaluated_indices = range(len(data)) if indices is None else indices
        if leaked_count := sum(data.store.content_hashes[i] in training_hashes for i in evaluated_indices):
            progress.log_message(
                f"Warning: {leaked_count} evaluated images were used in training; this inflates the metrics."
            )
        return data, indices


def _list_train_val_images(datasets: Iterable[ImageDataset]) -> list[RunImage]:
    return [image for dataset in datasets for image in build_image_index(dataset).train_val_images]


def _exclude_leaked_images(
    dataset: ImageDataset, indices: np.ndarray, other_datasets: list[ImageDataset]
) -> np.ndarray:
    """Drop the (num_test,) `indices` used in `other_datasets` train or val splits, unless none remain."""
    if not other_datasets:
        return indices
    image_index = build_image_index(dataset).add_parent_images(_list_train_val_images(other_datasets))
    test_hashes = {image.content_hash for image in image_index.images if image.split == "test"}
    test_mask = np.array([dataset.store.content_hashes[index] in test_hashes for index in indices], bool)
    remaining_indices = indices[test_mask]
    if 0 < len(remaining_indices) < len(indices):
        leaked_count = len(indices) - len(remaining_indices)
        progress.log_message(f"Warning: excluded {leaked_count} test images used by another `train` call.")
    return remaining_indices if len(remaining_indices) else indices


def _has_same_images(first: ImageDataset, second: ImageDataset) -> bool:
    """Return whether two datasets contain the same images and labels, in any order."""
    first_samples, second_samples = (
        sorted(zip(data.store.content_hashes, data.labels.tolist(), strict=True)) for data in (first, second)
    )
    return first_samples == second_samples


def _is_same_source(first: Any, second: Any) -> bool:
    if isinstance(first, tuple | list) and isinstance(second, tuple | list):
        return all(first_item is second_item for first_item, second_item in zip(first, second, strict=False))
    return first is second or (isinstance(first, str | os.PathLike) and str(first) == str(second))
