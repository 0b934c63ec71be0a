"""ROC curves, reliability diagrams and accuracy-coverage curves."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from numpy.typing import ArrayLike

from visionkit.errors import VisionkitError
from visionkit.evaluation import reliability, roc_curve
from visionkit.evaluation.arrays import UNKNOWN_LABEL, validate_label_matrix, validate_model_outputs
from visionkit.evaluation.selective_prediction import compute_risk_coverage
from visionkit.plots.style import BLUE, PALETTE, RED, SECONDARY_COLOR, add_legend_below, create_subplots
from visionkit.plots.text import select_font_families, wrap_text
from visionkit.tasks import MulticlassTask

MAX_CURVE_COUNT = 36


def roc_curves(
    labels: ArrayLike,
    probabilities: ArrayLike,
    classes: Sequence[str],
    *,
    areas: Sequence[float | None] | None = None,
) -> Figure:
    """Plot one-vs-rest ROC curves, and name each in a legend below its panel.

    A panel has up to six curves. More are sorted by increasing AUC, and only the first 36 are drawn.

    Args:
        labels: True class indices, shape (num_samples,), or a (num_samples, num_classes) label matrix.
        probabilities: Shape (num_samples, num_classes).
        classes: The class names. A class without positives or without negatives has no curve.
        areas: Each class's AUC for the legend, if it was computed before `probabilities` was rounded.
    """
    label_matrix, scores = _validate_roc_inputs(labels, probabilities)
    if len(classes) != scores.shape[1]:
        raise VisionkitError(
            f"`classes` has {len(classes)} names, but `probabilities` has shape {scores.shape}."
        )
    curves = {}
    aucs = {}
    for index in np.flatnonzero((label_matrix == 1).any(axis=0) & (label_matrix == 0).any(axis=0)).tolist():
        observed_mask = label_matrix[:, index] != UNKNOWN_LABEL
        fpr, tpr = roc_curve(scores[observed_mask, index], label_matrix[observed_mask, index] == 1)
        aucs[index] = (areas and areas[index]) or float(np.trapezoid(tpr, fpr))
        # Downsample to steps of 1/500, which is visually lossless and keeps vector files small.
        point_indices = np.unique(((fpr + tpr) * 500).round(), return_index=True)[1]
        curves[index] = np.column_stack([fpr, tpr])[np.append(point_indices, -1)]
    class_indices = [*aucs] if len(aucs) <= len(PALETTE) else sorted(aucs, key=aucs.__getitem__)
    legend_labels = {
        # The quotation mark also prevents matplotlib from hiding a name that starts with an underscore.
        index: f"AUC {aucs[index]:.3f}: “{wrap_text(classes[index], 36, 3)}”"
        for index in class_indices[:MAX_CURVE_COUNT]
    }
    panels = np.array_split([*legend_labels], math.ceil(len(legend_labels) / len(PALETTE)) or 1)
    line_count = max(sum(legend_labels[index].count("\n") + 1 for index in panel) for panel in panels)
    figure, subplots = _create_unit_square_axes(
        "False positive rate (1 - specificity)", "Sensitivity (recall)", len(panels), 0.19 * line_count
    )
    if not curves:
        subplots[0].text(0.05, 0.9, "Undefined: all images are of one class", color=SECONDARY_COLOR)
        return figure
    font_families = select_font_families(legend_labels.values())
    for axes, panel in zip(subplots, panels, strict=True):
        for index, color in zip(panel, PALETTE, strict=False):
            axes.plot(*curves[index].T, color=color, linewidth=1.6, label=legend_labels[index])
        add_legend_below(axes, families=font_families)
    if len(curves) > MAX_CURVE_COUNT:
        title = f"The {MAX_CURVE_COUNT} of {len(curves):,} classes with the lowest AUC"
        subplots[0].set_title(title, loc="left", fontsize=9)
    return figure


def calibration(labels: ArrayLike, probabilities: ArrayLike) -> Figure:
    """Plot a reliability diagram: accuracy against confidence, with overconfidence below the diagonal.

    Args:
        labels: True class indices, shape (num_samples,), or a (num_samples, num_classes) label matrix.
        probabilities: Shape (num_samples, num_classes).
    """
    bins = reliability(labels, probabilities)
    axis_labels = ("Confidence (numbers: predictions per bin)", "Accuracy")
    if np.ndim(labels) == 2:
        axis_labels = ("Probability (numbers: predictions per bin)", "Fraction of positives")
    figure, (axes,) = _create_unit_square_axes(*axis_labels)
    axes.plot(bins.confidence, bins.accuracy, color=BLUE, linewidth=1, alpha=0.5)
    marker_sizes = 12 + 150 * bins.counts / bins.counts.max()
    axes.scatter(bins.confidence, bins.accuracy, marker_sizes, color=BLUE, zorder=3, clip_on=False)
    text_style: dict[str, Any] = {"ha": "right", "fontsize": 8, "color": SECONDARY_COLOR}
    for x, y, count, marker_size in zip(
        bins.confidence, bins.accuracy, bins.counts, marker_sizes, strict=True
    ):
        offset = (-1 - np.sqrt(marker_size) / 3, 2 + np.sqrt(marker_size) / 3)
        axes.annotate(f"{count:,}", (x, y), xytext=offset, textcoords="offset points", **text_style)
    axes.set_title(f"Expected calibration error {bins.error:.1%}", loc="left", fontsize=9, pad=10)
    return figure


def automation(
    certainty: ArrayLike, right: ArrayLike, *, target: float | None = None, threshold: float | None = None
) -> Figure:
    """Plot the accuracy of the most confident predictions against their coverage (selective prediction).

    Args:
        certainty: Each prediction's confidence, shape (num_samples,).
        right: Whether each prediction is correct, shape (num_samples,).
        target: The target accuracy.
        threshold: The minimum confidence at which a prediction is accepted without review.
    """
    confidences, accepted_counts, error_counts = compute_risk_coverage(
        np.asarray(certainty, float), np.asarray(right, bool)
    )
    coverage = accepted_counts / accepted_counts[-1]
    accuracy = 1 - error_counts / accepted_counts
    figure, (axes,) = create_subplots(1, 3.3)
    indices = np.unique(np.linspace(0, len(coverage) - 1, 500).astype(int))
    axes.plot([0, *coverage[indices]], [accuracy[0], *accuracy[indices]], color=BLUE, linewidth=1.6)
    if target is not None:
        axes.axhline(target, color=SECONDARY_COLOR, linewidth=0.8, linestyle="--", label="target")
    if threshold is not None and (index := np.count_nonzero(confidences >= threshold) - 1) >= 0:
        axes.scatter(coverage[index], accuracy[index], color=RED, zorder=3, clip_on=False, label="threshold")
    if target is not None:
        axes.legend(frameon=False, fontsize=9, loc="lower left")
    y_min = max(min(accuracy[coverage >= 0.05].min(), target or 1) - 0.02, 0)
    axes.set(xlim=(0, 1.01), ylim=(y_min, 1 + 0.03 * (1 - y_min)))
    axes.set(xlabel="Coverage (predictions accepted)", ylabel="Accuracy when accepted")
    axes.locator_params(axis="y", nbins=6, steps=[1, 2, 5, 10])
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return figure


def _validate_roc_inputs(labels: ArrayLike, probabilities: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the label matrix and the probabilities, both of shape (num_samples, num_classes)."""
    if np.ndim(labels) == 2:
        return validate_label_matrix(labels), np.asarray(probabilities)
    targets, scores = validate_model_outputs(labels, probabilities)
    return MulticlassTask().to_label_matrix(targets, scores.shape[1]), scores


def _create_unit_square_axes(
    x_label: str, y_label: str, subplot_count: int = 1, legend_height: float = 0
) -> tuple[Figure, list[Axes]]:
    figure, subplots = create_subplots(subplot_count, 4.4, legend_height=legend_height, column_count=2)
    for axes in subplots:
        axes.plot([0, 1], [0, 1], color=SECONDARY_COLOR, linewidth=0.8, linestyle="--")
        axes.set(xlim=(-0.01, 1.01), ylim=(-0.01, 1.01), xlabel=x_label, ylabel=y_label)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
    return figure, subplots
