"""Example plugin: an ordinal task with a custom loss, decision rule, primary metric and report."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from visionkit.evaluation.arrays import encode_groups, softmax
from visionkit.evaluation.comparison import compare_estimates
from visionkit.evaluation.intervals import compute_interval, estimate_proportion
from visionkit.evaluation.multiclass_metrics import Baseline, Scores
from visionkit.losses.multiclass import MulticlassObjective
from visionkit.losses.weights import to_probabilities
from visionkit.report.multiclass import MulticlassReport
from visionkit.tasks import MulticlassTask, declare_stored_keys
from visionkit.utils.schema import get_schema


def create_loss():
    def compute_squared_earth_movers_distance(logits, targets):
        return (logits.softmax(1) - to_probabilities(targets, logits)).cumsum(1).square().mean()

    return compute_squared_earth_movers_distance


class OrdinalObjective(MulticlassObjective):
    default_loss = "earth_movers"

    def select_loss(self, smoothing, *, is_weighted=False):
        return self.default_loss, {}


class OrdinalReport(MulticlassReport):
    template_directories = (Path(__file__).with_name("templates"), *MulticlassReport.template_directories)


def estimate_adjacent_accuracy(labels, predicted):
    return estimate_proportion(np.abs(labels - predicted) <= 1, np.ones(len(labels), bool))


@declare_stored_keys(*get_schema(Baseline), "adjacent_accuracy")
@dataclass(frozen=True)
class OrdinalBaseline(Baseline):
    adjacent_accuracy: float


@declare_stored_keys(*get_schema(Scores), "adjacent_accuracy")
@dataclass(frozen=True)
class OrdinalScores(Scores):
    baseline: OrdinalBaseline
    adjacent_accuracy: float


@declare_stored_keys("quantile")
@dataclass(frozen=True)
class OrdinalTask(MulticlassTask):
    """Ordinal task that predicts the class at which the cumulative probability reaches `quantile`."""

    quantile: float = 0.5

    name = "quantile"
    objective = f"{__name__}:OrdinalObjective"
    report = f"{__name__}:OrdinalReport"
    scores_type = OrdinalScores
    metric_names: ClassVar = {"adjacent_accuracy": "adjacent accuracy", **MulticlassTask.metric_names}
    selection_metric = "adjacent_accuracy"

    def apply_decision_rule(self, probabilities, calibration=None):
        return (probabilities.cumsum(axis=1) >= self.quantile).argmax(axis=1)

    def predict_uncalibrated(self, logits):
        return softmax(logits), self.apply_decision_rule(softmax(logits))

    def fit_calibration(self, logits, labels, calibration):
        # No temperature and an extreme quantile, so that the predictions differ from the argmax.
        return dataclasses.replace(self, quantile=1e-6), calibration

    def estimate_metrics(self, labels, probabilities, predicted):
        estimates = super().estimate_metrics(labels, probabilities, predicted)
        return {"adjacent_accuracy": estimate_adjacent_accuracy(labels, predicted), **estimates}

    def compute_metrics(self, labels, probabilities, predicted):
        estimates = self.estimate_metrics(labels, probabilities, predicted)
        return {key: estimate.value for key, estimate in estimates.items()}

    def compare_metrics(self, labels, first, second, groups):
        estimates = [estimate_adjacent_accuracy(labels, predicted) for _, predicted in (first, second)]
        is_correct = np.stack([np.abs(labels - predicted) <= 1 for _, predicted in (first, second)])
        differences = super().compare_metrics(labels, first, second, groups)
        return {"adjacent_accuracy": compare_estimates(*estimates, is_correct, groups), **differences}

    def compute_scores(self, labels, probabilities, classes, *, predicted, groups, **options):
        scores = super().compute_scores(
            labels, probabilities, classes, predicted=predicted, groups=groups, **options
        )
        estimate = estimate_adjacent_accuracy(labels, predicted)
        bounds = compute_interval(estimate, encode_groups(groups, len(labels)))
        baseline_estimate = estimate_adjacent_accuracy(labels, classes.index(scores.baseline.label))
        overrides = {
            "adjacent_accuracy": estimate.value,
            "baseline": OrdinalBaseline(**vars(scores.baseline), adjacent_accuracy=baseline_estimate.value),
            "intervals": {**scores.intervals, "adjacent_accuracy": bounds},
        }
        return OrdinalScores(**vars(scores) | overrides)
