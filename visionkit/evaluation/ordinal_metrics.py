"""Metrics of ordered classes. Distances are in grades: the differences of the class indices."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from visionkit.evaluation.arrays import Indices, encode_groups
from visionkit.evaluation.error_estimates import (
    ErrorEstimate,
    estimate_mean_absolute_error,
    estimate_quadratic_kappa,
)
from visionkit.evaluation.multiclass_metrics import Baseline, Scores
from visionkit.utils.schema import declare_stored_keys, get_schema

_ORDINAL_KEYS = ("quadratic_kappa", "mean_absolute_error")


@declare_stored_keys(*get_schema(Baseline), *_ORDINAL_KEYS)
@dataclass(frozen=True)
class OrdinalBaseline(Baseline):
    quadratic_kappa: float
    mean_absolute_error: float


@declare_stored_keys(*get_schema(Scores), *_ORDINAL_KEYS, "large_errors")
@dataclass(frozen=True)
class OrdinalScores(Scores):
    """The multi-class metrics, and those that use the order. `large_error_count` is for 2 grades or more."""

    baseline: OrdinalBaseline
    quadratic_kappa: float
    mean_absolute_error: float
    large_error_count: int


def estimate_ordinal_metrics(labels: Indices, predicted: Indices) -> dict[str, ErrorEstimate]:
    """Estimate `quadratic_kappa` and `mean_absolute_error` from (num_samples,) class indices."""
    return {
        "quadratic_kappa": estimate_quadratic_kappa(labels, predicted),
        "mean_absolute_error": estimate_mean_absolute_error(labels, predicted, min_error=1.0),
    }


def add_ordinal_scores(
    scores: Scores, labels: Indices, predicted: Indices, groups: ArrayLike | None
) -> OrdinalScores:
    """Extend `scores` with the ordinal metrics of the same (num_samples,) arrays."""
    group_indices = encode_groups(groups, len(labels))
    estimates = estimate_ordinal_metrics(labels, predicted)
    baseline_predictions = np.full_like(labels, scores.classes.index(scores.baseline.label))
    baseline_estimates = estimate_ordinal_metrics(labels, baseline_predictions)
    baseline_fields: dict[str, Any] = {key: estimate.value for key, estimate in baseline_estimates.items()}
    intervals = {key: estimate.compute_interval(group_indices) for key, estimate in estimates.items()}
    fields: dict[str, Any] = {
        **vars(scores),
        "baseline": OrdinalBaseline(**vars(scores.baseline), **baseline_fields),
        "intervals": {**scores.intervals, **intervals},
        "large_error_count": int(np.count_nonzero(np.abs(labels - predicted) >= 2)),
        **{key: estimate.value for key, estimate in estimates.items()},
    }
    return OrdinalScores(**fields)
