"""Paired comparison of two models on the same samples."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from visionkit.evaluation.arrays import Indices, Mask, encode_groups, validate_class_indices
from visionkit.evaluation.basic_metrics import estimate_multiclass_metrics
from visionkit.evaluation.intervals import Estimate, compute_difference_interval
from visionkit.utils.schema import declare_stored_keys


@declare_stored_keys("difference", "low", "high")
@dataclass(frozen=True)
class Difference:
    """The first model's metric minus the second's, with its 95% confidence interval."""

    difference: float
    low: float
    high: float

    @property
    def significant(self) -> bool:
        """Whether the confidence interval excludes zero."""
        return self.low > 0 or self.high < 0


def paired_difference(
    labels: ArrayLike,
    predicted_a: ArrayLike,
    predicted_b: ArrayLike,
    num_classes: int,
    groups: ArrayLike | None = None,
) -> dict[str, Difference]:
    """Compute model A's `accuracy`, `balanced_accuracy` and `macro_f1` minus model B's.

    Args:
        labels: True class indices, shape (num_samples,).
        predicted_a: Model A's predicted class indices, shape (num_samples,).
        predicted_b: Model B's predicted class indices, for the same samples in the same order.
        num_classes: The number of classes.
        groups: Group ids, shape (num_samples,); see `score`.
    """
    targets = validate_class_indices(labels, num_classes)
    predictions = [
        validate_class_indices(predicted, num_classes, len(targets), name)
        for name, predicted in (("predicted_a", predicted_a), ("predicted_b", predicted_b))
    ]
    metrics_a, metrics_b = (
        estimate_multiclass_metrics(targets, predicted, num_classes) for predicted in predictions
    )
    correct_mask = np.stack(predictions) == targets
    strata = {"accuracy": np.zeros_like(targets), "balanced_accuracy": targets, "macro_f1": targets}
    return {
        name: compare_estimates(metrics_a[name], metrics_b[name], correct_mask, groups, strata[name])
        for name in metrics_a
    }


def compare_estimates(
    first: Estimate,
    second: Estimate,
    correct_mask: Mask,
    groups: ArrayLike | None,
    strata: Indices | None = None,
) -> Difference:
    """Compute `first - second`. `correct_mask` is (2, num_samples); `groups` and `strata` (num_samples,)."""
    group_indices = encode_groups(groups, correct_mask.shape[1])
    strata = np.zeros_like(group_indices) if strata is None else strata
    interval = compute_difference_interval(first, second, correct_mask, group_indices, strata)
    return Difference(first.value - second.value, *interval)
