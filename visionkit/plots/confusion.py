"""The confusion matrix plot."""

from collections.abc import Sequence

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from numpy.typing import ArrayLike

from visionkit.errors import VisionkitError
from visionkit.plots.style import LIGHT_GRAY, TEXT_COLOR, NotebookFigure, add_axes_in_inches
from visionkit.plots.text import measure_text_width, sanitize_text, select_font_families

MAX_ANNOTATED_CLASSES = 20
MAX_NAMED_CLASSES = 100


def confusion_matrix(matrix: ArrayLike, classes: Sequence[str]) -> Figure:
    """Plot a confusion matrix. Colors are normalized by row, so that rare classes are visible.

    Counts are printed for up to 20 classes, and names for up to 100. Larger matrices show class indices.

    Args:
        matrix: Counts of shape (num_classes, num_classes), indexed by true class, then predicted class.
        classes: The class names.
    """
    counts = np.asarray(matrix)
    num_classes = len(classes)
    if counts.shape != (num_classes, num_classes):
        raise VisionkitError(
            f"`matrix` must have shape ({num_classes}, {num_classes}) to match `classes`; got {counts.shape}."
        )
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1e-12)
    should_show_counts = num_classes <= MAX_ANNOTATED_CLASSES
    names = [sanitize_text(name, 64) for name in classes] if num_classes <= MAX_NAMED_CLASSES else []
    axes_size = max(3.0, 0.5 * num_classes) if should_show_counts else min(max(6.0, 0.12 * num_classes), 12.0)
    font_size = 9.0 if should_show_counts else min(9.0, 58 * axes_size / (len(names) or 1))
    label_width = max(map(measure_text_width, names), default=4) * font_size * 0.0088
    is_horizontal = not names or label_width < axes_size / num_classes
    left_margin = label_width + 0.55
    bottom_margin = 0.65 if is_horizontal else left_margin

    figure = NotebookFigure(figsize=(left_margin + axes_size + 1.1, bottom_margin + axes_size + 0.2))
    axes = add_axes_in_inches(figure, left_margin, bottom_margin, axes_size, axes_size)
    # A square-root color scale keeps error rates of a few percent visible next to the diagonal.
    image = axes.imshow(fractions, cmap="Blues", norm=PowerNorm(0.5, 0, 1), interpolation="nearest")
    axes.spines[:].set_color(LIGHT_GRAY)
    axes.tick_params(length=0, labelsize=font_size)
    suffix = "" if names else " (index)"
    axes.set(xlabel=f"Predicted class{suffix}", ylabel=f"True class{suffix}")
    if names:
        fonts = select_font_families(names)
        axes.set_xticks(range(num_classes), names, fontfamily=fonts, rotation=0 if is_horizontal else 90)
        axes.set_yticks(range(num_classes), names, fontfamily=fonts)
    if should_show_counts:
        for (row, column), count in np.ndenumerate(counts):
            default_color = TEXT_COLOR if count else LIGHT_GRAY
            color = "white" if fractions[row, column] > 0.4 else default_color
            text = f"{count:,.0f}" if count == int(count) else f"{count:.2f}"
            axes.text(column, row, text, ha="center", va="center", fontsize=font_size, color=color)
    colorbar = add_axes_in_inches(
        figure, left_margin + axes_size + 0.15, bottom_margin + axes_size - 3, 0.12, 3
    )
    figure.colorbar(
        image, cax=colorbar, ticks=[0, 0.05, 0.25, 0.5, 1], format=PercentFormatter(1, decimals=0)
    )
    colorbar.set_ylabel("Fraction of the true class", fontsize=9)
    colorbar.tick_params(length=0, labelsize=8)
    colorbar.spines[:].set_visible(False)
    return figure
