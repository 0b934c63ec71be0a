"""Plots of regression results: predicted against true values, and residuals."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from visionkit.plots.style import BLUE, LIGHT_GRAY, SECONDARY_COLOR, add_legend_below, create_subplots
from visionkit.plots.text import sanitize_text, select_font_families


def predicted_against_true(
    labels: ArrayLike, predicted: ArrayLike, *, name: str = "value", margin: float | None = None
) -> Figure:
    """Plot the (num_samples,) `predicted` values against their `labels`, on equal axes.

    Args:
        name: The name of the quantity, for the axis labels.
        margin: Half the width of the prediction interval, which is drawn as a band.
    """
    figure, axes = _plot_points(labels, predicted, f"True {name}", f"Predicted {name}")
    limits = (min(axes.get_xlim()[0], axes.get_ylim()[0]), max(axes.get_xlim()[1], axes.get_ylim()[1]))
    _add_reference(axes, limits, np.array(limits), margin)
    axes.set_ylim(limits)
    return figure


def residuals(
    labels: ArrayLike, predicted: ArrayLike, *, name: str = "value", margin: float | None = None
) -> Figure:
    """Plot `labels` minus `predicted` against `predicted`. See `predicted_against_true`."""
    differences = np.asarray(labels) - np.asarray(predicted)
    figure, axes = _plot_points(predicted, differences, f"Predicted {name}", "True minus predicted")
    _add_reference(axes, axes.get_xlim(), np.zeros(2), margin)
    return figure


def _plot_points(x: ArrayLike, y: ArrayLike, x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure, (axes,) = create_subplots(1, 4.43, margin=0.9, legend_height=0.22)
    opacity = float(np.clip(300 / np.size(x), 0.05, 0.6))
    axes.scatter(x, y, 14, color=BLUE, alpha=opacity, linewidths=0, zorder=3, rasterized=np.size(x) > 5000)
    for set_label, label in ((axes.set_xlabel, x_label), (axes.set_ylabel, y_label)):
        text = sanitize_text(label, 45)
        set_label(text, fontfamily=select_font_families([text]))
    return figure, axes


def _add_reference(axes: Axes, limits: tuple[float, float], line: np.ndarray, margin: float | None) -> None:
    """Draw the (2,) `line` of exact predictions between the x `limits`, and a band of ±`margin`."""
    axes.plot(limits, line, color=SECONDARY_COLOR, linewidth=1, linestyle="--", label="exact prediction")
    if margin is not None:
        label = "90% prediction interval"
        axes.fill_between(
            limits, line - margin, line + margin, color=LIGHT_GRAY, alpha=0.45, linewidth=0, label=label
        )
    axes.set_xlim(limits)
    add_legend_below(axes, column_count=2)
