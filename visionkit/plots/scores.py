"""Forest plots of metrics with their confidence intervals."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from visionkit.plots.style import BLUE, TEXT_COLOR, create_subplots
from visionkit.plots.text import measure_text_width, sanitize_text, select_font_families


def intervals(
    rows: Mapping[str, tuple[float, float, float]], title: str, *, is_percentage: bool = True
) -> Figure:
    """Plot one row per entry of `rows`, which maps a name to `(value, lower bound, upper bound)`."""
    names = [sanitize_text(name, 64) for name in rows]
    values, lower_bounds, upper_bounds = np.array([*rows.values()]).T
    height = 0.9 + 0.24 * max(len(rows), 3)
    figure, (axes,) = create_subplots(1, height, margin=0.5 + 0.068 * max(map(measure_text_width, names)))
    axes.hlines(range(len(rows)), lower_bounds, upper_bounds, color=BLUE, linewidth=1.6, alpha=0.6)
    axes.scatter(values, range(len(rows)), 22, color=BLUE, zorder=3, clip_on=False)
    axes.set_yticks(range(len(rows)), names, fontfamily=select_font_families(names), color=TEXT_COLOR)
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel=f"{title} (95% confidence interval)")
    axes.locator_params(axis="x", nbins=5, steps=[1, 2, 5, 10])
    if is_percentage:
        axes.set_xlim(right=min(axes.get_xlim()[1], 1.002))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure
