"""Metrics and significance tests for one feature's out-of-fold predictions of a class."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

# With two balanced classes, a feature that occurs only in half of one class has an MCC of 0.58.
_MIN_MCC = 0.5
_SIGNIFICANCE_LEVEL = 0.002
# Regions have stricter thresholds, because natural backgrounds also correlate with the class.
_MIN_REGION_MCC = 0.6
_MIN_CENTER_MARGIN, _MAX_CENTER_MARGIN = 0.1, 0.35


def compute_mcc(true_positives: Any, predicted_positives: Any, positives: Any, total: Any) -> Any:
    """Compute the Matthews correlation coefficient, which unlike accuracy is 0 for any random classifier."""
    product = predicted_positives * (total - predicted_positives) * positives * (total - positives)
    return (true_positives * total - predicted_positives * positives) / np.sqrt(np.maximum(product, 1e-6))


@dataclass(frozen=True)
class RuleEvaluation:
    """Out-of-fold predictions for a `StratifiedSample`. The arrays have shape (num_samples,).

    Attributes:
        classes: The predicted class, or several that the feature jointly separates from the rest.
        targets: Whether each image has one of `classes`.
        predictions: The output of the rule that was fitted without the image's group.
        weights: The sample weights, with 0 for excluded images.
        log_hypothesis_count: The log of the number of tested hypotheses, for Bonferroni correction.
    """

    classes: tuple[int, ...]
    targets: np.ndarray
    predictions: np.ndarray
    weights: np.ndarray
    log_hypothesis_count: float

    def _count_outcomes(self, weights: np.ndarray) -> tuple[Any, Any, Any, Any]:
        true_positives = weights[self.targets & self.predictions].sum()
        return true_positives, weights[self.predictions].sum(), weights[self.targets].sum(), weights.sum()

    @cached_property
    def mcc(self) -> float:
        return float(compute_mcc(*self._count_outcomes(self.weights)))

    @property
    def sensitivity(self) -> float:
        true_positives, _, positives, _ = self._count_outcomes(self.weights)
        return float(true_positives / positives) if true_positives else 0.0

    @property
    def precision(self) -> float:
        true_positives, predicted_positives, _, _ = self._count_outcomes(self.weights)
        return float(true_positives / predicted_positives) if true_positives else 0.0

    @property
    def prevalence(self) -> float:
        return float(np.average(self.targets, weights=self.weights))

    @property
    def normalized_precision(self) -> float:
        """The precision, rescaled so that a random classifier scores 0 and a perfect one 1."""
        return (self.precision - self.prevalence) / max(1 - self.prevalence, 1e-9)

    @property
    def standard_error(self) -> float:
        """The approximate standard error of `mcc`, which depends on the size of the minority class."""
        _, _, positive_count, sample_count = self._count_outcomes(self.weights > 0)
        return 0.5 / math.sqrt(max(min(positive_count, sample_count - positive_count), 1))

    @property
    def mcc_threshold(self) -> float:
        return _MIN_MCC + 2 * self.standard_error

    @property
    def is_significant(self) -> bool:
        """Whether Fisher's exact test is significant after Bonferroni correction."""
        true_positives, predicted_count, positives, total = map(int, self._count_outcomes(self.weights > 0))
        log_terms = [
            compute_log_binomial(positives, overlap)
            + compute_log_binomial(total - positives, predicted_count - overlap)
            for overlap in range(true_positives, min(predicted_count, positives) + 1)
        ]
        log_p_value = np.logaddexp.reduce(log_terms) - compute_log_binomial(total, predicted_count)
        return bool(log_p_value + self.log_hypothesis_count < math.log(_SIGNIFICANCE_LEVEL))

    @property
    def is_predictive(self) -> bool:
        return self.mcc >= self.mcc_threshold and self.is_significant

    @property
    def max_center_mcc(self) -> float:
        """The exclusive upper bound on the center region's MCC in `is_stronger_than`.

        `margin` increases as precision decreases: false positives indicate a background, not a marker.
        """
        margin = min(_MIN_CENTER_MARGIN + 1.5 * (1 - self.normalized_precision), _MAX_CENTER_MARGIN)
        return self.mcc - margin - self.standard_error

    def is_stronger_than(self, center_result: RuleEvaluation) -> bool:
        return self.mcc >= _MIN_REGION_MCC and center_result.mcc < self.max_center_mcc

    def exclude_images(self, image_mask: np.ndarray) -> Self:
        return replace(self, weights=self.weights * ~image_mask)

    def invert_classes(self, other_class: int) -> Self:
        """Return the equivalent evaluation for `other_class` of a binary task."""
        return replace(self, classes=(other_class,), targets=~self.targets, predictions=~self.predictions)


def compute_log_binomial(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


@dataclass(frozen=True)
class ShortcutCandidate:
    """A feature's evaluation, with the text to report if it is confirmed.

    Attributes:
        family: `file`, `column` or `region`.
        feature_name: The feature's display name.
        description: A clause that compares the feature's values in the positive and negative images.
        is_confirmed: Whether the feature is a shortcut.
        box: A region's left, top, right and bottom, as fractions of the image size.
        center_evaluation: The evaluation of the best center region, if this region was compared with it.
    """

    evaluation: RuleEvaluation
    family: str
    feature_name: str
    description: str = ""
    is_confirmed: bool = False
    box: tuple[float, float, float, float] | None = None
    center_evaluation: RuleEvaluation | None = None

    def is_explained_by(self, other: ShortcutCandidate) -> bool:
        """Return whether this candidate is rejected after excluding the positive images of `other`.

        In that case it may detect only the absence of the marker of `other`.
        """
        evaluation = self.evaluation.exclude_images(other.evaluation.targets)
        center_result = self.center_evaluation
        if center_result and not evaluation.is_stronger_than(
            center_result.exclude_images(other.evaluation.targets)
        ):
            return True
        return not evaluation.is_predictive
