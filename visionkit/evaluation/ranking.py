"""Ranking metrics: ROC curves, ROC AUC and average precision."""

import numpy as np
from numpy.typing import ArrayLike

from visionkit.errors import VisionkitError
from visionkit.evaluation.arrays import UNKNOWN_LABEL, Floats, Indices, LabelMatrix, Mask
from visionkit.evaluation.intervals import Estimate, average_estimates, expand_estimate


def roc_curve(scores: ArrayLike, is_positive: ArrayLike) -> tuple[Floats, Floats]:
    """Return the (num_distinct_scores + 1,) false and true positive rates, from (0, 0) to (1, 1).

    Args:
        scores: Shape (num_samples,). Higher means more likely positive.
        is_positive: Booleans of shape (num_samples,), with at least one True and one False.
    """
    positive_mask = np.asarray(is_positive, dtype=bool)
    if positive_mask.all() or not positive_mask.any():
        raise VisionkitError(
            f"`is_positive` must contain True and False; "
            f"got {positive_mask.sum()} True of {positive_mask.size}."
        )
    _, positive_counts, negative_counts = _rank_scores(np.asarray(scores, dtype=np.float64), positive_mask)
    fpr, tpr = (
        np.append(0, np.cumsum(counts)) / counts.sum() for counts in (negative_counts, positive_counts)
    )
    return fpr, tpr


def estimate_ranking_metrics(scores: Floats, positive_mask: Mask) -> dict[str, Estimate | None]:
    """Estimate `roc_auc` and `average_precision` from (num_samples,) arrays. An undefined metric is None.

    Both metrics and their influences share one sort of `scores`. scikit-learn would sort again per metric.
    """
    if not positive_mask.any():
        return {"roc_auc": None, "average_precision": None}
    ranking = _rank_scores(scores, positive_mask)
    return {
        "roc_auc": None if positive_mask.all() else _estimate_roc_auc(positive_mask, *ranking),
        "average_precision": _estimate_average_precision(positive_mask, *ranking),
    }


def estimate_macro_roc_auc(label_matrix: LabelMatrix, probabilities: Floats) -> Estimate | None:
    """Average the defined per-class ROC AUCs. Both arrays have shape (num_samples, num_classes)."""
    # The two classes of a binary problem have the same AUC, so only the second is used.
    is_binary = label_matrix.shape[1] == 2 and (label_matrix.sum(axis=1) == 1).all()
    aucs = []
    for column in range(1 if is_binary else 0, label_matrix.shape[1]):
        row_mask = label_matrix[:, column] != UNKNOWN_LABEL
        estimates = estimate_ranking_metrics(
            probabilities[row_mask, column], label_matrix[row_mask, column] == 1
        )
        aucs.append(expand_estimate(estimates["roc_auc"], row_mask))
    return average_estimates(aucs, len(label_matrix)) if any(aucs) else None


def _rank_scores(scores: Floats, positive_mask: Mask) -> tuple[Indices, Indices, Indices]:
    """Return (num_samples,) dense ranks, highest score first, and (num_ranks,) counts of each label."""
    _, ranks, counts = np.unique(-scores, return_inverse=True, return_counts=True)
    positive_counts = np.bincount(ranks[positive_mask], minlength=len(counts))
    return ranks, positive_counts, counts - positive_counts


def _estimate_roc_auc(
    positive_mask: Mask, ranks: Indices, positive_counts: Indices, negative_counts: Indices
) -> Estimate:
    total_positives = positive_counts.sum()
    total_negatives = negative_counts.sum()
    negatives_below = 1 - (np.cumsum(negative_counts) - negative_counts / 2) / total_negatives
    positives_above = (np.cumsum(positive_counts) - positive_counts / 2) / total_positives
    auc = float((positive_counts * negatives_below).sum() / total_positives)
    weights = np.where(positive_mask, 1 / total_positives, 1 / total_negatives)
    placement_values = np.where(positive_mask, negatives_below[ranks], positives_above[ranks])
    # At chance level, the AUC has the variance of a proportion with 3 times the sample size of `weights`.
    return Estimate(auc, weights * (placement_values - auc), weights / np.sqrt(3))


def _estimate_average_precision(
    positive_mask: Mask, ranks: Indices, positive_counts: Indices, negative_counts: Indices
) -> Estimate:
    total_positives = positive_counts.sum()
    predicted_counts = np.cumsum(positive_counts + negative_counts)
    precision = np.cumsum(positive_counts) / predicted_counts
    average_precision = float((positive_counts * precision).sum() / total_positives)
    # A sample also affects the precision at every positive of equal or lower score.
    numerator_effect = np.cumsum((positive_counts / predicted_counts)[::-1])[::-1]
    denominator_effect = np.cumsum((positive_counts * precision / predicted_counts)[::-1])[::-1]
    positive_effect = precision - average_precision + numerator_effect
    influence = positive_mask * positive_effect[ranks] - denominator_effect[ranks]
    return Estimate(average_precision, influence / total_positives, positive_mask / total_positives)
