"""Anomaly detection. Labels and predictions have shape (num_samples,): 0 is normal, and 1 is anomalous."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from visionkit.errors import OptionError
from visionkit.evaluation import Difference
from visionkit.evaluation.anomaly_metrics import (
    ANOMALY_CLASSES,
    AnomalyScores,
    estimate_anomaly_metrics,
    score_anomalies,
)
from visionkit.evaluation.blending import Blend
from visionkit.evaluation.comparison import compare_estimates
from visionkit.evaluation.intervals import Estimate
from visionkit.registry import register
from visionkit.tasks.base import Calibration, Predictions, Task
from visionkit.tasks.metric_scale import MetricScale
from visionkit.tasks.multiclass import MulticlassTask
from visionkit.tasks.normal_classes import infer_normal_classes
from visionkit.utils.schema import declare_stored_keys

# The table column that keeps each image's class, such as the type of its defect.
SOURCE_CLASS_COLUMN = "source_class"
# The typical range of normal scores. A small shift within it changes the false alarm rate.
_SCORE_RANGE = 0.2
_MULTICLASS_TASK = MulticlassTask()
_NO_HEAD_MESSAGE = "The task 'anomaly' trains on one class, so it cannot fit a classifier's head."


@register("task", "anomaly")
@declare_stored_keys("normal")
@dataclass(frozen=True)
class AnomalyTask(Task):
    """Anomaly detection: a model of normal images alone scores how unusual an image is.

    The model's two logits are 1, which is the threshold, and the anomaly score. Its weights contain that
    scale, so there is no calibration. The outputs have shape (num_samples, 1), and are the scores.

    Args:
        normal_classes: The names that the normal images had in the training data.
    """

    normal_classes: list[str] = field(default_factory=list)

    name = "anomaly"
    objective = "visionkit.losses.multiclass:MulticlassObjective"
    planner = "visionkit.search.anomaly_plan:AnomalyPlanner"
    report = "visionkit.report.anomaly:AnomalyReport"
    metric_names: ClassVar = {
        "roc_auc": "ROC AUC",
        "sensitivity": "sensitivity",
        "false_alarm_rate": "false alarm rate",
    }
    metric_scales: ClassVar = {"roc_auc": MetricScale(3)}
    selection_metric = "false_alarm_rate"
    is_supervised = False
    test_only_classes = (1,)
    default_classes = ANOMALY_CLASSES
    scores_type = AnomalyScores
    label_column = "label"
    prediction_fields = ("label", "anomaly_score")

    def encode_labels(self, labels: Any, classes: Sequence[str] | None) -> tuple[list[str], np.ndarray]:
        has_names = any(isinstance(label, str) for label in labels)
        names, indices = _MULTICLASS_TASK.encode_labels(labels, None if has_names else classes)
        is_anomalous = ~np.isin(names, infer_normal_classes(names, self.normal_classes))
        return list(ANOMALY_CLASSES), is_anomalous[indices].astype(np.int64)

    def format_labels(self, labels: np.ndarray, classes: Sequence[str]) -> list[str]:
        return _MULTICLASS_TASK.format_labels(labels, ANOMALY_CLASSES)

    def is_learnable(self, labels: np.ndarray, num_classes: int) -> bool:
        return True

    def discretize_labels(
        self, labels: np.ndarray, reference_labels: np.ndarray
    ) -> tuple[list[str], np.ndarray]:
        return list(ANOMALY_CLASSES), labels

    def reset_calibration(self) -> Self:
        return self

    def to_ridge_targets(self, labels: np.ndarray, num_classes: int) -> np.ndarray:
        raise OptionError(_NO_HEAD_MESSAGE)

    def decode_ridge_outputs(self, outputs: np.ndarray) -> Predictions:
        raise OptionError(_NO_HEAD_MESSAGE)

    def fit_blend(self, logits: np.ndarray, labels: np.ndarray, indices: np.ndarray) -> Blend:
        raise OptionError(_NO_HEAD_MESSAGE)

    def predict_uncalibrated(self, logits: np.ndarray) -> Predictions:
        scores = logits[:, 1:].astype(float).round(6)
        return scores, self.apply_decision_rule(scores)

    def apply_decision_rule(
        self, probabilities: np.ndarray, calibration: Calibration | None = None
    ) -> np.ndarray:
        return (probabilities[:, 0] > 1).astype(np.int64)

    def list_output_columns(self, classes: Sequence[str]) -> list[str]:
        return ["anomaly_score"]

    def format_prediction(self, probabilities: Mapping[str, float], predicted: Any) -> dict[str, Any]:
        return {"label": ANOMALY_CLASSES[predicted], **probabilities, "probabilities": {}}

    def measure_agreement(self, first: Predictions, second: Predictions) -> tuple[float, np.ndarray]:
        """Return the distances in units of `_SCORE_RANGE`, relative to the score if it exceeds 1."""
        distances = np.abs(first[0] - second[0]) / (_SCORE_RANGE * np.maximum(first[0], 1))
        return float(np.mean(first[1] == second[1])), np.nan_to_num(distances[:, 0], nan=1.0)

    def rank_label_errors(
        self, labels: np.ndarray, probabilities: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rank the normal images by score, 0.5 at the threshold. A missed defect is not a label error."""
        scores = np.where(labels == 0, probabilities[:, 0], 0)
        order = np.argsort(-scores, kind="stable")
        return order, scores[order] / (1 + scores[order])

    def estimate_metrics(
        self, labels: np.ndarray, probabilities: np.ndarray, predicted: np.ndarray
    ) -> dict[str, Estimate]:
        return estimate_anomaly_metrics(labels, probabilities[:, 0], predicted)

    def compare_metrics(
        self, labels: np.ndarray, first: Predictions, second: Predictions, groups: np.ndarray | None
    ) -> dict[str, Difference]:
        estimates = self.estimate_metrics(labels, *first)
        references = self.estimate_metrics(labels, *second)
        correct_mask = np.stack([first[1], second[1]]) == labels
        return {
            key: compare_estimates(estimate, references[key], correct_mask, groups, labels)
            for key, estimate in estimates.items()
        }

    def compute_losses(
        self, labels: np.ndarray, probabilities: np.ndarray, *, balanced: bool = False
    ) -> np.ndarray:
        return self.measure_errors(labels, self.apply_decision_rule(probabilities))

    def compute_scores(
        self, labels: np.ndarray, probabilities: np.ndarray, classes: Sequence[str], *,
        predicted: np.ndarray, groups: np.ndarray | None, train_labels: np.ndarray | None = None,
        class_mask: np.ndarray | None = None,
    ) -> AnomalyScores:  # fmt: skip
        return score_anomalies(labels, probabilities[:, 0], predicted, groups)
