"""Metrics of anomaly detection, and the conformal threshold for a false alarm rate."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from visionkit.evaluation.arrays import Floats, Indices, encode_groups
from visionkit.evaluation.intervals import Estimate, Interval, estimate_proportion
from visionkit.evaluation.multiclass_metrics import ClassScores, StoredScores
from visionkit.evaluation.ranking import estimate_ranking_metrics
from visionkit.utils.schema import declare_stored_keys

ANOMALY_CLASSES = ("normal", "anomalous")
_METRIC_KEYS = ("roc_auc", "sensitivity", "false_alarm_rate")


@declare_stored_keys("n", "n_groups", "n_anomalous", *_METRIC_KEYS, "loss", "baseline", "intervals")
@dataclass(frozen=True)
class AnomalyScores(StoredScores):
    """Anomaly detection metrics on `n` images from `n_groups` independent groups. Undefined ones are None.

    Attributes:
        loss: The fraction of wrong decisions.
        baseline: The metrics of a detector that never raises an alarm.
    """

    n: int
    n_groups: int
    anomalous_count: int
    roc_auc: float | None
    sensitivity: float | None
    false_alarm_rate: float | None
    loss: float
    baseline: Mapping[str, float]
    intervals: Mapping[str, Interval | None]

    @property
    def classes(self) -> list[str]:
        return list(ANOMALY_CLASSES)

    @property
    def per_class(self) -> Mapping[str, ClassScores]:
        return {}


def count_required_images(false_alarm_rate: float) -> int:
    """Return the least number of independent normal images whose scores can bound `false_alarm_rate`."""
    return math.ceil(round(1 / false_alarm_rate, 9)) - 1


def compute_conformal_threshold(normal_scores: Floats, false_alarm_rate: float) -> float:
    """Return the score that a new normal image exceeds with a probability of at most `false_alarm_rate`.

    If the (num_samples,) held-out `normal_scores` are too few for that rate, return their maximum.
    """
    rank = math.ceil(round((len(normal_scores) + 1) * (1 - false_alarm_rate), 9))
    # The margin prevents rounding errors from flagging the image that defines the threshold.
    return float(np.sort(normal_scores)[min(rank, len(normal_scores)) - 1]) * 1.001 + 1e-6


def estimate_anomaly_metrics(labels: Indices, scores: Floats, predicted: Indices) -> dict[str, Estimate]:
    """Estimate the metrics that are defined for the (num_samples,) arrays. An anomalous image has label 1."""
    estimates = {
        "roc_auc": estimate_ranking_metrics(scores, labels == 1)["roc_auc"],
        "sensitivity": estimate_proportion(predicted == 1, labels == 1),
        "false_alarm_rate": estimate_proportion(predicted == 1, labels == 0),
    }
    return {key: estimate for key, estimate in estimates.items() if estimate}


def score_anomalies(
    labels: Indices, scores: Floats, predicted: Indices, groups: ArrayLike | None
) -> AnomalyScores:
    """Compute the metrics and their 95% confidence intervals from (num_samples,) arrays."""
    group_indices = encode_groups(groups, len(labels))
    estimates = estimate_anomaly_metrics(labels, scores, predicted)
    values = {key: estimate.value for key, estimate in estimates.items()}
    intervals = {key: estimate.compute_interval(group_indices) for key, estimate in estimates.items()}
    return AnomalyScores(
        n=len(labels),
        n_groups=int(group_indices.max()) + 1,
        anomalous_count=int(labels.sum()),
        **{key: values.get(key) for key in _METRIC_KEYS},
        loss=float(np.mean(labels != predicted)),
        baseline={"roc_auc": 0.5, "sensitivity": 0.0, "false_alarm_rate": 0.0},
        intervals={key: intervals.get(key) for key in _METRIC_KEYS},
    )
