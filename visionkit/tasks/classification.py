"""The interface of tasks that predict a probability for each class."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from visionkit.errors import DataError, OptionError
from visionkit.tasks.base import Calibration, OperatingThreshold, Predictions, Task


class ClassificationTask(Task):
    """A task with class probabilities, a decision rule and operating points.

    `compute_metrics` also returns `accuracy`, `balanced_accuracy` and `macro_f1`.
    """

    @abstractmethod
    def to_label_matrix(self, labels: np.ndarray, num_classes: int) -> np.ndarray:
        """Convert labels to a (num_samples, num_classes) matrix: 1 present, 0 absent, -1 unknown."""

    @abstractmethod
    def from_label_matrix(self, label_matrix: np.ndarray) -> np.ndarray:
        """Convert a (num_samples, num_classes) label matrix to labels."""

    def has_conflict(self, labels: np.ndarray, num_classes: int) -> bool:
        label_matrix = self.to_label_matrix(np.unique(labels, axis=0), num_classes)
        return bool(((label_matrix == 1).any(axis=0) & (label_matrix == 0).any(axis=0)).any())

    def to_ridge_targets(self, labels: np.ndarray, num_classes: int) -> np.ndarray:
        return self.to_label_matrix(labels, num_classes)

    def decode_ridge_outputs(self, outputs: np.ndarray) -> Predictions:
        return self.predict_uncalibrated(outputs - 0.5)

    @abstractmethod
    def compute_probabilities(self, logits: np.ndarray, calibration: Calibration) -> np.ndarray:
        """Return the (num_samples, num_classes) calibrated probabilities."""

    def predict(self, logits: np.ndarray, calibration: Calibration) -> Predictions:
        probabilities = self.compute_probabilities(logits, calibration)
        return probabilities, self.apply_decision_rule(probabilities, calibration)

    def list_output_columns(self, classes: Sequence[str]) -> list[str]:
        return [f"p_{name}" for name in classes]

    def group_positive_classes(
        self, classes: Sequence[str], names: Sequence[str], *, are_negative: bool
    ) -> list[list[str]]:
        """Return the positive classes of each threshold, for an operating point that specifies `names`."""
        return [[name for name in classes if (name in names) != are_negative]]

    def format_threshold_scope(self, positive: Sequence[str]) -> str:
        """Return the suffix that distinguishes the threshold of `positive` from the others in a message."""
        return ""

    @abstractmethod
    def add_operating_point(
        self, point: OperatingThreshold, calibration: Calibration
    ) -> tuple[Self, Calibration]:
        """Return the task and `calibration`, with a decision rule that applies `point`."""

    @abstractmethod
    def compute_confidence(self, probabilities: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Return the (num_samples,) probability that each sample's whole prediction is correct."""

    @abstractmethod
    def is_correct(self, labels: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Return a (num_samples,) mask of the predictions that match every observed label."""

    def measure_errors(self, labels: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return 1.0 - self.is_correct(labels, predicted)


def require_classification(task: Task, feature: str) -> ClassificationTask:
    """Return `task`, or raise `OptionError` if it has no class probabilities, which `feature` requires."""
    if not isinstance(task, ClassificationTask):
        raise OptionError(f"{feature} requires a classifier, so it does not support the task {task.name!r}.")
    return task


def require_supervision(task: Task, feature: str) -> None:
    """Raise `OptionError` if `task` has no loss, which `feature` minimizes."""
    if not task.is_supervised:
        raise OptionError(
            f"{feature} learns from labels, so it does not support the task {task.name!r}. Use "
            f"`visionkit train DATA --task {task.name}`, or visionkit.train(data, task={task.name!r})."
        )


def is_missing(value: Any) -> bool:
    """Return whether `value` is None, NaN or pandas' NA."""
    return value is None or str(value) == "<NA>" or value != value


def require_known_labels(labels: set[str], classes: Sequence[str]) -> None:
    if unknown_labels := labels - set(classes):
        raise DataError(
            f"`labels` contains {min(unknown_labels)!r}, which is not among the {len(classes)} classes: "
            f"{', '.join(classes[:20])}."
        )
