"""The interface that every task implements, and the calibration parameters that a task fits."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from visionkit.errors import DataError
from visionkit.evaluation import Difference
from visionkit.evaluation.blending import Blend
from visionkit.evaluation.intervals import Estimate
from visionkit.tasks.metric_scale import MetricScale, PercentageScale
from visionkit.utils.schema import declare_stored_keys, get_schema

# The (num_samples, num_classes) outputs after the activation function, and the predicted labels.
Predictions = tuple[np.ndarray, np.ndarray]


@declare_stored_keys("positive", "threshold", "sensitivity", "specificity")
@dataclass(frozen=True)
class OperatingThreshold:
    """A decision rule that predicts a `positive` class when their summed probability reaches `threshold`.

    `sensitivity` or `specificity` is the target for which the threshold was chosen.
    """

    positive: list[str]
    threshold: float
    sensitivity: float | None = None
    specificity: float | None = None


@dataclass(frozen=True)
class Calibration:
    """The class names, softmax temperature and operating point that `model.json` stores beside the task."""

    classes: Sequence[str]
    temperature: float = 1.0
    operating_point: OperatingThreshold | None = None


@dataclass(frozen=True)
class Task(ABC):
    """The label format, calibration, decision rule and metrics of a prediction problem.

    `labels` and `predicted` have one row per sample, in the task's label format. `classes` names the model's
    outputs, and `logits` has shape (num_samples, num_classes). `probabilities` are the calibrated outputs,
    with the columns of `list_output_columns`. A task is immutable: fitting returns a copy.
    Fitted values are dataclass fields, whose keys in `model.json` are set with `declare_stored_keys`.
    The default methods suit labels that are (num_samples,) class indices.

    Attributes:
        name: The name under which the task is registered.
        objective: The `losses.objective.Objective` class, as `module:Class`, to import torch lazily.
        planner: The `search.planner.Planner` class, which selects the model, as `module:Class`.
        report: The `report.task_report.TaskReport` class, as `module:Class`.
        scores_type: The class that `compute_scores` returns, with `to_dict` and `from_dict`.
        metric_names: The display name of each summary metric, by key. The first is the primary metric.
        metric_scales: The scale of each summary metric that is not a percentage, by key.
        selection_metric: The key of the metric that model selection maximizes.
        history_metric: The key of the metric that is also measured on the training batches.
        macro_metrics: The keys in `metric_names` that are means over classes.
        min_class_count: The minimum number of outputs that the task requires.
        is_multilabel: Whether labels are a (num_samples, num_classes) matrix.
        is_ordered: Whether the order of the classes is part of the problem.
        is_supervised: Whether gradient descent can train a model. Only `require_supervision` reads this.
        test_only_classes: The indices of the classes that the model predicts without training on them.
        default_classes: The output names of a task whose prediction tables do not list them.
        label_column: The name of the label column in the tables of a run.
        prediction_fields: The keys that `format_prediction` returns.
    """

    name: ClassVar[str]
    objective: ClassVar[str]
    planner: ClassVar[str] = "visionkit.search.planner:Planner"
    report: ClassVar[str]
    scores_type: ClassVar[type[Any]]
    metric_names: ClassVar[Mapping[str, str]]
    metric_scales: ClassVar[Mapping[str, MetricScale]] = {}
    selection_metric: ClassVar[str]
    history_metric: ClassVar[str] = "accuracy"
    macro_metrics: ClassVar[tuple[str, ...]] = ()
    min_class_count: ClassVar[int] = 1
    is_multilabel: ClassVar[bool] = False
    is_ordered: ClassVar[bool] = False
    is_supervised: ClassVar[bool] = True
    test_only_classes: ClassVar[Sequence[int]] = ()
    default_classes: ClassVar[Sequence[str]] = ()
    label_column: ClassVar[str]
    prediction_fields: ClassVar[tuple[str, ...]]

    @property
    def primary_metric(self) -> tuple[str, str]:
        """The key and the display name of the metric that is reported first."""
        return next(iter(self.metric_names.items()))

    def get_metric_scale(self, key: str) -> MetricScale:
        """Return the display format and the direction of the metric `key`."""
        return self.metric_scales.get(key, PercentageScale())

    def to_dict(self) -> dict[str, Any]:
        """Return the task's entry in `model.json`, which `load_task` reads."""
        return {"name": self.name} | {key: getattr(self, field) for key, field in get_schema(self).items()}

    @abstractmethod
    def encode_labels(self, labels: Any, classes: Sequence[str] | None) -> tuple[list[str], np.ndarray]:
        """Return the output names and (num_samples, ...) labels, from user input or `format_labels`."""

    @abstractmethod
    def format_labels(self, labels: np.ndarray, classes: Sequence[str]) -> list[str]:
        """Return the table cell text of each row of (num_samples, ...) labels or predictions."""

    def validate_labels(self, labels: np.ndarray, output_count: int) -> None:
        """Raise `DataError` unless `output_count` outputs can predict the (num_samples, ...) `labels`."""
        if not 0 <= labels.min() <= labels.max() < output_count:
            raise DataError(
                f"`labels` must be from 0 to {output_count - 1}, since the model has {output_count} outputs; "
                f"got {labels.min()} to {labels.max()}."
            )

    def find_trainable_labels(self, labels: np.ndarray) -> np.ndarray:
        """Return a (num_samples,) mask of the `labels` that training may use. The rest are only tested."""
        sample_indices, class_indices = self.find_present_labels(labels)
        test_only_indices = sample_indices[np.isin(class_indices, self.test_only_classes)]
        return ~np.isin(np.arange(len(labels)), test_only_indices)

    def is_learnable(self, labels: np.ndarray, num_classes: int) -> bool:
        """Return whether the (num_samples, ...) `labels` vary enough to train a model."""
        return self.has_conflict(labels, num_classes)

    def compute_strata(self, labels: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        """Return (num_samples,) integers for stratified sampling, of samples or of their `groups`."""
        return labels

    def discretize_labels(
        self, labels: np.ndarray, reference_labels: np.ndarray
    ) -> tuple[list[str], np.ndarray] | None:
        """Return bin names and the (num_samples,) bins of `labels`, or None if they are already classes."""
        return None

    def find_present_labels(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (num_present,) sample indices and class indices of the labels that are present."""
        return np.arange(len(labels)), labels

    def count_labels(self, labels: np.ndarray, num_classes: int = 0) -> np.ndarray:
        """Return the (num_classes,) number of samples that have each class."""
        return np.bincount(self.find_present_labels(labels)[1], minlength=num_classes)

    def has_conflict(self, labels: np.ndarray, num_classes: int) -> bool:
        """Return whether the (num_samples, ...) `labels` cannot all describe the same image."""
        return len(np.unique(labels)) > 1

    def to_predictions(self, labels: np.ndarray) -> np.ndarray:
        """Convert (num_samples, ...) `labels` to predictions of the same shape, without unknown values."""
        return labels

    def fit_label_scale(self, labels: np.ndarray) -> Self:
        """Return the task with the scale of `to_targets` fitted to the training `labels`, before training."""
        return self

    def reset_calibration(self) -> Self:
        """Return the task without the values that were fitted after `fit_label_scale`."""
        return type(self)()

    def to_targets(self, labels: np.ndarray) -> np.ndarray:
        """Convert (num_samples, ...) `labels` to the (num_samples, ...) targets that a loss receives."""
        return labels

    def to_labels(self, targets: np.ndarray) -> np.ndarray:
        """Convert (num_samples, ...) `targets`, which may be soft, to (num_samples, ...) hard labels."""
        return targets if targets.ndim == 1 else targets.argmax(axis=1)

    @abstractmethod
    def to_ridge_targets(self, labels: np.ndarray, num_classes: int) -> np.ndarray:
        """Convert `labels` to the (num_samples, num_classes) targets of a least-squares head."""

    @abstractmethod
    def decode_ridge_outputs(self, outputs: np.ndarray) -> Predictions:
        """Return predictions from the (num_samples, num_classes) estimates of `to_ridge_targets`."""

    def compute_sample_weights(self, labels: np.ndarray) -> np.ndarray:
        """Return (num_samples,) weights with mean 1 that compensate for class imbalance."""
        return np.ones(len(labels))

    def normalize_logits(self, logits: np.ndarray) -> np.ndarray:
        """Return equivalent (num_samples, num_classes) `logits` that are comparable between samples."""
        return logits

    @abstractmethod
    def fit_blend(self, logits: np.ndarray, labels: np.ndarray, indices: np.ndarray) -> Blend:
        """Fit a weighted sum of (num_heads, num_samples, num_classes) `logits` on the held-out `indices`.

        Return factors that broadcast to (num_heads, num_classes), and (num_classes,) biases.
        """

    def disable_untrained_labels(self, train_labels: np.ndarray) -> Self:
        """Return a task that never predicts a label without examples in (num_samples, ...) `train_labels`."""
        return self

    def fit_constraints(self, labels: np.ndarray, groups: np.ndarray | None = None) -> Self:
        """Return the task with the prediction constraints that (num_samples, ...) `labels` imply."""
        return self

    def fit_calibration(
        self, logits: np.ndarray, labels: np.ndarray, calibration: Calibration
    ) -> tuple[Self, Calibration]:
        """Return the task and `calibration`, fitted to held-out (num_samples, num_classes) `logits`."""
        return self, calibration

    def predict(self, logits: np.ndarray, calibration: Calibration) -> Predictions:
        """Return the calibrated outputs and predicted labels for (num_samples, num_classes) `logits`."""
        return self.predict_uncalibrated(logits)

    @abstractmethod
    def predict_uncalibrated(self, logits: np.ndarray) -> Predictions:
        """Return `predict` of (num_samples, num_classes) `logits`, without calibration or thresholds."""

    def get_logit_transform(self, calibration: Calibration) -> tuple[Any, Any]:
        """Return the scale and the shift that calibrate logits, each a scalar or one value per class."""
        return 1 / calibration.temperature, 0.0

    @abstractmethod
    def apply_decision_rule(
        self, probabilities: np.ndarray, calibration: Calibration | None = None
    ) -> np.ndarray:
        """Return the (num_samples, ...) predicted labels for (num_samples, num_classes) `probabilities`."""

    def list_exclusive_labels(self, classes: Sequence[str]) -> list[list[str]]:
        """Return the pairs of label names that `fit_constraints` found to be mutually exclusive."""
        return []

    def list_fitted_thresholds(self) -> list[float]:
        """Return each class's fitted threshold, or an empty list if the decision rule has none."""
        return []

    def get_decision_parameters(self) -> dict[str, Any]:
        """Return the fitted values, other than thresholds, that an export's decision rule names."""
        return {}

    def get_thresholds(self, calibration: Calibration) -> dict[str, float]:
        """Return the decision threshold by class name, for the classes that are thresholded individually."""
        return {}

    def list_operating_points(self, calibration: Calibration) -> list[OperatingThreshold]:
        """Return the operating points that the decision rule applies."""
        return []

    @abstractmethod
    def list_output_columns(self, classes: Sequence[str]) -> list[str]:
        """Return the table column name of each calibrated output."""

    @abstractmethod
    def format_prediction(self, probabilities: Mapping[str, float], predicted: Any) -> dict[str, Any]:
        """Return one sample's fields of `Prediction`, given its calibrated outputs by name."""

    def measure_errors(self, labels: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Return the (num_samples,) size of each prediction's error, which is 0 if it is correct."""
        return (labels != predicted).astype(float)

    @abstractmethod
    def rank_label_errors(
        self, labels: np.ndarray, probabilities: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (num_samples,) indices, most probable label error first, and their scores in [0, 1]."""

    def select_comparable_classes(self, class_sets: Sequence[set[str]]) -> set[str]:
        """Return the classes on which models with the outputs `class_sets` are compared."""
        return set.union(*class_sets)

    @abstractmethod
    def measure_agreement(self, first: Predictions, second: Predictions) -> tuple[float, np.ndarray]:
        """Return the fraction of equal predictions, and the (num_samples,) distances between the outputs."""

    def compute_metrics(
        self, labels: np.ndarray, probabilities: np.ndarray, predicted: np.ndarray
    ) -> dict[str, float]:
        """Return an epoch's metrics, including all `metric_names`, from (num_samples, ...) arrays."""
        estimates = self.estimate_metrics(labels, probabilities, predicted)
        return {key: estimate.value for key, estimate in estimates.items()}

    @abstractmethod
    def estimate_metrics(
        self, labels: np.ndarray, probabilities: np.ndarray, predicted: np.ndarray
    ) -> dict[str, Estimate]:
        """Return each of `metric_names` with the (num_samples,) terms of its confidence interval."""

    @abstractmethod
    def compare_metrics(
        self, labels: np.ndarray, first: Predictions, second: Predictions, groups: np.ndarray | None
    ) -> dict[str, Difference]:
        """Return `first` minus `second` per metric, with paired intervals, on (num_samples, ...) arrays."""

    @abstractmethod
    def compute_losses(
        self, labels: np.ndarray, probabilities: np.ndarray, *, balanced: bool = False
    ) -> np.ndarray:
        """Return the (num_samples,) evaluation losses. If `balanced`, rare labels have a larger weight."""

    @abstractmethod
    def compute_scores(
        self, labels: np.ndarray, probabilities: np.ndarray, classes: Sequence[str], *,
        predicted: np.ndarray, groups: np.ndarray | None, train_labels: np.ndarray | None = None,
        class_mask: np.ndarray | None = None,
    ) -> Any:  # fmt: skip
        """Return all test metrics with their confidence intervals, as a `scores_type`.

        The baseline is fitted to `train_labels`. `class_mask` restricts the macro averages.
        `groups` has shape (num_samples,), `class_mask` (num_classes,), and the rest (num_samples, ...).
        """
