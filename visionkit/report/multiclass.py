"""The report of multi-class classification."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from visionkit.evaluation.calibration import Reliability
from visionkit.report.classification import ClassificationReport
from visionkit.report.content import Caution, Results
from visionkit.report.task_report import TEMPLATE_DIRECTORY
from visionkit.utils.formatting import format_percent, quote_name

_MIN_IMBALANCE = 3


class MulticlassReport(ClassificationReport):
    template_directories: ClassVar[Sequence[Path]] = (TEMPLATE_DIRECTORY / "multiclass",)
    figure_names = ("confusion_matrix", *ClassificationReport.figure_names)
    text: ClassVar = {
        "class": "class",
        "classes": "classes",
        "class_count_prefix": "in",
        "total_row": "All",
        "baseline": "Baseline (always the largest class)",
        "weakest_class_anchor": "confusion",
        "per_class_heading": "Per-class scores",
        "calibration_caption": "On the dashed line, predictions with 80% confidence are correct 80% of the "
        "time. Below it, the model is overconfident.",
        "coverage_note": "",
        "error": "misclassified image",
        "error_order": "most confident first",
        "error_suffix": "",
        "heatmap_subject": "the incorrect prediction",
        "heatmap_note": " A class such as “normal” has no localized finding, so any region may be red.",
    }
    max_expanded_rows = 15

    def check_baseline(self, results: Results) -> Iterator[Caution]:
        scores: Any = results.scores
        baseline = scores.baseline
        lower_bound = scores.intervals["accuracy"].low
        if lower_bound <= baseline.accuracy:
            detail = (
                f"Always predicting {quote_name(baseline.label)} scores {format_percent(baseline.accuracy)}, "
                f"and the model's true accuracy may be as low as {format_percent(lower_bound)}."
            )
            if scores.intervals["balanced_accuracy"].low > baseline.balanced_accuracy:
                detail += (
                    " Its balanced accuracy, which weights all classes equally, does exceed the baseline."
                )
            yield Caution("Accuracy is not clearly better than the baseline.", detail, "confusion")

    def check_imbalance(self, imbalance: float) -> Iterator[Caution]:
        if imbalance >= _MIN_IMBALANCE:
            yield Caution(
                "The classes are imbalanced.",
                f"The largest has {imbalance:.1f} times as many images as the smallest, so accuracy mostly "
                "reflects the large classes. Use balanced accuracy and the per-class scores instead.",
                "counts",
            )

    def get_typical_sensitivity(self, scores: Any) -> float:
        return scores.accuracy

    def is_overconfident(self, bins: Reliability) -> bool:
        return bool((bins.confidence - bins.accuracy) @ bins.counts > 0)

    def locate_errors(
        self, labels: np.ndarray, probabilities: np.ndarray, predicted: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return predicted, probabilities[np.arange(len(predicted)), predicted]
