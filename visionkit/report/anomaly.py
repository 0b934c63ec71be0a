"""The report of anomaly detection."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from visionkit.evaluation.anomaly_metrics import compute_conformal_threshold, count_required_images
from visionkit.report.content import Caution, Results
from visionkit.report.glossary import METRIC_DEFINITIONS
from visionkit.report.task_report import TEMPLATE_DIRECTORY, TaskReport
from visionkit.tasks.anomaly import SOURCE_CLASS_COLUMN

_MAX_EXEMPLAR_COUNT = 8
_TARGET_RATES = (0.001, 0.01, 0.02, 0.05, 0.1, 0.2)
_LOW_SENSITIVITY = 0.5


class ThresholdRow(NamedTuple):
    """The threshold for a target false alarm rate, and its alarms on the evaluated images."""

    target_rate: float
    threshold: float
    detection_count: int
    false_alarm_count: int


class AnomalyReport(TaskReport):
    template_directories = (TEMPLATE_DIRECTORY / "anomaly",)
    figure_names = ("anomaly_scores", "roc_curves")
    text: ClassVar = {
        "class": "class",
        "classes": "classes",
        "class_count_prefix": "in",
        "total_row": "All",
        "baseline": "Baseline (no alarms)",
        "error_order": "furthest from the threshold first",
    }
    metric_definitions: ClassVar = METRIC_DEFINITIONS | {
        "roc_auc": "The chance that an anomalous image scores higher than a normal one, at any threshold.",
        "sensitivity": "Also called recall: the fraction of the anomalous images that raise an alarm.",
        "false_alarm_rate": "The fraction of the normal images that raise an alarm. Lower is better.",
    }
    max_expanded_rows = 15
    shows_leaderboard = False
    min_suspect_count = 6  # a defect that sets the threshold does not exceed it
    heatmap_key_title = "Difference from the normal images"

    def format_summary(self, scores: Mapping[str, Any]) -> list[str]:
        if not scores["n_anomalous"]:
            return ["no anomalous images, so detection is untested"]
        if scores["sensitivity"] < _LOW_SENSITIVITY:
            return ["most anomalous images are missed; a higher anomaly.false_alarm_rate detects more"]
        return []

    def check_baseline(self, results: Results) -> Iterator[Caution]:
        interval = results.scores.intervals["roc_auc"]
        if interval and interval.low <= 0.5:
            detail = f"Guessing scores 0.5, and the model's true ROC AUC may be as low as {interval.low:.3f}."
            yield Caution("The model is not clearly better than chance.", detail, "scores")

    def check_results(self, results: Results) -> Iterator[Caution]:
        scores: Any = results.scores
        if not scores.anomalous_count:
            detail = "There are no anomalous images. Evaluate the model on some before you rely on it."
            yield Caution("Detection is untested.", detail, "scores")
        elif scores.sensitivity < _LOW_SENSITIVITY:
            detail = "A higher anomaly.false_alarm_rate detects more."
            for row in self.compare_thresholds(results):
                if row.detection_count >= _LOW_SENSITIVITY * scores.anomalous_count:
                    detail = (
                        f"With --set anomaly.false_alarm_rate={row.target_rate:g}, it would detect "
                        f"{row.detection_count:,} of {scores.anomalous_count:,}, with false alarms for "
                        f"{row.false_alarm_count:,} of {scores.n - scores.anomalous_count:,} normal images."
                    )
                    break
            detail += (
                " A larger --image-size may reveal small defects. With dozens of labelled defects, a "
                "classifier (--task single) is often better."
            )
            yield Caution("The model misses most anomalous images.", detail, "scores")

    def compare_thresholds(self, results: Results) -> list[ThresholdRow]:
        """Return a row for each rate that `results.calibration_scores` are numerous enough for."""
        normal_scores = results.calibration_scores
        rows = []
        for rate in _TARGET_RATES:
            if normal_scores is not None and len(normal_scores) >= count_required_images(rate):
                threshold = compute_conformal_threshold(normal_scores, rate)
                alarm_labels = results.labels[results.probabilities[:, 0] > threshold]
                rows.append(
                    ThresholdRow(rate, threshold, int(alarm_labels.sum()), int(sum(alarm_labels == 0)))
                )
        return rows

    def locate_errors(
        self, labels: np.ndarray, probabilities: np.ndarray, predicted: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return predicted, np.abs(probabilities[:, 0] - 1)

    def select_exemplars(self, results: Results, max_count: int) -> list[tuple[int, int]]:
        """Return detected anomalies that span the range of scores, highest first."""
        order = np.argsort(-results.probabilities[:, 0], kind="stable")
        detected_indices = order[(results.labels & results.answers)[order] == 1].tolist()
        step = len(detected_indices) // _MAX_EXEMPLAR_COUNT + 1
        return [(index, 1) for index in detected_indices[::step]]

    def count_alarms(self, results: Results) -> Sequence[tuple[str, int, int]]:
        """Return the name, image count and alarm count of each class of the data, such as a defect type."""
        labels = results.task.format_labels(results.labels, results.scores.classes)
        names = [
            row.get(SOURCE_CLASS_COLUMN) or label for row, label in zip(results.cells, labels, strict=False)
        ]
        classes, indices = np.unique(names or labels, return_inverse=True)
        alarm_counts = np.bincount(indices, results.answers).astype(int)
        return list(zip(classes.tolist(), np.bincount(indices).tolist(), alarm_counts.tolist(), strict=True))
