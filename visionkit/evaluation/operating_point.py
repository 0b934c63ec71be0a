"""Selection and evaluation of a decision threshold for a target sensitivity or specificity."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from visionkit.errors import VisionkitError
from visionkit.evaluation.arrays import Indices, encode_groups, validate_class_indices
from visionkit.evaluation.intervals import Interval, compute_interval
from visionkit.evaluation.multiclass_metrics import estimate_binary_rates
from visionkit.utils.schema import declare_stored_keys, encode_record


@declare_stored_keys("positives", "negatives", "sensitivity", "specificity", "intervals", "precision", "npv")
@dataclass(frozen=True)
class OperatingScores:
    """Sensitivity on `positives` images and specificity on `negatives` images; None if that count is 0.

    Attributes:
        precision: The positive predictive value; None without positive predictions.
        npv: The negative predictive value; None without negative predictions.
    """

    positives: int
    negatives: int
    sensitivity: float | None
    specificity: float | None
    intervals: Mapping[str, Interval | None]
    precision: float | None = None
    npv: float | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON-serializable values."""
        return dict(encode_record(self))


def choose_threshold(
    scores: ArrayLike,
    is_positive: ArrayLike,
    *,
    sensitivity: float | None = None,
    specificity: float | None = None,
    confidence: float | None = None,
    groups: ArrayLike | None = None,
) -> float:
    """Return the threshold for `score >= threshold` that meets one target and maximizes the other metric.

    The threshold is the midpoint of two validation scores, so rounding errors cannot change a prediction.

    Args:
        scores: Validation scores, shape (num_samples,). Higher means more likely positive.
        is_positive: Booleans, shape (num_samples,).
        sensitivity: The minimum true positive rate, in (0, 1].
        specificity: The minimum true negative rate, in (0, 1]. Set either this or `sensitivity`.
        confidence: The probability, such as 0.9, that the target holds on new images. With fewer than
            `positives_needed` images of the target class, the threshold classifies all of them correctly.
            If None, the target is met only on these images.
        groups: Group ids, shape (num_samples,). With `confidence`, a group counts as one observation.
    """
    targets = [target for target in (sensitivity, specificity) if target is not None]
    if len(targets) != 1:
        raise VisionkitError(
            f"Set exactly one of `sensitivity` and `specificity`; got {sensitivity} and {specificity}."
        )
    _validate_target(targets[0], confidence, "specificity" if sensitivity is None else "sensitivity")
    scores = np.asarray(scores)
    positive_mask = np.asarray(is_positive, dtype=bool)
    if scores.ndim != 1 or scores.shape != positive_mask.shape or not np.isfinite(scores).all():
        raise VisionkitError(
            "`scores` and `is_positive` must have shape (num_samples,), and `scores` must be finite; "
            f"got shapes {scores.shape} and {positive_mask.shape}, "
            f"with {np.sum(~np.isfinite(scores))} non-finite scores."
        )
    if positive_mask.all() or not positive_mask.any():
        raise VisionkitError(
            f"The validation data has no {'negative' if positive_mask.any() else 'positive'} images, so no "
            f"threshold can be selected; got {positive_mask.sum()} True of {positive_mask.size} in "
            "`is_positive`. Add such images, or remove the operating point."
        )
    target_mask = ~positive_mask if sensitivity is None else positive_mask
    sorted_scores = np.sort(scores[target_mask])[:: 1 if sensitivity is None else -1]
    group_indices = encode_groups(groups, len(scores))[target_mask]
    boundary_score = sorted_scores[_count_required_correct(targets[0], confidence, group_indices) - 1]
    if sensitivity is None:
        higher_scores = scores[scores > boundary_score]
        lower_bound = boundary_score
        upper_bound = higher_scores.min() if higher_scores.size else np.nextafter(boundary_score, np.inf)
    else:
        lower_scores = scores[scores < boundary_score]
        lower_bound = lower_scores.max() if lower_scores.size else boundary_score
        upper_bound = boundary_score
    midpoint = (lower_bound + upper_bound) / 2
    return float(midpoint if midpoint > lower_bound else upper_bound)


def positives_needed(target: float, confidence: float = 0.9) -> int | None:
    """Return the minimum number of independent positives to guarantee sensitivity `target` at `confidence`.

    A specificity needs as many negatives. Returns None if `target` is 1, which no sample size guarantees.

    Example:
        >>> positives_needed(0.95)
        45
    """
    _validate_target(target, confidence, "target")
    return None if target == 1 else max(_ceil_with_tolerance(math.log1p(-confidence) / math.log(target)), 1)


def independent_count(groups: ArrayLike) -> int:
    """Return the worst-case effective sample size, given group ids of shape (num_samples,).

    The result equals the number of groups if they have equal sizes, and is smaller otherwise.

    Example:
        >>> independent_count(["a", "a", "b", "b"]), independent_count(["a", "a", "a", "b"])
        (2, 1)
    """
    group_sizes = np.bincount(encode_groups(groups, np.size(groups)))
    return int(group_sizes.sum() ** 2 // max(int(np.square(group_sizes).sum()), 1))


def _validate_target(target: float, confidence: float | None, parameter_name: str) -> None:
    if not 0 < target <= 1:
        raise VisionkitError(f"`{parameter_name}` must be > 0 and <= 1; got {target}.")
    if confidence is not None and not 0 < confidence < 1:
        raise VisionkitError(f"`confidence` must be > 0 and < 1, such as 0.9; got {confidence}.")


def _count_required_correct(target: float, confidence: float | None, groups: Indices) -> int:
    """Return how many target-class samples, with (num_samples,) `groups`, must be classified correctly."""
    sample_count = len(groups)
    min_correct = max(_ceil_with_tolerance(target * sample_count), 1)
    if confidence is None:
        return min_correct
    from scipy.special import bdtr

    # For any score distribution, a threshold with k errors on n independent samples misses the target
    # with probability P(X <= k), where X ~ Binomial(n, 1 - target).
    effective_size = independent_count(groups)
    tail_probabilities = bdtr(np.arange(effective_size), effective_size, 1 - target)
    max_errors = max(int(np.count_nonzero(tail_probabilities <= 1 - confidence)) - 1, 0)
    return max(sample_count - max_errors * sample_count // effective_size, min_correct)


def _ceil_with_tolerance(value: float) -> int:
    # Round `value` first, because 0.07 * 100 is 7.000000000000001 in floating point.
    return math.ceil(round(value, 9))


def score_operating_point(
    labels: ArrayLike, predicted: ArrayLike, positive: Sequence[int], groups: ArrayLike | None = None
) -> OperatingScores:
    """Compute sensitivity, specificity, PPV and NPV of the merged `positive` classes against all others.

    Args:
        labels: True class indices, shape (num_samples,).
        predicted: Predicted class indices after thresholding, shape (num_samples,).
        positive: The indices of the positive classes. Confusion between them does not count as an error.
        groups: Group ids, shape (num_samples,); see `score`.
    """
    positive_mask = np.isin(validate_class_indices(labels, None), positive)
    predicted_mask = np.isin(
        validate_class_indices(predicted, None, len(positive_mask), "predicted"), positive
    )
    group_indices = encode_groups(groups, len(positive_mask))
    estimates = estimate_binary_rates(positive_mask, predicted_mask)
    return OperatingScores(
        positives=int(positive_mask.sum()),
        negatives=int((~positive_mask).sum()),
        **{name: estimate.value if estimate else None for name, estimate in estimates.items()},
        intervals={
            name: compute_interval(estimate, group_indices) if estimate else None
            for name, estimate in estimates.items()
        },
    )
