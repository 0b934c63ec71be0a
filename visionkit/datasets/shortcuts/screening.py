"""Fast in-sample scores for all regions and classes, used to select candidates for cross-validation."""

import numpy as np
from scipy.sparse import csr_array

from visionkit.datasets.shortcuts.region_features import (
    COLOR_COUNT,
    PEAK_FEATURE_COUNT,
    REGIONS,
    RegionFeatures,
)
from visionkit.datasets.shortcuts.sample import StratifiedSample
from visionkit.datasets.shortcuts.significance import compute_mcc

# The regions that are searched for a uniform patch. They overlap, and cover the border and the center.
_COLOR_REGION_INDICES = [index for index, region in enumerate(REGIONS) if region.height == region.width == 4]
_REGION_BATCH_SIZE = 32


def screen_regions(features: RegionFeatures, sample: StratifiedSample) -> list[np.ndarray]:
    """Return the linear, peak and color correlations, each of shape (num_regions, num_target_classes)."""
    positive_mask = sample.positive_mask[:, sample.target_classes]
    observed_mask = sample.observed_mask[:, sample.target_classes]
    if sample.is_binary:
        positive_mask = np.column_stack([positive_mask, ~positive_mask])
    scores = [_score_peak_features(features, positive_mask), _score_uniform_colors(features, positive_mask)]
    if sample.is_binary:
        scores = [class_scores.max(1, keepdims=True) for class_scores in scores]
        positive_mask = positive_mask[:, :1]
    return [score_linear_fit(features.pooled_features, positive_mask, observed_mask), *scores]


def score_linear_fit(
    features: np.ndarray, positive_mask: np.ndarray, observed_mask: np.ndarray
) -> np.ndarray:
    """Return the multiple correlation of each region's `features`, with shape (num_regions, num_classes).

    `features` is (num_regions, num_features, num_images); the masks are (num_images, num_classes).
    """
    positive_matrix = csr_array(positive_mask.T.astype(np.float32))
    weights = observed_mask.astype(np.float32)
    positive_counts = positive_mask.sum(0)
    observed_counts = observed_mask.sum(0)
    is_fully_observed = observed_mask.all()
    scores = []
    for values in features:
        whitened_values = (values - values.mean(1, keepdims=True)).T @ compute_whitening_matrix(values).T
        class_sums = positive_matrix @ whitened_values
        if not is_fully_observed:
            class_sums -= (positive_counts / observed_counts)[:, None] * (weights.T @ whitened_values)
        scores.append(np.linalg.norm(class_sums, axis=1))
    return np.array(scores) / np.sqrt(positive_counts * (1 - positive_counts / observed_counts))


def compute_whitening_matrix(features: np.ndarray) -> np.ndarray:
    """Return the regularized (num_features, num_features) whitening of (num_features, num_images) data."""
    deviations = features - features.mean(1, keepdims=True)
    scatter_matrix = deviations @ deviations.T
    scatter_matrix += np.diag(0.01 * scatter_matrix.diagonal() + 1)
    return np.linalg.inv(np.linalg.cholesky(scatter_matrix))


def _score_peak_features(features: RegionFeatures, positive_mask: np.ndarray) -> np.ndarray:
    """Return (num_regions, num_classes) MCCs of predicting the `top_k` images by a single peak feature.

    A linear model over all features has low sensitivity to a small marker. `top_k` approximates the class
    size. `positive_mask` has shape (num_images, num_classes).
    """
    positive_counts = positive_mask.sum(0).astype(float)
    image_count = len(positive_mask)
    rounded_sizes = np.minimum(2 ** (np.round(2 * np.log2(positive_counts)) / 2), image_count - 1).astype(int)
    class_buckets = [
        (count, rounded_sizes == count, csr_array(positive_mask[:, rounded_sizes == count].T))
        for count in np.unique(rounded_sizes)
    ]
    scores = np.empty((len(REGIONS), len(positive_counts)))
    for start in range(0, len(REGIONS), _REGION_BATCH_SIZE):
        batch = slice(start, start + _REGION_BATCH_SIZE)
        peaks = features.pooled_features[batch, :PEAK_FEATURE_COUNT].reshape(-1, image_count)
        sorted_peaks = np.sort(peaks, axis=1)
        for top_k, class_mask, positive_matrix in class_buckets:
            predictions = peaks > sorted_peaks[:, -top_k - 1, None]
            true_positives = (positive_matrix @ predictions.T.astype(np.int16)).astype(float)
            mccs = compute_mcc(
                true_positives, predictions.sum(1), positive_counts[class_mask, None], image_count
            )
            scores[batch, class_mask] = mccs.reshape(len(true_positives), -1, PEAK_FEATURE_COUNT).max(2).T
    return scores


def _score_uniform_colors(features: RegionFeatures, positive_mask: np.ndarray) -> np.ndarray:
    """Return the (num_regions, num_classes) MCCs of each region's most predictive uniform color.

    Only this score detects a low-contrast marker. `positive_mask` has shape (num_images, num_classes).
    """
    positive_counts = positive_mask.sum(0).astype(float)
    image_count = len(positive_mask)
    positive_matrix = csr_array(positive_mask)
    scores = np.zeros((len(REGIONS), len(positive_counts)))
    for index in _COLOR_REGION_INDICES:
        image_indices, colors = features.find_uniform_colors(REGIONS[index])
        incidence = csr_array(
            (np.ones(len(colors)), (colors, image_indices)), shape=(COLOR_COUNT, image_count)
        )
        true_positives = (incidence @ positive_matrix).tocoo()
        mccs = compute_mcc(
            true_positives.data,
            np.diff(incidence.indptr)[true_positives.row],
            positive_counts[true_positives.col],
            image_count,
        )
        np.maximum.at(scores[index], true_positives.col, mccs)
    return scores
