"""Conversion of the Engine's data arguments to a dataset, tensors or a DataLoader."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from visionkit.datasets import ImageDataset, open_data
from visionkit.datasets.formats.in_memory import get_torch_item
from visionkit.engine.batch_sources import TorchDatasetReader
from visionkit.errors import DataError, OptionError
from visionkit.evaluation.arrays import validate_label_matrix
from visionkit.images import Preprocessing
from visionkit.prediction import is_model_input
from visionkit.tasks import ClassificationTask, MulticlassTask, MultilabelTask, Task
from visionkit.utils.inputs import convert_tensors, is_file_object, iterate_images, to_image_like


@dataclass(frozen=True)
class TensorData:
    """Inputs that the user has already preprocessed. They are neither decoded nor split."""

    inputs: Any
    labels: np.ndarray
    task: Task
    dataset_indices: np.ndarray | None = None


EngineData = ImageDataset | TensorData | DataLoader[Any]


def convert_data(data: Any) -> EngineData:
    if isinstance(data, DataLoader | TensorData):
        return data
    if isinstance(data, tuple | list) and len(data) == 2 and is_model_input(data[0]):
        inputs = torch.as_tensor(data[0], dtype=torch.float32).detach()
        return _create_tensor_data(inputs, len(data[0]), data[1])
    first_input = get_torch_item(data, 0)[0] if isinstance(data, Dataset) else None
    if torch.is_tensor(first_input) and first_input.is_floating_point():
        labels = [data[index][1] for index in range(len(data))]
        return _create_tensor_data(TorchDatasetReader(data), len(labels), labels)
    return open_data(data)


def _create_tensor_data(inputs: Any, sample_count: int, user_labels: Any) -> TensorData:
    labels = np.asarray(convert_tensors(user_labels))
    if sample_count and labels.ndim == 2 and len(labels) == sample_count and labels.shape[1] > 1:
        return TensorData(inputs, validate_label_matrix(labels), MultilabelTask())
    labels = labels.ravel()
    if not sample_count or len(labels) != sample_count:
        raise DataError(f"`labels` must be {sample_count} class indices >= 0 or numbers; got {len(labels)}.")
    return TensorData(inputs, labels, MulticlassTask())


def apply_task(data: TensorData, task: Task) -> TensorData:
    """Return `data` with its labels validated and converted for `task`."""
    labels = data.labels
    if data.task.is_multilabel != task.is_multilabel:
        raise DataError(
            f"Labels of shape {labels.shape} are invalid for the task {task.name!r}. Change `task` or the "
            "labels in `data`."
        )
    if not isinstance(task, ClassificationTask):
        _, labels = task.encode_labels(labels, None)
    elif not task.is_multilabel:
        if labels.dtype.kind not in "iub" or labels.min() < 0:
            raise DataError(
                f"`labels` must be {len(labels)} class indices >= 0; got {len(labels)} of dtype "
                f"{labels.dtype}. For numeric targets, pass task='regression'."
            )
        labels = labels.astype(np.int64, copy=False)
    return replace(data, labels=labels, task=task)


def prepare_training_data(user_data: Any, val: Any) -> tuple[EngineData, EngineData | None]:
    """Return the training data and the separate validation data, if any.

    Two image datasets are merged, so that duplicates across them are detected.
    """
    data = convert_data(user_data)
    val_data = None if val is None else convert_data(val)
    if isinstance(data, ImageDataset) and isinstance(val_data, ImageDataset):
        return data.with_validation(val_data), None
    if isinstance(data, ImageDataset) and val_data is not None:
        return data.resplit(val=0.0, test=0.0), val_data
    return data, val_data


def prepare_prediction_data(
    images: Any, preprocessing: Preprocessing | None, *, trained_on_images: bool
) -> EngineData:
    if isinstance(images, DataLoader | ImageDataset | Dataset) or hasattr(images, "column_names"):
        return convert_data(images)
    if isinstance(images, Iterator) and not is_file_object(images):
        # Read file objects eagerly, because a generator may close each one before yielding the next.
        images = [to_image_like(image) if is_file_object(image) else image for image in images]
    if isinstance(images, list | tuple) and images and all(map(torch.is_tensor, images)):
        images = torch.stack([*images]) if len({image.shape for image in images}) == 1 else images
    # Treat `images` in [0, 1] as unnormalized, because normalized inputs include negative values.
    if is_model_input(images) and not (trained_on_images and (images.ndim == 2 or is_in_unit_range(images))):
        shape = preprocessing.shape if preprocessing else None
        images = images[None] if shape and tuple(images.shape) == (shape[2], *shape[:2]) else images
    else:
        images = [*iterate_images(images, preprocessing.channels if preprocessing else 3)]
    if not len(images):
        raise DataError("`images` is empty; pass at least one image.")
    return convert_data((images, np.zeros(len(images), np.int64)))


def is_in_unit_range(values: Any) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def require_supported_options(data: EngineData, *, per_image: bool, sampling: bool) -> None:
    if per_image and not isinstance(data, ImageDataset):
        raise OptionError(
            f"Per-image augmentations require images, not preprocessed tensors; got a {type(data).__name__} "
            "as `data`. Use per-batch augmentations such as 'flip', or apply the transforms in your dataset."
        )
    if sampling and isinstance(data, DataLoader):
        raise OptionError(
            "A DataLoader does not support `oversample` or `passes`; use a WeightedRandomSampler. "
            "Leave them at False and 1."
        )
