"""The figure builders of a report. The page embeds some figures, and `visionkit.figures` saves all."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from matplotlib.figure import Figure
from numpy.typing import NDArray

from visionkit import plots
from visionkit.evaluation.anomaly_metrics import AnomalyScores
from visionkit.report import selection
from visionkit.report.content import ReportContent, Results
from visionkit.report.error_selection import select_heatmap_errors
from visionkit.report.media import try_load_image
from visionkit.report.selection import PredictionExample
from visionkit.report.task_report import create_task_report
from visionkit.tasks import require_classification
from visionkit.utils.formatting import capitalize_first_letter

_MAX_GRID_IMAGES = 24
_MAX_GRID_COLUMNS = 6
_MAX_ROW_COUNT = 60


def _plot_training_curve(metric: str, content: ReportContent) -> Figure | None:
    if len(content.epochs) < 2 or metric not in ("loss", content.task.history_metric):
        return None
    if content.final_fit:
        return plots.curves(content.epochs, metrics=[metric], validation_label="held-out")
    return plots.curves(content.epochs, metrics=[metric], best_epoch=content.best_epoch)


def _plot_results(name: str, content: ReportContent, *, is_pooled: bool = False) -> Figure | None:
    results = content.pooled_results if is_pooled else content.results
    if not results or name not in ("scores_by", *create_task_report(results.task).figure_names):
        return None
    return _RESULT_PLOTS[name](results)


def _plot_confusion_matrix(results: Results) -> Figure:
    scores: Any = results.scores
    return plots.confusion_matrix(scores.confusion, scores.classes)


def _plot_roc_curves(results: Results) -> Figure | None:
    if isinstance(scores := results.scores, AnomalyScores):
        if scores.roc_auc is None:
            return None
        return plots.roc_curves(results.labels[:, None], results.probabilities, scores.classes[1:])
    aucs = [row.roc_auc for row in results.scores.per_class.values()]
    return plots.roc_curves(results.labels, results.probabilities, results.scores.classes, areas=aucs)


def _plot_calibration(results: Results) -> Figure:
    return plots.calibration(results.labels, results.probabilities)


def _plot_accuracy_coverage(results: Results) -> Figure:
    task = require_classification(results.task, "Selective prediction")
    confidence = task.compute_confidence(results.probabilities, results.answers)
    correct_mask = task.is_correct(results.labels, results.answers)
    policy = results.review_rule
    options = {"target": policy.accuracy, "threshold": policy.threshold} if policy else {}
    return plots.automation(confidence, correct_mask, **options)


def _plot_values(plot: Callable[..., Figure], results: Results) -> Figure:
    scores: Any = results.scores
    margin = scores.interval_width and scores.interval_width / 2
    return plot(results.labels, results.answers, name=scores.classes[0], margin=margin)


def _plot_average_precision(results: Results) -> Figure | None:
    entries = sorted(
        (row.average_precision, f"{name} ({row.support:,})", interval)
        for name, row in results.scores.per_class.items()
        if row.average_precision is not None and (interval := row.intervals["average_precision"])
    )
    rows = {name: (value, *interval) for value, name, interval in entries[:_MAX_ROW_COUNT]}
    return plots.intervals(rows, "Average precision") if rows else None


def _plot_subgroup_scores(results: Results) -> Figure | None:
    if not results.by:
        return None
    key, title = results.task.primary_metric
    is_macro = key in results.task.macro_metrics
    row_scores = {} if is_macro and results.by_overall else {"all": results.scores}
    for column, subgroups in results.by.items():
        if is_macro and column in results.by_overall:  # each column has its own set of classes
            row_scores[f"{column}: all"] = results.by_overall[column].scores
        row_scores |= {f"{column} {value}": subgroup.scores for value, subgroup in subgroups.items()}
    rows = {
        f"{name} ({scores.n:,})": (getattr(scores, key), *interval)
        for name, scores in [*row_scores.items()][:_MAX_ROW_COUNT]
        if getattr(scores, key) is not None and (interval := scores.intervals[key])
    }
    is_percentage = results.task.get_metric_scale(key).is_percentage
    return (
        plots.intervals(rows, capitalize_first_letter(title), is_percentage=is_percentage) if rows else None
    )


def _plot_sample_grid(content: ReportContent) -> Figure | None:
    if not (images := _load_images(content, selection.select_sample_paths(content.label_of))):
        return None
    titles = [content.label_of[path] for path in images]
    return plots.sample_grid([*images.values()], titles, columns=min(_MAX_GRID_COLUMNS, len(images)))


def _plot_errors(content: ReportContent) -> Figure | None:
    return _plot_examples(content, selection.list_errors(content.results)) if content.results else None


def _plot_label_errors(content: ReportContent) -> Figure | None:
    if not (cross_validation := content.cross_validation):
        return None
    return _plot_examples(content, selection.list_label_errors(cross_validation))


def _plot_heatmaps(
    select_examples: Callable[[ReportContent], list[PredictionExample]], content: ReportContent
) -> Figure | None:
    results = content.results
    if not results or not (
        heatmap_rows := selection.compute_example_heatmaps(results, select_examples(content))
    ):
        return None
    examples, images, heatmaps = zip(*heatmap_rows, strict=True)
    title = create_task_report(results.task).heatmap_key_title
    method = " and ".join(results.heatmap_methods)
    color_key: dict[str, Any] = {"key_title": title} if title else {"method": method}
    return plots.evidence_grid(images, heatmaps, *_unpack_examples(examples), **color_key)


def _plot_examples(content: ReportContent, examples: list[PredictionExample]) -> Figure | None:
    image_by_path = _load_images(content, [example.path for example in examples[:_MAX_GRID_IMAGES]])
    if not (
        examples := [example for example in examples[:_MAX_GRID_IMAGES] if example.path in image_by_path]
    ):
        return None
    images = [image_by_path[example.path] for example in examples]
    column_count = min(_MAX_GRID_COLUMNS, len(examples))
    return plots.prediction_grid(images, *_unpack_examples(examples), columns=column_count)


def _unpack_examples(
    examples: Sequence[PredictionExample],
) -> tuple[list[str], list[str], list[float] | None]:
    return (
        [example.prediction for example in examples],
        [example.label for example in examples],
        [example.confidence for example in examples if example.confidence is not None] or None,
    )


def _load_images(content: ReportContent, paths: Sequence[str]) -> dict[str, NDArray[Any]]:
    """Return the (height, width, channels) image of each available path in `paths`."""
    images = {path: try_load_image(content.picture, path) for path in paths}
    return {path: image for path, image in images.items() if image is not None}


_RESULT_PLOTS: dict[str, Callable[[Results], Figure | None]] = {
    "confusion_matrix": _plot_confusion_matrix,
    "roc_curves": _plot_roc_curves,
    "average_precision": _plot_average_precision,
    "scores_by": _plot_subgroup_scores,
    "calibration": _plot_calibration,
    "automation": _plot_accuracy_coverage,
    "predicted_against_true": partial(_plot_values, plots.predicted_against_true),
    "residuals": partial(_plot_values, plots.residuals),
    "anomaly_scores": lambda results: plots.anomaly_scores(results.labels, results.probabilities[:, 0]),
}
# Each key is also the stem of the saved files. A builder returns None if the content lacks its data.
FIGURE_BUILDERS: dict[str, Callable[[ReportContent], Figure | None]] = {
    "loss": partial(_plot_training_curve, "loss"),
    "accuracy": partial(_plot_training_curve, "accuracy"),
    "mean_absolute_error": partial(_plot_training_curve, "mean_absolute_error"),
    **{name: partial(_plot_results, name) for name in _RESULT_PLOTS},
    **{
        f"pooled_{name}": partial(_plot_results, name, is_pooled=True)
        for name in ("confusion_matrix", "roc_curves", "predicted_against_true", "residuals", "scores_by")
    },
    "sample": _plot_sample_grid,
    "mistakes": _plot_errors,
    "evidence_maps": partial(_plot_heatmaps, select_heatmap_errors),
    "label_evidence": partial(_plot_heatmaps, selection.list_exemplars),
    "suspect_labels": _plot_label_errors,
}
