"""The task-specific components of a report."""

from __future__ import annotations

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from visionkit.report.glossary import METRIC_DEFINITIONS

if TYPE_CHECKING:
    from visionkit.report.content import Caution, Results
    from visionkit.tasks import Task

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")


class TaskReport(ABC):
    """The templates, text, warnings and examples that a task contributes to the report.

    Attributes:
        template_directories: Searched before the shared templates, so they can replace any of those. They
            provide `lead.html`, the opening sentences, and optionally `overview.html`, a section of scores.
        text: The phrases that the shared templates and the console summary insert, by key.
        metric_definitions: One plain sentence for each metric, by key, shown where the metric first appears.
        max_expanded_rows: The row count above which the per-class table is collapsed.
        figure_names: The keys of `FIGURE_BUILDERS` that plot this task's results, such as `roc_curves`.
        max_error_count: The number of errors that are shown, or None for all.
        shows_fold_means: Whether the console summary gives the means over folds.
        shows_leaderboard: Whether the console summary has the leaderboard.
        min_suspect_count: The number of top-ranked label errors that are listed even if predicted correctly.
        heatmap_key_title: The title of a heatmap figure's color key, if not the default with its method.
    """

    template_directories: ClassVar[Sequence[Path]]
    text: ClassVar[Mapping[str, str]]
    metric_definitions: ClassVar[Mapping[str, str]] = METRIC_DEFINITIONS
    max_expanded_rows: ClassVar[int]
    figure_names: ClassVar[Sequence[str]]
    max_error_count: ClassVar[int | None] = None
    shows_fold_means: ClassVar[bool] = True
    shows_leaderboard: ClassVar[bool] = True
    min_suspect_count: ClassVar[int] = 0
    heatmap_key_title: ClassVar[str] = ""

    def format_summary(self, scores: Mapping[str, Any]) -> list[str]:
        """Return the console lines that follow the summary metrics, given the stored test `scores`."""
        return []

    @abstractmethod
    def check_baseline(self, results: Results) -> Iterator[Caution]:
        """Yield a warning unless the model clearly outperforms a baseline that ignores the image."""

    def check_imbalance(self, imbalance: float) -> Iterator[Caution]:
        """Yield a warning if `imbalance`, the largest class size over the smallest, distorts the scores."""
        yield from ()

    @abstractmethod
    def check_results(self, results: Results) -> Iterator[Caution]:
        """Yield the warnings about the task's own scores, such as their calibration."""

    @abstractmethod
    def locate_errors(
        self, labels: np.ndarray, probabilities: np.ndarray, predicted: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return (num_samples,) class indices and confidences of each sample's most confident error.

        `probabilities` has shape (num_samples, num_classes). `labels` and `predicted` have that shape or
        (num_samples,).
        """

    def describe_error(self, label: Any, predicted: Any, class_index: int, classes: Sequence[str]) -> str:
        """Return the caption of one sample's incorrect prediction for `class_index`."""
        return classes[class_index]

    def select_exemplars(self, results: Results, max_count: int) -> list[tuple[int, int]]:
        """Return the sample index and class index of correct predictions whose heatmaps are shown."""
        return []


def create_task_report(task: Task) -> TaskReport:
    """Instantiate the `TaskReport` class whose import path is `task.report`."""
    return pkgutil.resolve_name(task.report)()
