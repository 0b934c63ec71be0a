"""Reliability diagrams, expected calibration error (ECE) and temperature scaling."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from visionkit.evaluation import arrays
from visionkit.evaluation.arrays import UNKNOWN_LABEL, Floats, Indices, Mask

BIN_COUNT = 10
TEMPERATURE_RANGE = (0.05, 100.0)
TEMPERATURE_TOLERANCE = 1e-4
_MASKED_LOGIT_THRESHOLD = -1000
_MAX_LOGIT_COUNT = 5_000_000


@dataclass(frozen=True)
class Reliability:
    """The mean confidence, accuracy and sample count of each non-empty bin, of shape (num_bins,)."""

    confidence: Floats
    accuracy: Floats
    counts: Indices

    @property
    def error(self) -> float:
        """The expected calibration error (ECE): the mean absolute difference of confidence and accuracy."""
        return float(np.average(np.abs(self.confidence - self.accuracy), weights=self.counts))

    @property
    def chance_error(self) -> float:
        """The approximate ECE of a perfectly calibrated model at this sample size."""
        standard_errors = np.sqrt(np.maximum(self.confidence * (1 - self.confidence), 0) / self.counts)
        return float(np.average(standard_errors, weights=self.counts)) * math.sqrt(2 / math.pi)


def reliability(labels: ArrayLike, probabilities: ArrayLike) -> Reliability:
    """Group the samples into ten equal-width bins by their highest class probability.

    Args:
        labels: True class indices, shape (num_samples,). With a (num_samples, num_classes) label matrix,
            each observed entry is binned by its probability, and `accuracy` is the fraction of positives.
        probabilities: Shape (num_samples, num_classes).
    """
    if np.ndim(labels) == 2:
        label_matrix = arrays.validate_label_matrix(labels)
        observed_mask = label_matrix != UNKNOWN_LABEL
        return _bin_by_confidence(np.asarray(probabilities)[observed_mask], label_matrix[observed_mask] == 1)
    targets, probabilities = arrays.validate_model_outputs(labels, probabilities)
    return _bin_by_confidence(probabilities.max(axis=1), probabilities.argmax(axis=1) == targets)


def _bin_by_confidence(confidence: Floats, correct_mask: Mask) -> Reliability:
    bin_indices = np.clip((confidence * BIN_COUNT).astype(np.intp), 0, BIN_COUNT - 1)
    _, bin_indices, bin_counts = np.unique(bin_indices, return_inverse=True, return_counts=True)
    return Reliability(
        np.bincount(bin_indices, confidence) / bin_counts,
        np.bincount(bin_indices, correct_mask) / bin_counts,
        bin_counts,
    )


def fit_temperature(logits: ArrayLike, labels: ArrayLike) -> float:
    """Return the temperature T that minimizes the cross-entropy of `softmax(logits / T)`.

    The targets are smoothed to (num_samples + 1) / (num_samples + 2), as in Platt scaling. Otherwise a
    validation set without errors would drive T to zero and every confidence to 100%.

    Args:
        logits: Validation logits, shape (num_samples, num_classes).
        labels: True class indices, shape (num_samples,).
    """
    targets, logits = arrays.validate_model_outputs(labels, logits, "logits")
    sample_count, num_classes = logits.shape
    if logits.size > _MAX_LOGIT_COUNT:  # A subsample is sufficient to fit the temperature.
        indices = np.random.default_rng(0).permutation(sample_count)[: 1 + _MAX_LOGIT_COUNT // num_classes]
        targets = targets[indices]
        logits = logits[indices]
    logits = logits - logits.max(axis=1, keepdims=True)
    true_logits = logits[np.arange(len(targets)), targets]
    # Exclude masked classes from label smoothing: their very negative logits would dominate `target_logit`.
    is_active = (logits.max(axis=0) > _MASKED_LOGIT_THRESHOLD) | np.isin(np.arange(num_classes), targets)
    false_logits = (logits.sum(axis=1, where=is_active) - true_logits) / max(int(is_active.sum()) - 1, 1)
    target_logit = np.mean(true_logits + (false_logits - true_logits) / (sample_count + 2))
    if not logits.any():
        return 1.0
    # Bisection: the loss is convex in 1 / T, and minimal where `expected_logit` equals `target_logit`.
    low, high = TEMPERATURE_RANGE
    while high / low > 1 + TEMPERATURE_TOLERANCE:
        midpoint = math.sqrt(low * high)
        exponentials = np.exp(logits / midpoint)
        expected_logit = np.mean(np.einsum("nc,nc->n", exponentials, logits) / exponentials.sum(axis=1))
        low, high = (midpoint, high) if expected_logit > target_logit else (low, midpoint)
    return math.sqrt(low * high)
