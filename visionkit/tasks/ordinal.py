"""Ordinal classification. Labels and predictions are (num_samples,) class indices, in the classes' order."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

from visionkit.errors import DataError
from visionkit.evaluation import Difference
from visionkit.evaluation.arrays import softmax
from visionkit.evaluation.error_estimates import compare_errors
from visionkit.evaluation.intervals import Estimate
from visionkit.evaluation.ordinal_metrics import OrdinalScores, add_ordinal_scores, estimate_ordinal_metrics
from visionkit.registry import register
from visionkit.tasks.base import Calibration, Predictions
from visionkit.tasks.class_order import resolve_order
from visionkit.tasks.metric_scale import MetricScale
from visionkit.tasks.multiclass import MulticlassTask
from visionkit.utils.schema import declare_stored_keys

# Without a limit, the rule would amplify the noise of a model that has learned nothing.
_MAX_GRADE_SCALE = 3.0


@register("task", "ordinal")
@declare_stored_keys("grade_scale", "grade_shift")
@dataclasses.dataclass(frozen=True)
class OrdinalTask(MulticlassTask):
    """Ordinal classification: each image has one of several ordered classes, such as grades of severity.

    Args:
        grade_scale: The factor of the expected grade in the decision rule.
        grade_shift: The term that is added after that factor.
    """

    grade_scale: float = 1.0
    grade_shift: float = 0.0

    name = "ordinal"
    objective = "visionkit.losses.ordinal:OrdinalObjective"
    report = "visionkit.report.ordinal:OrdinalReport"
    metric_names: ClassVar = {
        "quadratic_kappa": "quadratic weighted kappa",
        "mean_absolute_error": "mean absolute error",
        "accuracy": "accuracy",
        "balanced_accuracy": "balanced accuracy",
    }
    metric_scales: ClassVar = {
        "quadratic_kappa": MetricScale(3),
        "mean_absolute_error": MetricScale(3, is_error=True),
    }
    selection_metric = "quadratic_kappa"
    is_ordered = True
    scores_type = OrdinalScores

    def encode_labels(self, labels: Any, classes: Sequence[str] | None) -> tuple[list[str], np.ndarray]:
        names, indices = super().encode_labels(labels, classes)
        if classes is None:
            return super().encode_labels(self.format_labels(indices, names), resolve_order(names, None))
        return names, indices

    def predict_uncalibrated(self, logits: np.ndarray) -> Predictions:
        probabilities = softmax(logits)
        return probabilities, self.apply_decision_rule(probabilities)

    def decode_ridge_outputs(self, outputs: np.ndarray) -> Predictions:
        return softmax(outputs), self.apply_decision_rule(outputs)  # each row of `outputs` sums to 1

    def fit_calibration(
        self, logits: np.ndarray, labels: np.ndarray, calibration: Calibration
    ) -> tuple[Self, Calibration]:
        """Also give the expected grades the mean and the variance of `labels`, which maximizes kappa.

        The expected grades of an uncertain model are near their mean, so rounding them alone would seldom
        predict the lowest or the highest class.
        """
        _, calibration = super().fit_calibration(logits, labels, calibration)
        expected_grades = self.compute_probabilities(logits, calibration) @ np.arange(logits.shape[1])
        scale = float(np.clip(labels.std() / (expected_grades.std() + 1e-9), 1, _MAX_GRADE_SCALE))
        shift = float(labels.mean() - scale * expected_grades.mean())
        return dataclasses.replace(self, grade_scale=scale, grade_shift=shift), calibration

    def apply_decision_rule(
        self, probabilities: np.ndarray, calibration: Calibration | None = None
    ) -> np.ndarray:
        """Return the (num_samples,) classes nearest to the scaled and shifted expected grade.

        That value is clipped between the expected grade and the most probable class, so a confident
        prediction stays. With an operating point, only the classes on the side of its threshold are eligible.
        """
        grades = np.arange(probabilities.shape[1])
        expected_grades = probabilities @ grades
        bounds = np.sort([expected_grades, probabilities.argmax(axis=1)], axis=0)
        adjusted_grades = np.clip(self.grade_scale * expected_grades + self.grade_shift, *bounds)
        distances = np.abs(adjusted_grades[:, None] - grades)
        if calibration and calibration.operating_point:
            positive_mask = np.isin(calibration.classes, calibration.operating_point.positive)
            is_positive = positive_mask[super().apply_decision_rule(probabilities, calibration)]
            distances[is_positive[:, None] != positive_mask] = np.inf
        return distances.argmin(axis=1)

    def get_decision_parameters(self) -> dict[str, Any]:
        return {"grade_scale": self.grade_scale, "grade_shift": self.grade_shift}

    def estimate_metrics(
        self, labels: np.ndarray, probabilities: np.ndarray, predicted: np.ndarray
    ) -> dict[str, Estimate]:
        estimates = super().estimate_metrics(labels, probabilities, predicted)
        estimates |= estimate_ordinal_metrics(labels, predicted)
        return {key: estimates[key] for key in self.metric_names}

    def compute_metrics(
        self, labels: np.ndarray, probabilities: np.ndarray, predicted: np.ndarray
    ) -> dict[str, float]:
        metrics = {
            key: estimate.value for key, estimate in estimate_ordinal_metrics(labels, predicted).items()
        }
        return metrics | super().compute_metrics(labels, probabilities, predicted)

    def compare_metrics(
        self, labels: np.ndarray, first: Predictions, second: Predictions, groups: np.ndarray | None
    ) -> dict[str, Difference]:
        first_errors, second_errors = (
            estimate_ordinal_metrics(labels, predicted) for _, predicted in (first, second)
        )
        differences = super().compare_metrics(labels, first, second, groups)
        differences |= {
            key: compare_errors(first_errors[key], second_errors[key], groups) for key in first_errors
        }
        return {key: differences[key] for key in self.metric_names}

    def compute_scores(
        self, labels: np.ndarray, probabilities: np.ndarray, classes: Sequence[str], *,
        predicted: np.ndarray, groups: np.ndarray | None, train_labels: np.ndarray | None = None,
        class_mask: np.ndarray | None = None,
    ) -> OrdinalScores:  # fmt: skip
        scores = super().compute_scores(
            labels, probabilities, classes,
            predicted=predicted, groups=groups, train_labels=train_labels, class_mask=class_mask,
        )  # fmt: skip
        return add_ordinal_scores(scores, labels, predicted, groups)

    def select_comparable_classes(self, class_sets: Sequence[set[str]]) -> set[str]:
        if partial_classes := set.union(*class_sets) - set.intersection(*class_sets):
            raise DataError(
                f"Ordinal runs must have the same classes, but only some have {min(partial_classes)!r}."
            )
        return class_sets[0]
