"""Conversion of a dataset's classes to the labels of anomaly detection."""

import numpy as np

from visionkit.datasets.dataset import ImageDataset
from visionkit.errors import DataError
from visionkit.tasks import AnomalyTask, Task
from visionkit.tasks.anomaly import SOURCE_CLASS_COLUMN
from visionkit.tasks.normal_classes import find_anomalous_classes, infer_normal_classes, parse_normal_classes
from visionkit.utils.formatting import format_list, quote_name


def label_anomalies(dataset: ImageDataset, normal: object, model_task: Task | None = None) -> ImageDataset:
    """Return `dataset` with the labels `normal` and `anomalous`, and its classes as a column.

    Args:
        normal: The `normal` option. If None, the normal classes are inferred.
        model_task: The task of a trained model, which has the normal classes of its training data.
    """
    if isinstance(dataset.task, AnomalyTask) and normal is None:
        return dataset
    if dataset.labels.ndim != 1 or dataset.labels.dtype.kind == "f":
        raise DataError(f"The task 'anomaly' requires one class per image; got {dataset.task.name!r} labels.")
    class_names = np.array(dataset.label_texts)
    classes = [name for name in dataset.classes if name in class_names]
    if normal is not None:
        normal_classes = parse_normal_classes(classes, normal)
    elif isinstance(model_task, AnomalyTask):
        normal_classes = infer_normal_classes(classes, model_task.normal_classes)
    else:
        normal_classes = infer_normal_classes(classes, _find_sole_training_class(dataset))
    result = dataset.resplit()
    result.task = model_task or AnomalyTask(normal_classes)
    result.classes = list(AnomalyTask.default_classes)
    result.labels = (~np.isin(class_names, normal_classes)).astype(np.int64)
    result.has_index_labels = False
    vars(result).pop("inferred_groups", None)
    if result.labels.any():
        result.columns = [
            {SOURCE_CLASS_COLUMN: name, **row}
            for name, row in zip(class_names.tolist(), dataset.columns, strict=True)
        ]
    normal_text, anomalous_text = (
        format_list([*map(quote_name, names)], max_items=12) if names else "none"
        for names in (normal_classes, [name for name in classes if name not in normal_classes])
    )
    result.info_messages = [*dataset.info_messages, f"Normal: {normal_text}. Anomalous: {anomalous_text}."]
    return result


def _find_sole_training_class(dataset: ImageDataset) -> list[str]:
    """Return the only class outside the held-out splits, unless it has a name such as `defect`."""
    labels = dataset.labels if dataset.user_splits is None else dataset.labels[dataset.user_splits == "train"]
    names = [dataset.classes[label] for label in np.unique(labels)]
    return names if len(names) == 1 and not find_anomalous_classes(names) else []
