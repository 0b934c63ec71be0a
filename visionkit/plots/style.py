"""The shared figure style. Layouts are fixed in inches, because a layout engine would render twice."""

import io
import math
import textwrap
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation

TEXT_COLOR = "#1c2530"
SECONDARY_COLOR = "#66717e"
LIGHT_GRAY = "#c9d0d8"
# Distinguishable under all common color vision deficiencies.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
BLUE, RED, GREEN = PALETTE[:3]


class NotebookFigure(Figure):
    """A figure that renders in Jupyter. A plain `Figure` requires pyplot's inline backend for that."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def add_axes_in_inches(figure: Figure, left: float, bottom: float, width: float, height: float) -> Axes:
    x_inches, y_inches = figure.get_size_inches()
    return figure.add_axes((left / x_inches, bottom / y_inches, width / x_inches, height / y_inches))


def create_subplots(
    subplot_count: int,
    height: float,
    margin: float = 0.75,
    *,
    legend_height: float = 0,
    column_count: int | None = None,
) -> tuple[Figure, list[Axes]]:
    """Create `subplot_count` axes with grid lines, by default in one row.

    `margin` is the space to the left of each, and `legend_height` the extra space below it, in inches.
    """
    column_count = min(column_count or subplot_count, subplot_count)
    width = 3.85 + margin
    row_height = height + legend_height
    total_height = row_height * math.ceil(subplot_count / column_count)
    figure = NotebookFigure(figsize=(width * column_count, total_height))
    subplots = []
    for index in range(subplot_count):
        row, column = divmod(index, column_count)
        bottom = total_height - row * row_height - height + 0.52
        subplots.append(add_axes_in_inches(figure, width * column + margin, bottom, 3.63, height - 0.8))
    for axes in subplots:
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color(LIGHT_GRAY)
        axes.tick_params(which="both", length=0, pad=5, labelsize=9, labelcolor=SECONDARY_COLOR)
        axes.grid(color="#e9edf1", linewidth=0.8)
        axes.set_axisbelow(True)
    return figure, subplots


def add_legend_below(axes: Axes, column_count: int = 1, families: Sequence[str] = ("sans-serif",)) -> None:
    """Add the legend below the x-axis label, where it covers no data. The figure must have room for it."""
    transform = axes.transAxes + ScaledTranslation(0, -0.5, axes.figure.dpi_scale_trans)
    axes.legend(
        loc="upper left",
        bbox_to_anchor=(0, 0),
        bbox_transform=transform,
        ncols=column_count,
        prop={"family": families, "size": 8.5},
        frameon=False,
        borderaxespad=0,
        borderpad=0,
        columnspacing=1.2,
    )


def add_footnote(figure: Figure, text: str) -> None:
    """Add `text` below `figure`. It is visible only when saved with a tight bounding box."""
    lines = textwrap.fill(text, int(16 * figure.get_figwidth()))
    figure.text(0.02, 0, lines, va="top", fontsize=8, color=RED, parse_math=False)
