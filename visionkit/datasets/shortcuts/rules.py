"""Rules that predict a class from one image region, as a conjunction of thresholds."""

import functools
from dataclasses import dataclass

import numpy as np

from visionkit.datasets.shortcuts.region_features import REGIONS, RegionFeatures
from visionkit.datasets.shortcuts.screening import compute_whitening_matrix
from visionkit.datasets.shortcuts.significance import compute_mcc

_MAX_CONDITION_COUNT = 3
_MIN_MCC_GAIN = 0.02


@dataclass(frozen=True)
class ThresholdRule:
    """Thresholds on a region's features, on a linear combination of them, and on its distances to a color.

    Attributes:
        conditions: `(row, threshold, is_above)` tuples, where `row` indexes `RuleLearner.compute_scores`.
        train_mcc: The Matthews correlation coefficient on the training images.
    """

    coefficients: np.ndarray
    color: int
    conditions: list[tuple[int, float, bool]]
    train_mcc: float


class RuleLearner:
    """A learner of threshold rules for `REGIONS[region_index]`."""

    def __init__(self, features: RegionFeatures, region_index: int) -> None:
        self._features = features
        self._region = REGIONS[region_index]
        self._pooled_features = features.pooled_features[region_index]
        self._color_distances: dict[int, np.ndarray] = {}

    @functools.cached_property
    def _unsupervised_statistics(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        whitening_matrix = compute_whitening_matrix(self._pooled_features)
        return whitening_matrix, *self._features.find_uniform_colors(self._region)

    def compute_scores(self, coefficients: np.ndarray, color: int) -> np.ndarray:
        if color not in self._color_distances:
            self._color_distances[color] = self._features.compute_color_distances(self._region, color)
        linear_scores = coefficients @ self._pooled_features
        return np.vstack([self._pooled_features, linear_scores, self._color_distances[color]])

    def fit_rule(self, targets: np.ndarray, train_mask: np.ndarray, weights: np.ndarray) -> ThresholdRule:
        whitening_matrix, image_indices, colors = self._unsupervised_statistics
        centered_targets = train_mask * (targets - targets[train_mask].mean())
        coefficients = (
            whitening_matrix @ (self._pooled_features @ centered_targets) @ whitening_matrix
        ).astype(np.float32)
        color = int(np.bincount(colors, centered_targets[image_indices], minlength=1).argmax())
        scores = self.compute_scores(coefficients, color)[:, train_mask]
        conditions, train_mcc = _select_conditions(scores, targets[train_mask], weights[train_mask])
        return ThresholdRule(coefficients, color, conditions, train_mcc)

    def apply_rule(self, rule: ThresholdRule) -> np.ndarray:
        scores = self.compute_scores(rule.coefficients, rule.color)
        match_mask = np.ones(scores.shape[1], bool)
        for row, threshold, is_above in rule.conditions:
            match_mask &= (scores[row] > threshold) == is_above
        return match_mask


def _select_conditions(
    scores: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> tuple[list[tuple[int, float, bool]], float]:
    """Greedily select a conjunction of threshold conditions, and return it with its training MCC.

    `scores` has shape (num_scores, num_images); `targets` and `weights` have shape (num_images,).
    """
    conditions: list[tuple[int, float, bool]] = []
    best_mcc = 0.0
    positive_weight = weights[targets].sum()
    total_weight = weights.sum()
    while len(conditions) < _MAX_CONDITION_COUNT and not targets.all():
        order = np.argsort(scores, axis=1)
        sorted_scores = np.take_along_axis(scores, order, axis=1)
        true_positives = (weights * targets)[order].cumsum(1)
        cumulative_weights = weights[order].cumsum(1)
        mcc_below = compute_mcc(true_positives, cumulative_weights, positive_weight, total_weight)
        true_positives_above = true_positives[:, -1:] - true_positives
        mcc_above = compute_mcc(
            true_positives_above,
            cumulative_weights[:, -1:] - cumulative_weights,
            positive_weight,
            total_weight,
        )
        mccs = np.maximum(mcc_below, mcc_above)[:, :-1] * (np.diff(sorted_scores, axis=1) > 0)
        if not mccs.size or mccs.max() < best_mcc + _MIN_MCC_GAIN:
            break
        best_mcc = float(mccs.max())
        # Ties are broken by the widest relative margin, which generalizes best.
        rows, columns = np.nonzero(mccs > best_mcc - 1e-9)
        margins = sorted_scores[rows, columns + 1] - sorted_scores[rows, columns]
        best_index = (margins / (sorted_scores[rows, -1] - sorted_scores[rows, 0])).argmax()
        row = int(rows[best_index])
        column = columns[best_index]
        threshold = float(sorted_scores[row, column : column + 2].mean())
        is_above = bool(mcc_above[row, column] > mcc_below[row, column])
        conditions.append((row, threshold, is_above))
        match_mask = (scores[row] > threshold) == is_above
        scores = scores[:, match_mask]
        targets = targets[match_mask]
        weights = weights[match_mask]
    return conditions, best_mcc
