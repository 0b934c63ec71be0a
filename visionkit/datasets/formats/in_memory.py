"""Conversion of in-memory arrays and torch datasets."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from visionkit.datasets.dataset import ImageDataset
from visionkit.datasets.formats.continuous_labels import describe_continuous_labels
from visionkit.datasets.options import DatasetOptions
from visionkit.errors import DataError
from visionkit.images import channels_last
from visionkit.registry import register
from visionkit.tasks import create_task
from visionkit.utils.inputs import convert_tensors, convert_to_array

_MAX_JOINED_NAMES = 4
_DETERMINISM_SAMPLE_SIZE = 16


@register("dataset", "arrays")
def create_array_dataset(
    images: Any,
    labels: Any,
    classes: Sequence[str] | None = None,
    groups: Any = None,
    splits: Any = None,
    task: str | None = None,
) -> ImageDataset:
    """Create a dataset from in-memory RGB or grayscale images (an array, a tensor or a list) and labels.

    Args:
        images: An array of shape (num_images, H, W) or (num_images, H, W, C), or a list of images.
        labels: A class name or index for each image. For multi-label data, a list of names for each image,
            or a 0/1 array of shape (num_images, num_classes) with NaN for unknown.
        classes: The class names, in index order.
        groups: A group id for each image, such as its patient. Each group stays within one split.
        splits: `"train"`, `"val"` or `"test"` for each image.
        task: `"single"` (multi-class) or `"multi"` (multi-label). By default, inferred from `labels`.
    """
    images, labels, groups = map(convert_tensors, (images, labels, groups))
    if isinstance(images, np.ndarray) and images.ndim > 1:
        if images.ndim not in (3, 4):
            raise DataError(f"`images` must have shape (N, H, W) or (N, H, W, C); got {tuple(images.shape)}.")
        images = channels_last(np.asarray(images)) if images.ndim == 4 else np.asarray(images)
    else:
        images = [to_channels_last_image(image) for image in images]
    groups, splits = (None if column is None else np.asarray(column).tolist() for column in (groups, splits))
    labels = labels if isinstance(labels, list | tuple) else np.asarray(labels)
    return ImageDataset(images, labels, classes=classes, groups=groups, splits=splits, task=task)


def open_in_memory_dataset(data: Any, options: DatasetOptions) -> ImageDataset:
    if options.group or options.label:
        raise DataError(
            "`group` and `label` name columns, which in-memory data does not have. "
            "To group it, use build('dataset', 'arrays', images=..., labels=..., groups=...). "
            f"Got group={options.group!r} and label={options.label!r}."
        )
    if isinstance(data, tuple | list) and len(data) == 2:
        dataset = create_array_dataset(data[0], data[1], task=options.task)
    elif isinstance(data, torch.utils.data.Dataset):
        dataset = _convert_torch_dataset(data)
    else:
        raise DataError(
            "`data` must be a directory, a CSV manifest, a registered name, (images, labels), a DataFrame, "
            f"or a torch or Hugging Face dataset; got {type(data).__name__}."
        )
    is_task_known = dataset.task.is_multilabel or options.task or options.classes or get_torch_classes(data)
    if not is_task_known and (message := describe_continuous_labels(dataset.label_texts)):
        dataset.info_messages.append(message)
        options = dataclasses.replace(options, task="regression")
    if options.task and options.is_regression:
        return dataset.with_classes([], create_task(options.task))
    return dataset


def to_channels_last_image(image: Any) -> Any:
    pixels = convert_to_array(image)
    return channels_last(pixels) if isinstance(pixels, np.ndarray) and pixels.ndim == 3 else pixels


def get_torch_item(data: Any, index: int) -> Sequence[Any]:
    is_indexable = hasattr(data, "__len__") and not isinstance(data, torch.utils.data.IterableDataset)
    item = data[index] if is_indexable and len(data) else None
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise DataError(
            "A torch dataset must have a length >= 1, and (image, label) pairs as items; "
            f"got {type(item).__name__} for item {index} of {type(data).__name__}."
        )
    return item


def get_torch_classes(data: Any) -> list[str] | None:
    """Return the class name of each label of a torch dataset, unwrapping any loaders and subsets."""
    while not hasattr(data, "classes") and hasattr(data, "dataset"):
        data = data.dataset
    if not hasattr(data, "classes"):
        return None
    class_names = [str(name) for name in data.classes]
    is_renamed = set(class_names) != set(map(str, getattr(data, "class_to_idx", class_names)))
    if getattr(data, "target_transform", None) is None or is_renamed:
        return class_names
    targets, repeated_targets = (
        [_transform_target(index, data.target_transform) for index in range(len(class_names))]
        for _ in range(2)
    )
    # A random `target_transform`, such as label noise, does not change the meaning of the labels.
    return _remap_class_names(class_names, targets) if targets == repeated_targets else class_names


def _transform_target(index: int, transform: Callable[[int], Any]) -> int | None:
    """Return `transform(index)` as a class index, or None if it fails or is not a valid index."""
    try:
        target = np.asarray(transform(index))
    except LookupError, ValueError:  # `transform` may be defined for only a subset of the classes
        return None
    if target.dtype.kind not in "iubf":
        return None
    value = target.item() if target.size == 1 else target.argmax()
    return int(value) if value >= 0 and value == int(value) else None


def _remap_class_names(names: list[str], targets: list[int | None]) -> list[str] | None:
    names_by_target: dict[int, list[str]] = {}
    for name, target in zip(names, targets, strict=True):
        if target is not None:
            names_by_target.setdefault(target, []).append(name)
    num_classes = max(names_by_target, default=-1) + 1
    return [
        _join_class_names(names_by_target.get(index, [f"unused {index}"])) for index in range(num_classes)
    ] or None


def _join_class_names(names: list[str]) -> str:
    if len(names) > _MAX_JOINED_NAMES:
        names = [*names[: _MAX_JOINED_NAMES - 1], f"{len(names) - _MAX_JOINED_NAMES + 1} more"]
    return "+".join(names)


def _convert_torch_dataset(data: Any) -> ImageDataset:
    if not _is_unmodified_image_folder(data):
        return _read_torch_items(data)
    if data.transform is not None and not _is_normalized(get_torch_item(data, 0)[0]):
        return _read_torch_items(data)
    transform_target = data.target_transform or (lambda target: target)
    # File paths allow the images to be cached, and named in the report.
    pairs = [(path, transform_target(target)) for path, target in data.samples]
    dataset = _create_dataset_from_pairs(pairs, get_torch_classes(data))
    if data.transform is not None:
        dataset.warnings.append(
            "the ImageFolder's transform is not used, because it returns normalised tensors and not images. "
            "To train on those tensors, pass the dataset to an Engine."
        )
    return dataset


def _is_unmodified_image_folder(data: Any) -> bool:
    """Return whether `data` is an ImageFolder with the default `__getitem__`, loader and length."""
    if not getattr(data, "samples", None):
        return False
    from torchvision.datasets import folder

    has_default_getitem = type(data).__getitem__ is folder.DatasetFolder.__getitem__
    default_loaders = (folder.default_loader, folder.pil_loader)
    return has_default_getitem and data.loader in default_loaders and len(data) == len(data.samples)


def _is_normalized(image: Any) -> bool:
    is_float_tensor = isinstance(image, torch.Tensor) and image.is_floating_point()
    return is_float_tensor and bool(image.min() < 0 or image.max() > 1)


def _read_torch_items(data: Any) -> ImageDataset:
    pairs = [_read_pair(data, index) for index in range(max(len(data), 1) if hasattr(data, "__len__") else 1)]
    dataset = _create_dataset_from_pairs(pairs, get_torch_classes(data))
    if any(
        np.asarray(image).tobytes() != np.asarray(convert_to_array(data[index][0])).tobytes()
        for index, (image, _) in enumerate(pairs[:_DETERMINISM_SAMPLE_SIZE])
    ):
        dataset.warnings.append(
            "the dataset's transform is random, but each image is read only once. To resample it in every "
            "epoch, use augmentations, or end it with ToTensor() and pass the dataset to an Engine."
        )
    return dataset


def _read_pair(data: Any, index: int) -> tuple[Any, Any]:
    image, label, *_ = get_torch_item(data, index)
    if isinstance(image, Image.Image):
        image.load()  # closes the file, which PIL otherwise keeps open
    return convert_to_array(image), label


def _create_dataset_from_pairs(pairs: list[tuple[Any, Any]], classes: list[str] | None) -> ImageDataset:
    images = [image for image, _ in pairs]
    labels = [np.asarray(convert_to_array(label)) for _, label in pairs]
    if any(label.size != 1 for label in labels):
        return create_array_dataset(images, [label.tolist() for label in labels], classes)
    scalar_labels = [int(label.item()) if label.dtype == bool else label.item() for label in labels]
    return create_array_dataset(images, scalar_labels, classes)
