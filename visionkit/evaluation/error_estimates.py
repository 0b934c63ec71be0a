"""Metrics that measure the size of errors, with cluster-robust 95% confidence intervals.

Errors are non-negative and right-skewed, so their interval is the gamma interval of Fay and Feuer (1997).
Like the Agresti-Coull interval of a proportion, it has nonzero width at a perfect score.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from visionkit.evaluation.arrays import Floats, Indices, encode_groups
from visionkit.evaluation.comparison import Difference
from visionkit.evaluation.intervals import SMALL_SAMPLE_CORRECTION, Z_CRITICAL, Estimate, Interval


@dataclass(frozen=True)
class ErrorEstimate(Estimate):
    """An estimate of a non-negative error, or of 1 minus that error.

    Attributes:
        min_step: The error that the smallest possible mistake on one sample adds.
        is_complement: Whether `value` is 1 minus the error.
    """

    min_step: float = 0.0
    is_complement: bool = False

    def compute_interval(self, groups: Indices) -> Interval:
        error = 1 - self.value if self.is_complement else self.value
        group_influence = np.bincount(groups, self.influence)
        variance = _compute_variance(group_influence)
        # The upper bound allows for one more group with the largest influence.
        step = max(float(np.abs(group_influence).max()), self.min_step * len(groups) / len(group_influence))
        low = _compute_gamma_quantile(error, variance, 0.025)
        high = _compute_gamma_quantile(error + step, variance + step**2, 0.975)
        return Interval(1 - high, 1 - low) if self.is_complement else Interval(low, high)


def estimate_mean_absolute_error(
    labels: np.ndarray, predicted: np.ndarray, min_error: float = 0.0
) -> ErrorEstimate:
    """Estimate the mean absolute error of (num_samples,) arrays. `min_error` is the least nonzero error."""
    errors = np.abs(labels - predicted)
    weights = np.full(len(errors), 1 / len(errors))
    return ErrorEstimate(
        float(errors.mean()), weights * (errors - errors.mean()), weights, min_error / len(errors)
    )


def estimate_quadratic_kappa(labels: np.ndarray, predicted: np.ndarray) -> ErrorEstimate:
    """Estimate Cohen's kappa with quadratic weights, from (num_samples,) class indices."""
    # These terms have the mean and the influence of the squared error of independent predictions.
    chance_errors = (
        (labels - predicted.mean()) ** 2
        + (predicted - labels.mean()) ** 2
        - (labels.mean() - predicted.mean()) ** 2
    )
    return _estimate_error_reduction(np.square(labels - predicted), chance_errors, min_error=1.0)


def estimate_r2(labels: Floats, predicted: Floats) -> ErrorEstimate:
    """Estimate the coefficient of determination from (num_samples,) values."""
    chance_errors = np.square(labels - labels.mean()) if np.ptp(labels) else np.zeros_like(labels)
    return _estimate_error_reduction(np.square(labels - predicted), chance_errors, min_error=0.0)


def _estimate_error_reduction(errors: Floats, chance_errors: Floats, min_error: float) -> ErrorEstimate:
    """Estimate 1 - mean(errors) / mean(chance_errors), or 0 if that is undefined. Both are (num_samples,)."""
    weights = np.full(len(errors), 1 / len(errors))
    if (chance_total := float(chance_errors.sum())) <= 0:
        return ErrorEstimate(0.0, np.zeros_like(weights), weights, is_complement=True)
    ratio = float(errors.sum()) / chance_total
    influence = (ratio * chance_errors - errors) / chance_total
    return ErrorEstimate(1 - ratio, influence, weights, min_error / chance_total, is_complement=True)


def compare_errors(first: ErrorEstimate, second: ErrorEstimate, groups: ArrayLike | None) -> Difference:
    """Compute `first - second` on the same samples, given their (num_samples,) `groups`."""
    group_indices = encode_groups(groups, len(first.influence))
    variance = _compute_variance(np.bincount(group_indices, first.influence - second.influence))
    # One more disagreement per direction gives identical predictions a nonzero margin.
    margin = Z_CRITICAL * math.sqrt(variance + 2 * first.min_step**2)
    difference = first.value - second.value
    return Difference(difference, difference - margin, difference + margin)


def _compute_variance(group_influence: np.ndarray) -> float:
    """Return the variance of a metric, given the (num_groups,) sums of its influence."""
    correction = 1 + SMALL_SAMPLE_CORRECTION / max(len(group_influence) - 1, 1)
    return correction * float(np.square(group_influence).sum())


def _compute_gamma_quantile(mean: float, variance: float, probability: float) -> float:
    from scipy.special import gammaincinv

    if mean <= 0 or variance <= 0:
        return mean
    return float(gammaincinv(mean**2 / variance, probability)) * variance / mean
