"""The distribution of anomaly scores."""

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from visionkit.plots.style import PALETTE, SECONDARY_COLOR, add_legend_below, create_subplots

_BIN_COUNT = 30


def anomaly_scores(labels: ArrayLike, scores: ArrayLike) -> Figure:
    """Plot histograms of the (num_samples,) `scores` of normal (label 0) and anomalous (label 1) images."""
    labels = np.asarray(labels)
    scores = np.asarray(scores)
    figure, (axes,) = create_subplots(1, 4.43, margin=0.9, legend_height=0.22)
    width = max(np.ptp(np.append(scores, 1)), 0.1) / _BIN_COUNT
    # One edge is at the threshold, so that no bar mixes both decisions.
    edges = 1 + width * np.arange((scores.min() - 1) // width, (scores.max() - 1) // width + 2)
    for label in np.unique(labels).tolist():
        values = scores[labels == label]
        name = f"{'anomalous' if label else 'normal'} ({len(values):,})"
        weights = np.full(len(values), 100 / len(values))
        axes.hist(values, edges.tolist(), weights=weights, color=PALETTE[label], alpha=0.6, label=name)
    axes.axvline(1, color=SECONDARY_COLOR, linewidth=1, linestyle="--", label="threshold")
    axes.set(xlabel="Anomaly score", ylabel="Images of the class (%)")
    add_legend_below(axes, column_count=3)
    return figure
