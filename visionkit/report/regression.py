"""The report of regression."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from visionkit.evaluation import Interval
from visionkit.evaluation.regression_metrics import TARGET_COVERAGE
from visionkit.report.content import Caution, Results
from visionkit.report.task_report import TEMPLATE_DIRECTORY, TaskReport
from visionkit.tasks import MetricScale
from visionkit.tasks.numeric_labels import format_estimate
from visionkit.utils.formatting import format_interval, format_percent

_ERROR_SCALE = MetricScale(is_error=True)


class RegressionReport(TaskReport):
    template_directories = (TEMPLATE_DIRECTORY / "regression",)
    figure_names = ("predicted_against_true", "residuals")
    text: ClassVar = {
        "class": "value range",
        "classes": "value ranges",
        "class_count_prefix": "in",
        "total_row": "All",
        "baseline": "Median baseline",
        "error_order": "largest first",
    }
    max_expanded_rows = 15
    max_error_count = 24

    def format_summary(self, scores: Mapping[str, Any]) -> list[str]:
        if scores["coverage"] is None:
            return ["no prediction intervals, which require 9 held-out images"]
        margin = _ERROR_SCALE.format_value(scores["interval_width"] / 2)
        interval = format_interval(Interval(*scores["intervals"]["coverage"]))
        return [
            f"90% prediction intervals, ±{margin}, cover {format_percent(scores['coverage'])} ({interval})"
        ]

    def check_baseline(self, results: Results) -> Iterator[Caution]:
        scores: Any = results.scores
        errors = scores.baseline["mean_absolute_error"], scores.intervals["mean_absolute_error"].high
        # R² is a paired comparison with a constant prediction, so it detects smaller gains than `errors`.
        if errors[0] <= errors[1] and scores.intervals["r2"].low <= 0:
            baseline_error, max_error = map(_ERROR_SCALE.format_value, errors)
            detail = (
                f"Always predicting the median has a mean absolute error of {baseline_error}, and the "
                f"model's true error may be as high as {max_error}."
            )
            yield Caution("The model is not clearly better than the baseline.", detail, "scores")

    def check_results(self, results: Results) -> Iterator[Caution]:
        scores: Any = results.scores
        if scores.coverage is not None and scores.intervals["coverage"].high < TARGET_COVERAGE:
            detail = (
                f"They contain {format_percent(scores.coverage)} of the labels instead of 90%. These images "
                "may differ from the training images."
            )
            yield Caution("The prediction intervals are too narrow.", detail, "scores")

    def locate_errors(
        self, labels: np.ndarray, probabilities: np.ndarray, predicted: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(len(labels), int), np.abs(labels - predicted)

    def describe_error(self, label: Any, predicted: Any, class_index: int, classes: Sequence[str]) -> str:
        return format_estimate(predicted, abs(label - predicted))
