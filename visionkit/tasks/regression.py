"""Regression. Labels and predictions are floats of shape (num_samples,), and the model has one output."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from visionkit.errors import DataError
from visionkit.evaluation import Difference
from visionkit.evaluation.arrays import UNKNOWN_LABEL
from visionkit.evaluation.blending import Blend, fit_regression_blend
from visionkit.evaluation.error_estimates import compare_errors
from visionkit.evaluation.intervals import Estimate
from visionkit.evaluation.regression_metrics import (
    TARGET_COVERAGE,
    RegressionScores,
    compute_conformal_margin,
    estimate_regression_metrics,
    score_regression,
)
from visionkit.registry import register
from visionkit.tasks.base import Calibration, Predictions, Task
from visionkit.tasks.metric_scale import MetricScale
from visionkit.tasks.numeric_labels import bin_by_quartile, format_number, parse_number, stratify_values
from visionkit.utils.schema import declare_stored_keys

DEFAULT_TARGET_NAME = "value"
# Predictions are rounded to this many digits of `scale`, below which they are float32 rounding error.
_SIGNIFICANT_DIGITS = 6
# Two predictions agree if they differ by at most this fraction of `margin`.
_AGREEMENT_TOLERANCE = 0.1


@register("task", "regression")
@declare_stored_keys("mean", "scale", "margin")
@dataclass(frozen=True)
class RegressionTask(Task):
    """Regression: each image has a number, which is predicted with a 90% prediction interval.

    The calibrated outputs have shape (num_samples, 3): the value and the two bounds of its interval.

    Args:
        mean: The value is `mean + scale * logit`, so that the network learns standardized targets.
        scale: The standard deviation of the training labels.
        margin: Half the width of the prediction interval, or None if the model has none.
    """

    mean: float = 0.0
    scale: float = 1.0
    margin: float | None = None

    name = "regression"
    objective = "visionkit.losses.regression:RegressionObjective"
    report = "visionkit.report.regression:RegressionReport"
    metric_names: ClassVar = {"mean_absolute_error": "mean absolute error", "r2": "R²"}
    metric_scales: ClassVar = {"mean_absolute_error": MetricScale(is_error=True), "r2": MetricScale(3)}
    selection_metric = "r2"
    history_metric = "mean_absolute_error"
    default_classes = (DEFAULT_TARGET_NAME,)
    scores_type = RegressionScores
    label_column = "label"
    prediction_fields = ("value", "interval")

    def encode_labels(self, labels: Any, classes: Sequence[str] | None) -> tuple[list[str], np.ndarray]:
        items = np.asarray(labels, object)
        if items.size != len(items):
            raise DataError(f"Regression `labels` must have one number per image; got shape {items.shape}.")
        values = [parse_number(str(item)) for item in items.flat]
        if None in values:
            index = values.index(None)
            raise DataError(
                f"Regression `labels` must be finite numbers; got {items.flat[index]!r} for image {index}."
            )
        return [classes[0] if classes and len(classes) == 1 else DEFAULT_TARGET_NAME], np.array(values, float)

    def format_labels(self, labels: np.ndarray, classes: Sequence[str]) -> list[str]:
        return [*map(format_number, labels.tolist())]

    def validate_labels(self, labels: np.ndarray, output_count: int) -> None:
        if output_count != 1:
            raise DataError(
                f"Regression requires a model with 1 output; got {output_count}. Use num_classes=1."
            )

    def compute_strata(self, labels: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        return stratify_values(labels, np.arange(len(labels)) if groups is None else groups)

    def discretize_labels(
        self, labels: np.ndarray, reference_labels: np.ndarray
    ) -> tuple[list[str], np.ndarray]:
        return bin_by_quartile(labels, reference_labels)

    def find_present_labels(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(len(labels)), np.zeros(len(labels), np.int64)

    def fit_label_scale(self, labels: np.ndarray) -> Self:
        return type(self)(float(labels.mean()), float(labels.std()) or 1.0)

    def reset_calibration(self) -> Self:
        return dataclasses.replace(self, margin=None)

    def to_targets(self, labels: np.ndarray) -> np.ndarray:
        """Return the (num_samples, 1) standardized `labels`."""
        return ((labels[:, None] - self.mean) / self.scale).astype(np.float32)

    def to_labels(self, targets: np.ndarray) -> np.ndarray:
        return self.mean + self.scale * targets[:, 0].astype(float)

    def to_ridge_targets(self, labels: np.ndarray, num_classes: int) -> np.ndarray:
        targets = self.to_targets(labels)
        # `fit_ridge` treats exactly `UNKNOWN_LABEL` as missing.
        return np.where(targets == UNKNOWN_LABEL, np.nextafter(targets, 0), targets)

    def decode_ridge_outputs(self, outputs: np.ndarray) -> Predictions:
        return self.predict_uncalibrated(outputs)

    def fit_blend(self, logits: np.ndarray, labels: np.ndarray, indices: np.ndarray) -> Blend:
        return fit_regression_blend(logits[:, indices, 0], self.to_targets(labels[indices])[:, 0])

    def fit_calibration(
        self, logits: np.ndarray, labels: np.ndarray, calibration: Calibration
    ) -> tuple[Self, Calibration]:
        return dataclasses.replace(
            self, margin=compute_conformal_margin(labels, self.to_labels(logits))
        ), calibration

    def get_logit_transform(self, calibration: Calibration) -> tuple[Any, Any]:
        return self.scale, self.mean

    def predict(self, logits: np.ndarray, calibration: Calibration) -> Predictions:
        margin = math.inf if self.margin is None else self.margin
        outputs = self.to_labels(logits)[:, None] + [0, -margin, margin]
        outputs = outputs.round(_SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(self.scale)))
        return outputs, outputs[:, 0]

    def predict_uncalibrated(self, logits: np.ndarray) -> Predictions:
        """Return the values for (num_samples, 1) `logits`, in that shape and in shape (num_samples,)."""
        values = self.to_labels(logits)
        return values[:, None], values

    def get_decision_parameters(self) -> dict[str, Any]:
        return {"margin": self.margin}

    def apply_decision_rule(
        self, probabilities: np.ndarray, calibration: Calibration | None = None
    ) -> np.ndarray:
        return probabilities[:, 0]

    def list_output_columns(self, classes: Sequence[str]) -> list[str]:
        return ["predicted", "interval_low", "interval_high"]

    def format_prediction(self, probabilities: Mapping[str, float], predicted: Any) -> dict[str, Any]:
        _, low, high = probabilities.values()
        return {
            "value": predicted,
            "interval": None if self.margin is None else (low, high),
            "probabilities": {},
        }

    def measure_agreement(self, first: Predictions, second: Predictions) -> tuple[float, np.ndarray]:
        distances = np.nan_to_num(np.abs(first[1] - second[1]) / (self.margin or self.scale), nan=1.0)
        return float(np.mean(distances <= _AGREEMENT_TOLERANCE)), distances

    def measure_errors(self, labels: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return np.abs(labels - predicted)

    def rank_label_errors(
        self, labels: np.ndarray, probabilities: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rank by absolute error. The score is 0.5 at twice the error that 90% of the samples stay within."""
        errors = self.measure_errors(labels, probabilities[:, 0])
        order = np.argsort(-errors, kind="stable")
        return order, errors[order] / (errors[order] + (2 * np.quantile(errors, TARGET_COVERAGE) or 1.0))

    def estimate_metrics(
        self, labels: np.ndarray, probabilities: np.ndarray, predicted: np.ndarray
    ) -> dict[str, Estimate]:
        return {**estimate_regression_metrics(labels, predicted)}

    def compare_metrics(
        self, labels: np.ndarray, first: Predictions, second: Predictions, groups: np.ndarray | None
    ) -> dict[str, Difference]:
        first_errors, second_errors = (
            estimate_regression_metrics(labels, values) for _, values in (first, second)
        )
        return {key: compare_errors(first_errors[key], second_errors[key], groups) for key in first_errors}

    def compute_losses(
        self, labels: np.ndarray, probabilities: np.ndarray, *, balanced: bool = False
    ) -> np.ndarray:
        """Return the (num_samples,) absolute errors, in standard deviations of the training labels."""
        return self.measure_errors(labels, probabilities[:, 0]) / self.scale

    def compute_scores(
        self, labels: np.ndarray, probabilities: np.ndarray, classes: Sequence[str], *,
        predicted: np.ndarray, groups: np.ndarray | None, train_labels: np.ndarray | None = None,
        class_mask: np.ndarray | None = None,
    ) -> RegressionScores:  # fmt: skip
        median = float(np.median(labels if train_labels is None else train_labels))
        return score_regression(labels, probabilities, classes[0], groups, median)
