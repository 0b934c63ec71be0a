"""Multi-class classification. Labels and predictions are class indices of shape (num_samples,)."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from visionkit import evaluation
from visionkit.errors import DataError
from visionkit.evaluation import Difference, Scores
from visionkit.evaluation.arrays import softmax
from visionkit.evaluation.basic_metrics import estimate_multiclass_metrics
from visionkit.evaluation.blending import Blend, fit_multiclass_blend
from visionkit.evaluation.intervals import Estimate
from visionkit.images import natural_key
from visionkit.registry import register
from visionkit.tasks.base import Calibration, OperatingThreshold, Predictions
from visionkit.tasks.classification import ClassificationTask, is_missing, require_known_labels
from visionkit.tasks.label_parsing import is_one_hot

_MIN_PROBABILITY = 1e-12


@register("task", "single")
class MulticlassTask(ClassificationTask):
    """Multi-class classification: each image has exactly one class."""

    name = "single"
    objective = "visionkit.losses.multiclass:MulticlassObjective"
    report = "visionkit.report.multiclass:MulticlassReport"
    metric_names: ClassVar = {
        "accuracy": "accuracy",
        "balanced_accuracy": "balanced accuracy",
        "macro_f1": "macro F1",
    }
    selection_metric = "macro_f1"
    macro_metrics = ("balanced_accuracy", "macro_f1")
    min_class_count = 2
    scores_type: ClassVar[type[Scores]] = Scores
    label_column = "label"
    prediction_fields = ("label", "confidence")

    def encode_labels(self, labels: Any, classes: Sequence[str] | None) -> tuple[list[str], np.ndarray]:
        array = np.asarray(labels)
        if array.size != len(labels):
            if not (array.ndim == 2 and is_one_hot(array)):
                raise DataError(f"Multi-class `labels` must be 1-D or one-hot; got shape {array.shape}.")
            classes = classes or [*map(str, range(array.shape[1]))]
            array = array.argmax(axis=1)
        values = [
            int(item) if isinstance(item, float) and item.is_integer() else item
            for item in array.ravel().tolist()
        ]
        if missing_indices := [index for index, value in enumerate(values) if is_missing(value)]:
            raise DataError(
                f"Image {missing_indices[0]} has no label: "
                f"`labels[{missing_indices[0]}]` is {values[missing_indices[0]]}."
            )
        names = sorted(map(str, set(values)), key=natural_key) if classes is None else [*map(str, classes)]
        are_indices = classes is not None and all(isinstance(value, int) for value in values)
        class_indices = {str(index) if are_indices else name: index for index, name in enumerate(names)}
        require_known_labels({str(value) for value in values} - class_indices.keys(), names)
        return names, np.array([class_indices[str(value)] for value in values], np.int64)

    def format_labels(self, labels: np.ndarray, classes: Sequence[str]) -> list[str]:
        return [classes[label] for label in labels.tolist()]

    def to_label_matrix(self, labels: np.ndarray, num_classes: int) -> np.ndarray:
        return (labels[:, None] == np.arange(num_classes)).view(np.int8)

    def from_label_matrix(self, label_matrix: np.ndarray) -> np.ndarray:
        return label_matrix.argmax(axis=1)

    def compute_sample_weights(self, labels: np.ndarray) -> np.ndarray:
        weights = np.bincount(labels)[labels] ** -0.5
        return weights / weights.mean()

    def predict_uncalibrated(self, logits: np.ndarray) -> Predictions:
        return softmax(logits), logits.argmax(axis=1)

    def normalize_logits(self, logits: np.ndarray) -> np.ndarray:
        return np.log(softmax(logits) + _MIN_PROBABILITY)

    def fit_blend(self, logits: np.ndarray, labels: np.ndarray, indices: np.ndarray) -> Blend:
        return fit_multiclass_blend(logits, labels, indices, self.compute_sample_weights(labels))

    def fit_calibration(
        self, logits: np.ndarray, labels: np.ndarray, calibration: Calibration
    ) -> tuple[Self, Calibration]:
        return self, dataclasses.replace(calibration, temperature=evaluation.fit_temperature(logits, labels))

    def add_operating_point(
        self, point: OperatingThreshold, calibration: Calibration
    ) -> tuple[Self, Calibration]:
        return self, dataclasses.replace(calibration, operating_point=point)

    def list_operating_points(self, calibration: Calibration) -> list[OperatingThreshold]:
        return [calibration.operating_point] if calibration.operating_point else []

    def get_thresholds(self, calibration: Calibration) -> dict[str, float]:
        point = calibration.operating_point
        return {point.positive[0]: point.threshold} if point and len(point.positive) == 1 else {}

    def compute_probabilities(self, logits: np.ndarray, calibration: Calibration) -> np.ndarray:
        return softmax(logits, calibration.temperature)

    def apply_decision_rule(
        self, probabilities: np.ndarray, calibration: Calibration | None = None
    ) -> np.ndarray:
        if calibration is None or (point := calibration.operating_point) is None:
            return probabilities.argmax(axis=1)
        positive_mask = np.isin(calibration.classes, point.positive)
        is_positive = probabilities[:, positive_mask].sum(axis=1) >= point.threshold
        return np.where(is_positive[:, None] == positive_mask, probabilities, -1.0).argmax(axis=1)

    def format_prediction(self, probabilities: Mapping[str, float], predicted: Any) -> dict[str, Any]:
        label = list(probabilities)[predicted]
        return {"label": label, "confidence": probabilities[label]}

    def measure_agreement(self, first: Predictions, second: Predictions) -> tuple[float, np.ndarray]:
        differences = np.nan_to_num(np.abs(first[0] - second[0]), nan=1.0)
        mismatch_mask = first[1] != second[1]
        return 1 - float(mismatch_mask.sum() / max(len(mismatch_mask), 1)), differences.sum(axis=1) / 2

    def compute_confidence(self, probabilities: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return probabilities[np.arange(len(predicted)), predicted]

    def is_correct(self, labels: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return labels == predicted

    def estimate_metrics(
        self, labels: np.ndarray, probabilities: np.ndarray, predicted: np.ndarray
    ) -> dict[str, Estimate]:
        return estimate_multiclass_metrics(labels, predicted, probabilities.shape[1])

    def compute_metrics(
        self, labels: np.ndarray, probabilities: np.ndarray, predicted: np.ndarray
    ) -> dict[str, float]:
        return evaluation.quick_scores(labels, predicted, probabilities.shape[1])

    def compare_metrics(
        self, labels: np.ndarray, first: Predictions, second: Predictions, groups: np.ndarray | None
    ) -> dict[str, Difference]:
        return evaluation.paired_difference(labels, first[1], second[1], first[0].shape[1], groups)

    def compute_losses(
        self, labels: np.ndarray, probabilities: np.ndarray, *, balanced: bool = False
    ) -> np.ndarray:
        likelihoods = probabilities[np.arange(len(labels)), labels]
        if balanced:
            weights = np.bincount(labels)[labels] ** -0.5
            return -np.log(likelihoods + 1e-6) * weights / weights.mean()
        return -np.log(likelihoods + 1e-12)

    def compute_scores(
        self, labels: np.ndarray, probabilities: np.ndarray, classes: Sequence[str], *,
        predicted: np.ndarray, groups: np.ndarray | None, train_labels: np.ndarray | None = None,
        class_mask: np.ndarray | None = None,
    ) -> Scores:  # fmt: skip
        majority_class = None if train_labels is None else int(np.bincount(train_labels).argmax())
        return evaluation.score(
            labels,
            probabilities,
            classes,
            predicted=predicted,
            groups=groups,
            majority_class=majority_class,
            class_mask=class_mask,
        )

    def rank_label_errors(
        self, labels: np.ndarray, probabilities: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return evaluation.rank_label_errors(labels, probabilities)
