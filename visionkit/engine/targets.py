"""Classes, targets and task of the training data, for the loss and the augmentations."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.utils.data import DataLoader

from visionkit.augmentations import ImageAugmentation
from visionkit.datasets import ImageDataset
from visionkit.datasets.formats.in_memory import get_torch_classes
from visionkit.engine.batch_sources import ArrayBatchSource, BatchSource, LoaderBatchSource
from visionkit.engine.inputs import EngineData, TensorData
from visionkit.errors import OptionError, format_suggestion
from visionkit.evaluation.arrays import UNKNOWN_LABEL
from visionkit.tasks import MulticlassTask, MultilabelTask, Task

_INSPECTED_BATCH_COUNT = 50


def resolve_class_names(data: EngineData, output_count: int, task: Task) -> list[str]:
    if output_count < task.min_class_count:
        raise OptionError(
            f"`model` must return (batch_size, num_classes >= {task.min_class_count}) logits for the task "
            f"{task.name!r}; got {output_count} column."
        )
    class_names = get_torch_classes(data.inputs if isinstance(data, TensorData) else data) or []
    num_classes = len(class_names) if isinstance(data, ImageDataset) else output_count
    if isinstance(data, TensorData) and data.labels.ndim == 2:
        num_classes = data.labels.shape[1]
    elif isinstance(data, TensorData) and data.labels.dtype.kind == "f":
        num_classes = 1
    elif isinstance(data, TensorData):  # the highest class indices may have no samples
        num_classes = max(int(data.labels.max()) + 1, output_count)
    if num_classes != output_count:
        raise OptionError(
            f"The data has {num_classes} classes, but the model has {output_count} outputs. Build `model` "
            f"with num_classes={num_classes}."
        )
    return class_names if len(class_names) == output_count else [str(index) for index in range(output_count)]


def read_targets(source: BatchSource, task: Task) -> np.ndarray:
    """Return the (num_samples,) or (num_samples, num_classes) training targets. A DataLoader is iterated."""
    if isinstance(source, ArrayBatchSource):
        return task.to_targets(source.labels[source.indices])
    return source.read_targets()


def detect_task(data: EngineData) -> Task:
    """Return the task of `data`. A DataLoader whose target rows all sum to 1 has soft multi-class labels."""
    if not isinstance(data, DataLoader):
        return data.task
    source = LoaderBatchSource(data, torch.device("cpu"))
    if source.read_targets(1).ndim == 1:
        return MulticlassTask()
    row_sums = source.read_targets(_INSPECTED_BATCH_COUNT).sum(axis=1)
    return MulticlassTask() if np.allclose(row_sums, 1, atol=0.02) else MultilabelTask()


def has_unknown_targets(data: EngineData) -> bool:
    """Return whether some labels are unknown. Only the first batches of a DataLoader are read."""
    if isinstance(data, DataLoader):
        targets = LoaderBatchSource(data, torch.device("cpu")).read_targets(_INSPECTED_BATCH_COUNT)
        return bool(np.isnan(targets).any())
    return bool((data.labels == UNKNOWN_LABEL).any())


def resolve_augmentation_classes(
    augmentations: Sequence[ImageAugmentation], classes: list[str]
) -> list[tuple[ImageAugmentation, list[int] | None]]:
    for name in (name for augmentation in augmentations for name in augmentation.classes or ()):
        if name not in classes:
            hint = format_suggestion(name, classes)
            raise OptionError(f"An augmentation's `classes` contains the unknown class {name!r}.{hint}")
    return [
        (augmentation, None if augmentation.classes is None else [*map(classes.index, augmentation.classes)])
        for augmentation in augmentations
    ]
