"""Metrics, confidence intervals, calibration and decision thresholds, computed on NumPy arrays."""

from visionkit.evaluation.basic_metrics import quick_scores
from visionkit.evaluation.calibration import Reliability, fit_temperature, reliability
from visionkit.evaluation.comparison import Difference, paired_difference
from visionkit.evaluation.intervals import Interval
from visionkit.evaluation.label_errors import rank_label_errors
from visionkit.evaluation.multiclass_metrics import Baseline, ClassScores, Scores, score
from visionkit.evaluation.multilabel_metrics import LabelScores, score_labels
from visionkit.evaluation.operating_point import (
    OperatingScores,
    choose_threshold,
    independent_count,
    positives_needed,
    score_operating_point,
)
from visionkit.evaluation.ranking import roc_curve

__all__ = [
    "Baseline",
    "ClassScores",
    "Difference",
    "Interval",
    "LabelScores",
    "OperatingScores",
    "Reliability",
    "Scores",
    "choose_threshold",
    "fit_temperature",
    "independent_count",
    "paired_difference",
    "positives_needed",
    "quick_scores",
    "rank_label_errors",
    "reliability",
    "roc_curve",
    "score",
    "score_labels",
    "score_operating_point",
]
