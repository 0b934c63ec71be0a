"""Training curves: loss and accuracy by epoch."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from visionkit.errors import VisionkitError
from visionkit.plots.style import (
    BLUE,
    LIGHT_GRAY,
    RED,
    SECONDARY_COLOR,
    TEXT_COLOR,
    add_legend_below,
    create_subplots,
)
from visionkit.plots.text import sanitize_text, select_font_families

HistoryRows = Sequence[Mapping[str, Any]]
Stages = Sequence[tuple[str, HistoryRows]]


def curves(
    history: HistoryRows,
    *,
    metrics: Sequence[str] = ("loss", "accuracy"),
    best_epoch: int | None = None,
    validation_label: str = "validation",
) -> Figure:
    """Plot the training and validation curves of each metric, with the stage boundaries.

    Args:
        history: One row per epoch, with `epoch` and any of `stage`, `train_<metric>` and `val_<metric>`.
        metrics: The metric names, each of which gets a subplot.
        best_epoch: The epoch of the selected checkpoint, marked with a vertical line.
        validation_label: The legend label of the `val_<metric>` curve.
    """
    if len(history) == 0:
        raise VisionkitError("`history` is empty. Train for at least one epoch before plotting.")
    figure, subplots = create_subplots(len(metrics), 3.3, legend_height=0.22)
    stages = [(name, list(rows)) for name, rows in groupby(history, lambda row: row.get("stage", ""))]
    for axes, metric in zip(subplots, metrics, strict=True):
        for key, label, color in (
            (f"train_{metric}", "training", BLUE),
            (f"val_{metric}", validation_label, RED),
        ):
            if points := _list_points(stages, key):
                marker = "o" if len(history) <= 30 or any(len(rows) == 1 for _, rows in stages) else ""
                axes.plot(*zip(*points, strict=True), color=color, label=label, marker=marker, markersize=3.5)
        if best_epoch is not None:
            axes.axvline(best_epoch, color=TEXT_COLOR, linewidth=1, linestyle=":", label="selected epoch")
        if axes.lines:
            add_legend_below(axes, column_count=3)
        _mark_stages(axes, stages, len(history))
        axes.set_xlim(history[0]["epoch"] - 0.5, history[-1]["epoch"] + 0.5)
        axes.xaxis.set_major_locator(MaxNLocator(nbins=7, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        axes.set(xlabel="Epoch", ylabel=metric.replace("_", " ").capitalize())
        if "accuracy" in metric:
            axes.yaxis.set_major_locator(MaxNLocator(nbins=6, steps=[1, 2, 5, 10]))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
            y_min, y_max = axes.get_ylim()
            axes.set_ylim(y_min, min(y_max, 1 + 0.03 * (y_max - y_min)))
    return figure


def _list_points(stages: Stages, key: str) -> list[tuple[float, float]]:
    """Return the (epoch, value) pairs of `key`. NaN separates the stages, which may train other weights."""
    points = []
    for _, rows in stages:
        if stage_points := [(row["epoch"], row[key]) for row in rows if row.get(key) is not None]:
            points += [(math.nan, math.nan), *stage_points]
    return points[1:]


def _mark_stages(axes: Axes, stages: Stages, epoch_count: int) -> None:
    if len(stages) == 1:
        return
    for index, (name, rows) in enumerate(stages):
        first_epoch = rows[0]["epoch"]
        last_epoch = rows[-1]["epoch"]
        if index:
            axes.axvline(first_epoch - 0.5, color=LIGHT_GRAY, linewidth=1.2, zorder=1)
        text = sanitize_text(name, max(8, 50 * len(rows) // epoch_count))
        label = axes.text((first_epoch + last_epoch) / 2, 1.02, text, transform=axes.get_xaxis_transform())
        label.set(ha="center", fontsize=8.5, fontfamily=select_font_families([text]), color=SECONDARY_COLOR)
