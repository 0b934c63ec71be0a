"""The report of ordinal classification."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from visionkit.report.content import Caution, Results
from visionkit.report.multiclass import MulticlassReport
from visionkit.report.task_report import TEMPLATE_DIRECTORY


class OrdinalReport(MulticlassReport):
    template_directories = (TEMPLATE_DIRECTORY / "ordinal", *MulticlassReport.template_directories)
    text: ClassVar = {**MulticlassReport.text, "error_order": "furthest from the label first"}

    def check_baseline(self, results: Results) -> Iterator[Caution]:
        scores: Any = results.scores
        if (lower_bound := scores.intervals["quadratic_kappa"].low) <= 0:
            detail = f"Guessing scores 0, and the model's true kappa may be as low as {lower_bound:.3f}."
            yield Caution("The agreement is not clearly better than chance.", detail, "confusion")

    def locate_errors(
        self, labels: np.ndarray, probabilities: np.ndarray, predicted: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        class_indices, confidences = super().locate_errors(labels, probabilities, predicted)
        return class_indices, np.abs(labels - predicted) + confidences
