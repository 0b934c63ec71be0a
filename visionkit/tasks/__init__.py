"""Tasks: the prediction problems that a model can be trained for."""

import dataclasses
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from visionkit.errors import ModelError, OptionError, PluginError
from visionkit.registry import get_registry, names
from visionkit.tasks.anomaly import AnomalyTask
from visionkit.tasks.base import Calibration, OperatingThreshold, Predictions, Task
from visionkit.tasks.classification import ClassificationTask
from visionkit.tasks.classification import require_classification as require_classification
from visionkit.tasks.metric_scale import MetricScale
from visionkit.tasks.multiclass import MulticlassTask
from visionkit.tasks.multilabel import MultilabelTask
from visionkit.tasks.ordinal import OrdinalTask
from visionkit.tasks.regression import RegressionTask
from visionkit.utils.schema import declare_stored_keys, get_schema

__all__ = [
    "AnomalyTask",
    "Calibration",
    "ClassificationTask",
    "MetricScale",
    "MulticlassTask",
    "MultilabelTask",
    "OperatingThreshold",
    "OrdinalTask",
    "Predictions",
    "RegressionTask",
    "Task",
    "create_task",
    "declare_stored_keys",
]


def create_task(name: str) -> Task:
    """Return the unfitted task that is registered as `name`."""
    if name not in names("task"):
        raise OptionError(f"`task` must be one of {', '.join(map(repr, names('task')))}; got {name!r}.")
    task = get_registry("task").get_factory(name)()
    if not isinstance(task, Task) or task.name != name:
        raise PluginError(f"The task {name!r} must be a Task with that `name`; got {task!r}.")
    if len(dataclasses.fields(task)) != len(get_schema(task)):
        raise PluginError(
            f"The task {name!r} must declare a key for each of its fields with `declare_stored_keys`; "
            f"got {len(get_schema(task))} keys for {len(dataclasses.fields(task))} fields."
        )
    return task


def load_task(record: Mapping[str, Any]) -> Task:
    """Return the fitted task that `Task.to_dict` stored."""
    if (name := record["name"]) not in names("task"):
        raise ModelError(f"The model needs the task {name!r}. Install or import the plugin that provides it.")
    task = create_task(name)
    fields = {get_schema(task)[key]: value for key, value in record.items() if key != "name"}
    return dataclasses.replace(task, **fields)


def infer_task(labels: np.ndarray) -> Task:
    """Return the multi-label task for 2-D `labels`, regression for 1-D floats, and else multi-class."""
    if labels.ndim == 2:
        return MultilabelTask()
    return RegressionTask() if labels.dtype.kind == "f" else MulticlassTask()


def infer_stored_task(fields: Container[str], name: str | None = None) -> Task:
    """Return the task `name`, or else the built-in task of a stored prediction row or stored scores.

    `metrics.json` has the key `task` only for a task that cannot be inferred from `fields`.
    """
    if name is not None:
        return create_task(name)
    if "labels" in fields or "micro_f1" in fields:
        return MultilabelTask()
    if ("anomaly_score" in fields and "confidence" not in fields) or "n_anomalous" in fields:
        return AnomalyTask()
    is_regression = "r2" in fields or "interval_low" in fields
    return RegressionTask() if is_regression and "confidence" not in fields else MulticlassTask()
