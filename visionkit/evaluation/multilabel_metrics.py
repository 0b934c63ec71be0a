"""Multi-label classification metrics. Each label is a binary problem, and unknown entries are ignored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from visionkit.errors import VisionkitError
from visionkit.evaluation import arrays
from visionkit.evaluation.arrays import UNKNOWN_LABEL, Floats, LabelMatrix, Mask
from visionkit.evaluation.calibration import reliability
from visionkit.evaluation.intervals import (
    Estimate,
    Interval,
    average_estimates,
    compute_interval,
    expand_estimate,
)
from visionkit.evaluation.multiclass_metrics import (
    MIN_PROBABILITY,
    ClassScores,
    StoredScores,
    compute_class_scores,
)
from visionkit.evaluation.ranking import estimate_ranking_metrics
from visionkit.utils.schema import declare_stored_keys


@declare_stored_keys(
    "n", "n_groups", "mean_average_precision", "macro_f1", "micro_f1", "accuracy", "exact_match", "loss",
    "calibration_error", "baseline", "intervals", "per_class",
)  # fmt: skip
@dataclass(frozen=True)
class LabelScores(StoredScores):
    """Multi-label metrics on `n` images from `n_groups` independent groups.

    Attributes:
        mean_average_precision: The mean over the labels that have a positive image.
        macro_f1: The mean over the labels that are present or predicted in at least one image.
        accuracy: The fraction of (image, label) pairs that are predicted correctly.
        exact_match: The fraction of images with no false positive or false negative.
        baseline: The metrics of a classifier that predicts every label for every image.
        intervals: 95% confidence intervals of `mean_average_precision`, `macro_f1` and `micro_f1`.
    """

    n: int
    n_groups: int
    mean_average_precision: float
    macro_f1: float
    micro_f1: float
    accuracy: float
    exact_match: float
    loss: float
    calibration_error: float
    baseline: Mapping[str, float]
    intervals: Mapping[str, Interval]
    per_class: Mapping[str, ClassScores] = field(repr=False)

    @property
    def classes(self) -> list[str]:
        return list(self.per_class)


def score_labels(
    labels: ArrayLike,
    probabilities: ArrayLike,
    classes: Sequence[str],
    *,
    predicted: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    class_mask: Mask | None = None,
) -> LabelScores:
    """Compute multi-label metrics and their 95% confidence intervals.

    Args:
        labels: Shape (num_samples, num_classes), with values 0 and 1, and NaN or -1 for unknown.
        probabilities: Per-label probabilities, shape (num_samples, num_classes).
        classes: The label name of each column.
        predicted: Booleans of shape (num_samples, num_classes). Defaults to `probabilities >= 0.5`.
        groups: Group ids, shape (num_samples,); see `score`.
        class_mask: The labels that mean average precision and macro F1 average over, shape (num_classes,).

    Example:
        >>> score_labels([[1, 1], [0, 1]], [[0.9, 0.8], [0.2, 0.4]], ["car", "tree"]).micro_f1
        0.8
    """
    labels = arrays.validate_label_matrix(labels)
    probabilities = np.asarray(probabilities, np.float64)
    predicted = probabilities >= 0.5 if predicted is None else np.asarray(predicted, bool)
    if not labels.shape == probabilities.shape == predicted.shape == (len(labels), len(set(classes))):
        raise VisionkitError(
            f"`labels`, `probabilities` and `predicted` must have shape (num_samples, {len(set(classes))}), "
            f"one column per distinct class; got {labels.shape}, {probabilities.shape} and {predicted.shape}."
        )
    if len(invalid_values := probabilities[~((probabilities >= 0) & (probabilities <= 1))]):
        raise VisionkitError(
            f"`probabilities` must be between 0 and 1; got {invalid_values[0]:g}. "
            "Apply a sigmoid to logits first."
        )
    if not (observed_mask := labels != UNKNOWN_LABEL).any():
        raise VisionkitError(
            f"`labels` has no images to score, as no entry is 0 or 1; got shape {labels.shape}."
        )
    groups = arrays.encode_groups(groups, len(labels))
    estimates = estimate_multilabel_metrics(labels, probabilities, predicted, class_mask)
    baseline_estimates = estimate_multilabel_metrics(
        labels, np.ones_like(probabilities), np.ones_like(predicted), class_mask
    )
    return LabelScores(
        n=len(labels),
        n_groups=int(groups.max()) + 1,
        **{name: estimate.value for name, estimate in estimates.items()},
        accuracy=float((predicted == labels)[observed_mask].mean()),
        exact_match=float(((predicted == labels) | ~observed_mask).all(axis=1).mean()),
        loss=float(compute_label_losses(labels, probabilities)[observed_mask].mean()),
        calibration_error=reliability(labels, probabilities).error,
        baseline={name: estimate.value for name, estimate in baseline_estimates.items()},
        intervals={name: compute_interval(estimate, groups) for name, estimate in estimates.items()},
        per_class={
            name: compute_class_scores(
                labels[rows, column] == 1, predicted[rows, column], probabilities[rows, column], groups[rows]
            )
            for column, (name, rows) in enumerate(zip(classes, observed_mask.T, strict=True))
        },
    )


def find_scorable_labels(label_matrix: LabelMatrix) -> Mask:
    """Return a (num_classes,) mask of the labels that have a negative sample or no unknown entry."""
    return (label_matrix == 0).any(axis=0) | (label_matrix != UNKNOWN_LABEL).all(axis=0)


def estimate_multilabel_metrics(
    label_matrix: LabelMatrix, probabilities: Floats, predicted: Mask, class_mask: Mask | None = None
) -> dict[str, Estimate]:
    """Estimate mean average precision, macro F1 and micro F1 from (num_samples, num_classes) arrays."""
    sample_count, label_count = label_matrix.shape
    scorable_mask = find_scorable_labels(label_matrix)
    class_indices = np.arange(label_count)[slice(None) if class_mask is None else class_mask]
    positive_mask = (label_matrix == 1) & scorable_mask
    observed_mask = (label_matrix != UNKNOWN_LABEL) & scorable_mask
    true_positives = positive_mask & predicted
    f1_denominators = positive_mask.astype(np.int8) + (predicted & observed_mask)

    def estimate_average_precision(column: int) -> Estimate | None:
        row_mask = observed_mask[:, column]
        estimates = estimate_ranking_metrics(probabilities[row_mask, column], positive_mask[row_mask, column])
        return expand_estimate(estimates["average_precision"], row_mask)

    label_f1 = map(
        _estimate_f1, true_positives.T[class_indices], f1_denominators.T[class_indices], strict=True
    )
    micro_f1 = _estimate_f1(true_positives.sum(axis=1), f1_denominators.sum(axis=1))
    return {
        "mean_average_precision": average_estimates(
            map(estimate_average_precision, class_indices), sample_count
        ),
        "macro_f1": average_estimates(label_f1, sample_count),
        "micro_f1": average_estimates([micro_f1], sample_count),
    }


def _estimate_f1(true_positives: np.ndarray, denominators: np.ndarray) -> Estimate | None:
    """Estimate F1 from each sample's TP count and 2 TP + FP + FN count, both of shape (num_samples,)."""
    if not (denominator_sum := int(denominators.sum())):
        return None
    f1 = 2 * int(true_positives.sum()) / denominator_sum
    union_counts = denominators - true_positives
    weights = np.sqrt(union_counts, dtype=np.float64) / union_counts.sum()
    return Estimate(f1, (2 * true_positives - f1 * denominators) / denominator_sum, weights)


def compute_label_losses(label_matrix: LabelMatrix, probabilities: Floats) -> Floats:
    """Compute the (num_samples, num_classes) binary cross-entropies, with 0 for unknown labels."""
    likelihoods = np.select([label_matrix == 1, label_matrix == 0], [probabilities, 1 - probabilities], 1.0)
    return -np.log(np.maximum(likelihoods, MIN_PROBABILITY))
