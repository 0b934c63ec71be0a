"""The figures and warnings that the reports of all classification tasks share."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from visionkit.evaluation.calibration import Reliability, reliability
from visionkit.report.content import Caution, Results
from visionkit.report.task_report import TaskReport
from visionkit.utils.formatting import format_list, format_percent, quote_name

MIN_CLASS_SUPPORT = 10
MAX_SENSITIVITY_GAP = 0.15
MAX_CALIBRATION_ERROR = 0.05


class ClassificationReport(TaskReport):
    figure_names: ClassVar[Sequence[str]] = ("roc_curves", "calibration", "automation")

    @abstractmethod
    def get_typical_sensitivity(self, scores: Any) -> float:
        """Return the reference value with which each class's sensitivity is compared."""

    @abstractmethod
    def is_overconfident(self, bins: Reliability) -> bool:
        """Return whether the probabilities are, on average, too extreme."""

    def check_results(self, results: Results) -> Iterator[Caution]:
        yield from self._check_class_scores(results)
        yield from self._check_calibration(results)

    def _check_class_scores(self, results: Results) -> Iterator[Caution]:
        class_scores = results.scores.per_class.items()
        reference_sensitivity = self.get_typical_sensitivity(results.scores)
        threshold = max(0.5, reference_sensitivity - MAX_SENSITIVITY_GAP)
        low_sensitivity_classes = sorted(
            (row.sensitivity, name)
            for name, row in class_scores
            if row.sensitivity is not None
            and row.support >= MIN_CLASS_SUPPORT
            and row.sensitivity < threshold
        )
        if low_sensitivity_classes:
            recall_texts = [
                f"{format_percent(recall)} of {quote_name(name)}" for recall, name in low_sensitivity_classes
            ]
            detail = f"The model detects only {format_list(recall_texts)}."
            yield Caution("Some classes have low sensitivity (recall).", detail, "classes")
        if low_support_classes := sorted(
            (row.support, name) for name, row in class_scores if row.support < MIN_CLASS_SUPPORT
        ):
            names = format_list([f"{quote_name(name)} ({support})" for support, name in low_support_classes])
            yield Caution(
                f"Some classes have few {results.split} {results.unit}s.",
                f"There are fewer than {MIN_CLASS_SUPPORT} {results.unit}s of {names}, so their scores are "
                "imprecise.",
                "classes",
            )

    def _check_calibration(self, results: Results) -> Iterator[Caution]:
        bins = reliability(results.labels, results.probabilities)
        if bins.error > max(MAX_CALIBRATION_ERROR, 2 * bins.chance_error):
            direction = "over" if self.is_overconfident(bins) else "under"
            yield Caution(
                "The probabilities are poorly calibrated.",
                f"Confidence differs from accuracy by {100 * bins.error:.1f} points on average (the expected "
                f"calibration error). The model is mostly {direction}confident.",
                "probabilities",
            )
