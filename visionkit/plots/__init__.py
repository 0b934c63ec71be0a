"""Matplotlib figures from NumPy arrays. They need no display, bypass pyplot, and render in notebooks."""

from visionkit.plots.anomaly import anomaly_scores
from visionkit.plots.confusion import confusion_matrix
from visionkit.plots.grids import (
    augmentation_preview,
    evidence_grid,
    mask_sheet,
    prediction_grid,
    sample_grid,
)
from visionkit.plots.overlay import overlay_heatmap
from visionkit.plots.probabilities import automation, calibration, roc_curves
from visionkit.plots.regression import predicted_against_true, residuals
from visionkit.plots.scores import intervals
from visionkit.plots.training import curves

__all__ = [
    "anomaly_scores",
    "augmentation_preview",
    "automation",
    "calibration",
    "confusion_matrix",
    "curves",
    "evidence_grid",
    "intervals",
    "mask_sheet",
    "overlay_heatmap",
    "predicted_against_true",
    "prediction_grid",
    "residuals",
    "roc_curves",
    "sample_grid",
]
