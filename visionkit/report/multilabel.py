"""The report of multi-label classification."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from visionkit.evaluation.arrays import UNKNOWN_LABEL
from visionkit.evaluation.calibration import Reliability
from visionkit.report.classification import ClassificationReport
from visionkit.report.content import Caution, Results
from visionkit.report.task_report import TEMPLATE_DIRECTORY
from visionkit.utils.formatting import format_interval, format_percent


class MultilabelReport(ClassificationReport):
    template_directories = (TEMPLATE_DIRECTORY / "multilabel",)
    figure_names = ("average_precision", *ClassificationReport.figure_names)
    shows_fold_means = False  # average precision is biased upward on a small fold
    text: ClassVar = {
        "class": "label",
        "classes": "labels",
        "class_count_prefix": "with any number of",
        "total_row": "All labels",
        "baseline": "Baseline (always every label)",
        "weakest_class_anchor": "classes",
        "per_class_heading": "Per-label scores",
        "calibration_caption": "On the dashed line, a label with probability 80% is present 80% of the time.",
        "coverage_note": " A prediction is correct only if all its labels are.",
        "error": "image",
        "error_order": "most confident first",
        "error_suffix": " with a missed label (false negative) or an added one (false positive)",
        "heatmap_subject": "the missed or added label",
        "heatmap_note": "",
    }
    max_expanded_rows = 30

    def check_baseline(self, results: Results) -> Iterator[Caution]:
        scores: Any = results.scores
        key, name = results.task.primary_metric
        interval = scores.intervals[key]
        if interval.low <= scores.baseline[key]:
            detail = (
                f"A constant prediction scores {format_percent(scores.baseline[key])}, and the model's 95% "
                f"confidence interval is {format_interval(interval)}."
            )
            yield Caution(f"The {name} is not clearly better than the baseline.", detail, "classes")

    def get_typical_sensitivity(self, scores: Any) -> float:
        return scores.macro_f1

    def is_overconfident(self, bins: Reliability) -> bool:
        direction = np.sign(bins.confidence - 0.5)
        return bool((direction * (bins.confidence - bins.accuracy)) @ bins.counts > 0)

    def locate_errors(
        self, labels: np.ndarray, probabilities: np.ndarray, predicted: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        error_mask = (labels != predicted) & (labels != UNKNOWN_LABEL)
        confidences = np.where(error_mask, np.abs(probabilities - labels), -1.0)
        return confidences.argmax(axis=1), confidences.max(axis=1)

    def describe_error(self, label: Any, predicted: Any, class_index: int, classes: Sequence[str]) -> str:
        return f"{'adds' if predicted[class_index] else 'misses'} {classes[class_index]}"

    def select_exemplars(self, results: Results, max_count: int) -> list[tuple[int, int]]:
        """Return each label's most confident true positive, using each sample at most once."""
        confidences = np.where((results.labels == 1) & results.answers, results.probabilities, -1.0)
        exemplars = []
        for class_index in range(min(confidences.shape[1], max_count)):
            sample_index = int(confidences[:, class_index].argmax())
            if confidences[sample_index, class_index] >= 0:
                exemplars.append((sample_index, class_index))
                confidences[sample_index] = -1
        return exemplars
