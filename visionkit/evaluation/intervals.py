"""Cluster-robust 95% confidence intervals, for samples that are correlated within groups.

An `Estimate` stores each sample's influence: the derivative of the metric with respect to its weight. The
influences, summed within groups, give the variance. That determines the effective sample size of an
Agresti-Coull interval, which lies in [0, 1] and, unlike a bootstrap, has nonzero width at a perfect score.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from visionkit.evaluation.arrays import Floats, Indices, Mask

Z_CRITICAL = 1.959964
# A variance estimated from G groups needs the factor G / (G - 1), and Student's t instead of `Z_CRITICAL`.
# To first order, both corrections multiply the variance by 1 + SMALL_SAMPLE_CORRECTION / (G - 1).
SMALL_SAMPLE_CORRECTION = 1 + (Z_CRITICAL**2 + 1) / 2
# The minimum assumed size of a cluster of disagreements, as a fraction of the samples. Identical predictions
# on a few large groups get a margin of 3.5 percentage points; a larger fraction widens the interval.
MIN_DISAGREEMENT_FRACTION = 1 / 80


class Interval(NamedTuple):
    """The bounds of a 95% confidence interval."""

    low: float
    high: float


@dataclass(frozen=True)
class Estimate:
    """A metric value with the per-sample terms of its confidence interval.

    Attributes:
        value: The point estimate.
        influence: The derivative of `value` with respect to each sample's weight, shape (num_samples,).
        weights: Each sample's weight in the metric, shape (num_samples,). `1 / sum(weights**2)` is the
            upper bound of the effective sample size.
    """

    value: float
    influence: Floats
    weights: Floats

    def compute_interval(self, groups: Indices) -> Interval:
        """Compute the confidence interval, given (num_samples,) group indices."""
        return compute_interval(self, groups)


def estimate_proportion(success_mask: Mask, sample_mask: Mask) -> Estimate | None:
    """Estimate the mean of `success_mask` in `sample_mask`, both (num_samples,); None for no samples."""
    sample_count = np.count_nonzero(sample_mask)
    if sample_count == 0:
        return None
    proportion = np.count_nonzero(success_mask & sample_mask) / sample_count
    weights = sample_mask / sample_count
    return Estimate(float(proportion), weights * (success_mask - proportion), weights)


def expand_estimate(estimate: Estimate | None, row_mask: Mask) -> Estimate | None:
    """Expand `estimate` from the rows in (num_samples,) `row_mask` to all, with zero influence elsewhere."""
    if estimate is None:
        return None
    influence, weights = np.zeros((2, len(row_mask)))
    influence[row_mask] = estimate.influence
    weights[row_mask] = estimate.weights
    return Estimate(estimate.value, influence, weights)


def average_estimates(estimates: Iterable[Estimate | None], sample_count: int) -> Estimate:
    """Average the non-None `estimates`; 0 if there are none. The weights assume independent estimates."""
    estimate_count = 0
    value_sum = 0.0
    influence, squared_weights = np.zeros((2, sample_count))
    for estimate in filter(None, estimates):
        estimate_count += 1
        value_sum += estimate.value
        influence += estimate.influence
        squared_weights += np.square(estimate.weights)
    if not estimate_count:
        return Estimate(0.0, influence, np.full(sample_count, 1 / sample_count))
    return Estimate(
        value_sum / estimate_count, influence / estimate_count, np.sqrt(squared_weights) / estimate_count
    )


def compute_interval(estimate: Estimate, groups: Indices) -> Interval:
    """Compute the confidence interval of a metric in [0, 1], given (num_samples,) group indices."""
    sample_count, group_count = _compute_effective_sizes(estimate.weights, groups)
    variance = float(np.square(np.bincount(groups, estimate.influence)).sum())
    variance *= 1 + SMALL_SAMPLE_CORRECTION * (1 - group_count / sample_count) / max(group_count - 1, 1)
    # With few errors, the within-group correlation is imprecise. A pseudo-count of half a misclassified group
    # shrinks `effective_size` towards `group_count`, which it equals when there are no errors.
    pseudo_rate = 0.5 / group_count
    effective_size = (estimate.value * (1 - estimate.value) + pseudo_rate) / (
        variance + pseudo_rate / group_count
    )
    effective_size = min(effective_size, sample_count)
    center = (estimate.value * effective_size + Z_CRITICAL**2 / 2) / (effective_size + Z_CRITICAL**2)
    margin = Z_CRITICAL * math.sqrt(center * (1 - center) / (effective_size + Z_CRITICAL**2))
    return Interval(max(0.0, center - margin), min(1.0, center + margin))


def compute_difference_interval(
    first: Estimate, second: Estimate, correct_mask: Mask, groups: Indices, strata: Indices
) -> Interval:
    """Compute the paired confidence interval of `first - second`.

    Args:
        first: The first model's metric.
        second: The second model's metric, on the same samples.
        correct_mask: Whether each model's prediction is correct, shape (2, num_samples).
        groups: Group indices, shape (num_samples,).
        strata: The stratum in which each sample is averaged (its class, or all 0), shape (num_samples,).
    """
    from scipy.special import stdtrit

    sample_count, group_count = _compute_effective_sizes(first.weights, groups)
    influence = (first.influence - second.influence) / np.sqrt(_compute_leverage_complement(groups, strata))
    variance = np.square(np.bincount(groups, influence)).sum()
    t_critical = stdtrit(max(group_count - 1, 1), 0.975)
    # Add one pseudo-cluster of disagreements per direction, so that `margin` > 0 for identical predictions.
    # `cluster_fraction` is one group if there are many groups, and otherwise follows the design effect.
    observed_fraction = _estimate_design_effect(correct_mask, groups) / sample_count
    min_fraction = max(1 / sample_count, MIN_DISAGREEMENT_FRACTION)
    cluster_fraction = min(max(observed_fraction, min_fraction), 1 / group_count)
    margin = math.sqrt(t_critical**2 * variance + 2 * (Z_CRITICAL * cluster_fraction) ** 2)
    difference = first.value - second.value
    return Interval(max(-1.0, difference - margin), min(1.0, difference + margin))


def _estimate_design_effect(correct_mask: Mask, groups: Indices) -> float:
    """Return the larger of the design effects of the models' disagreements and of their errors.

    Errors are more frequent than disagreements, and show whether a group's images are near-duplicates.
    `correct_mask` has shape (2, num_samples), and `groups` (num_samples,).
    """
    if correct_mask.all():
        return math.inf
    differences = correct_mask[0].astype(np.intp) - correct_mask[1]
    residuals = correct_mask.mean(axis=0) - correct_mask.mean()
    return max(
        float(np.square(np.bincount(groups, values)).sum() / max(np.square(values).sum(), 1e-9))
        for values in (differences, residuals)
    )


def _compute_leverage_complement(groups: Indices, strata: Indices) -> Floats:
    """Return the (num_samples,) fraction of each sample's stratum that is in other groups, or 1 if none.

    A group contributes to its stratum's mean, which multiplies the group's residual variance by this factor.
    """
    pair_ids = groups * (strata.max() + 1) + strata
    _, pair_indices, pair_counts = np.unique(pair_ids, return_inverse=True, return_counts=True)
    complement = 1 - pair_counts[pair_indices] / np.bincount(strata)[strata]
    return np.where(complement > 0, complement, 1.0)


def _compute_effective_sizes(weights: Floats, groups: Indices) -> tuple[float, float]:
    """Return the effective sizes at within-group correlation 0 and 1, from (num_samples,) arrays."""
    return float(1 / np.square(weights).sum()), float(1 / np.square(np.bincount(groups, weights)).sum())
