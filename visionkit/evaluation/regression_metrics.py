"""Regression metrics with confidence intervals, and conformal prediction intervals."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from visionkit.evaluation.arrays import Floats, encode_groups
from visionkit.evaluation.error_estimates import ErrorEstimate, estimate_mean_absolute_error, estimate_r2
from visionkit.evaluation.intervals import Estimate, Interval, estimate_proportion
from visionkit.evaluation.multiclass_metrics import ClassScores, StoredScores
from visionkit.utils.schema import declare_stored_keys

TARGET_COVERAGE = 0.9


@declare_stored_keys(
    "n", "n_groups", "mean_absolute_error", "r2", "loss", "coverage", "interval_width", "baseline",
    "intervals", "classes",
)  # fmt: skip
@dataclass(frozen=True)
class RegressionScores(StoredScores):
    """Regression metrics on `n` images from `n_groups` independent groups.

    Attributes:
        loss: The mean squared error.
        coverage: The fraction of the labels inside their prediction intervals, or None without intervals.
        interval_width: The mean width of the prediction intervals.
        baseline: The metrics of always predicting the median, which is under the key `value`.
        intervals: The 95% confidence intervals of `mean_absolute_error`, `r2` and `coverage`.
        classes: A list with the name of the predicted quantity.
    """

    n: int
    n_groups: int
    mean_absolute_error: float
    r2: float
    loss: float
    coverage: float | None
    interval_width: float | None
    baseline: Mapping[str, float]
    intervals: Mapping[str, Interval]
    classes: list[str]

    @property
    def per_class(self) -> Mapping[str, ClassScores]:
        return {}


def compute_conformal_margin(labels: Floats, predicted: Floats) -> float | None:
    """Return the error bound with `TARGET_COVERAGE`, from held-out (num_samples,) arrays; None if too few."""
    rank = math.ceil(round((len(labels) + 1) * TARGET_COVERAGE, 9))
    return float(np.sort(np.abs(labels - predicted))[rank - 1]) if rank <= len(labels) else None


def estimate_regression_metrics(labels: Floats, predicted: Floats) -> dict[str, ErrorEstimate]:
    """Estimate `mean_absolute_error` and `r2` from (num_samples,) values."""
    return {
        "mean_absolute_error": estimate_mean_absolute_error(labels, predicted),
        "r2": estimate_r2(labels, predicted),
    }


def score_regression(
    labels: Floats, outputs: Floats, name: str, groups: ArrayLike | None, median: float
) -> RegressionScores:
    """Score (num_samples, 3) `outputs`, each a value and its interval, against (num_samples,) `labels`."""
    predicted, low, high = outputs.T
    group_indices = encode_groups(groups, len(labels))
    estimates: dict[str, Estimate] = {**estimate_regression_metrics(labels, predicted)}
    coverage = estimate_proportion((low <= labels) & (labels <= high), np.isfinite(low))
    if coverage:
        estimates["coverage"] = coverage
    baseline_estimates = estimate_regression_metrics(labels, np.full(len(labels), median))
    return RegressionScores(
        n=len(labels),
        n_groups=int(group_indices.max()) + 1,
        mean_absolute_error=estimates["mean_absolute_error"].value,
        r2=estimates["r2"].value,
        loss=float(np.square(labels - predicted).mean()),
        coverage=coverage.value if coverage else None,
        interval_width=float((high - low).mean(where=np.isfinite(low))) if coverage else None,
        baseline={"value": median} | {key: estimate.value for key, estimate in baseline_estimates.items()},
        intervals={key: estimate.compute_interval(group_indices) for key, estimate in estimates.items()},
        classes=[name],
    )
