"""Selective prediction: accept confident predictions and defer the others to human review."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from visionkit.evaluation.arrays import Floats, Indices, Mask, encode_groups
from visionkit.evaluation.intervals import Interval, compute_interval, estimate_proportion
from visionkit.utils.schema import declare_stored_keys

# A threshold above the maximum confidence of 1, which defers all predictions to review.
REJECT_ALL_THRESHOLD = 2.0


@declare_stored_keys("n", "share", "accuracy", "interval")
class SelectiveScores(NamedTuple):
    """The count, fraction and accuracy of the predictions that are accepted without review."""

    accepted_count: int
    coverage: float
    accuracy: float | None
    interval: Interval | None


def compute_risk_coverage(confidence: Floats, correct_mask: Mask) -> tuple[Floats, Indices, Indices]:
    """Return the distinct confidences in descending order, and the cumulative prediction and error counts.

    The inputs have shape (num_samples,), and the outputs (num_distinct_confidences,).
    """
    negated_confidences, ranks = np.unique(-confidence, return_inverse=True)
    error_counts = np.cumsum(np.bincount(ranks, ~correct_mask)).astype(np.intp)
    return -negated_confidences, np.cumsum(np.bincount(ranks)), error_counts


def select_review_threshold(
    confidence: Floats, correct_mask: Mask, target_accuracy: float, groups: ArrayLike | None = None
) -> float:
    """Return the lowest confidence threshold that reaches `target_accuracy`, or `REJECT_ALL_THRESHOLD`.

    The arrays are held-out results of shape (num_samples,). To allow for sampling error, one misclassified
    group is added as a pseudo-count: a `target_accuracy` of 0.99 requires 99 independent predictions.
    """
    thresholds, accepted_counts, error_counts = compute_risk_coverage(confidence, correct_mask)
    group_indices = encode_groups(groups, len(correct_mask))
    pseudo_count = float(np.bincount(group_indices)[group_indices].mean())
    max_errors = (1 - target_accuracy) * (accepted_counts + pseudo_count) + 1e-9
    feasible_indices = np.flatnonzero(error_counts + pseudo_count <= max_errors)
    if not len(feasible_indices):
        return REJECT_ALL_THRESHOLD
    # Use the midpoint to the next confidence, so that rounding errors cannot change a decision.
    return float(thresholds[feasible_indices[-1] : feasible_indices[-1] + 2].mean() - 1e-9)


def compute_selective_scores(
    correct_mask: Mask, accepted_mask: Mask, groups: ArrayLike | None
) -> SelectiveScores:
    estimate = estimate_proportion(correct_mask, accepted_mask)
    accuracy = estimate.value if estimate else None
    interval = compute_interval(estimate, encode_groups(groups, len(correct_mask))) if estimate else None
    return SelectiveScores(int(accepted_mask.sum()), float(accepted_mask.mean()), accuracy, interval)
