"""The drift test: whether the mean statistics of a batch differ from those of a model's held-out images."""

import base64
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from visionkit.images.statistics import STATISTIC_NAMES
from visionkit.utils.schema import declare_stored_keys

MIN_IMAGE_COUNT = 10
CLASS_MIX = "class_mix"
FEATURES = "features"
# The standard deviation of a mean's change that is not drift: absolute, and relative to that of the images.
# It absorbs quantization and re-encoding, and keeps a large batch from detecting a negligible change.
_ABSOLUTE_TOLERANCE = 0.01
_RELATIVE_TOLERANCE = 0.1
# Two images count as one observation if they are nearer than this fraction of independent pairs.
_CLOSE_PAIR_QUANTILE = 0.005
_MAX_PAIRED_IMAGES = 1000
_MIN_DEGREES_OF_FREEDOM = 6
_RIDGE_STRENGTH = 0.01


class ImageMeasurements(NamedTuple):
    """What the drift test needs from each image. Every array has one row for each image.

    Attributes:
        statistics: The `STATISTIC_NAMES`, followed by feature statistics. NaN omits a reference value.
        coordinates: The features' principal components, for finding similar images.
        probabilities: The calibrated class probabilities.
        confidences: The (num_images,) probabilities that the predictions are correct.
    """

    statistics: np.ndarray
    coordinates: np.ndarray
    probabilities: np.ndarray
    confidences: np.ndarray


class MeanTests(NamedTuple):
    """The test of each column of `statistics` and `probabilities`. The vectors have shape (num_columns,).

    Attributes:
        changes: The batch means minus the reference means.
        z_scores: The (num_images, num_columns) deviations that the class mix does not explain.
        joint_class_p_value: Of all classes together, which detects a small change in each of many.
    """

    names: list[str]
    p_values: np.ndarray
    changes: np.ndarray
    z_scores: np.ndarray
    joint_class_p_value: float


@declare_stored_keys(
    "image_count", "group_count", "accuracy", "confidence", "close_distance", "width", "table"
)
@dataclass(frozen=True)
class DriftReference:
    """Aggregate statistics of a model's held-out images. No value belongs to a single image.

    Attributes:
        accuracy: The fraction of correct predictions.
        confidence: Their mean confidence.
        close_distance: The squared distance of `coordinates` below which two images are not independent.
        column_count: The number of statistics and classes.
        encoded_table: Little-endian float32 rows in base64: the means, the variances, the group variances
            (n times the variance of a mean of n images), the variances of the means, and then each class's
            coefficients of the statistics.
    """

    image_count: int
    group_count: int
    accuracy: float
    confidence: float
    close_distance: float
    column_count: int
    encoded_table: str = field(repr=False)

    @classmethod
    def fit(
        cls, images: ImageMeasurements, label_matrix: np.ndarray, correct_mask: np.ndarray, groups: np.ndarray
    ) -> DriftReference:
        """Summarize `images`. `label_matrix` is (num_images, num_classes), and the others (num_images,)."""
        values = np.hstack([images.statistics, images.probabilities], dtype=np.float64)
        is_observed = np.isfinite(values)
        counts = is_observed.sum(axis=0)
        means = np.nanmean(values, axis=0)
        deviations = np.nan_to_num(values - means)
        statistic_count = images.statistics.shape[1]
        statistics, probabilities = np.hsplit(deviations, [statistic_count])
        coefficients = _fit_class_effects(
            statistics * len(values) / counts[:statistic_count], probabilities, label_matrix
        )
        residuals = _remove_class_effects(deviations, coefficients) * is_observed
        group_ids = np.unique(groups, return_inverse=True)[1]
        group_count = int(group_ids.max()) + 1
        variances = (residuals**2).sum(axis=0) / np.maximum(counts - 1, 1)
        group_sums = np.stack([np.bincount(group_ids, column) for column in residuals.T], axis=1)
        group_variances = (group_sums**2).sum(axis=0) / counts * group_count / max(group_count - 1, 1)
        group_variances = np.maximum(group_variances, variances)
        distances = _compute_pair_distances(images.coordinates)
        paired_ids = _sample_rows(group_ids)
        independent_distances = distances[paired_ids[:, None] != paired_ids]
        table = [means, variances, group_variances, group_variances / counts, coefficients.ravel()]
        return cls(
            len(values),
            group_count,
            float(correct_mask.mean()),
            float(images.confidences.mean()),
            float(np.quantile(independent_distances, _CLOSE_PAIR_QUANTILE)) if group_count > 1 else 0.0,
            len(means),
            base64.b64encode(np.concatenate(table).astype("<f4").tobytes()).decode(),
        )

    @cached_property
    def _table(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.encoded_table), "<f4").astype(np.float64)

    def test_means(self, images: ImageMeasurements) -> MeanTests:
        """Compare the means of `images` with the reference, by two-sided t-tests that allow for groups."""
        moments, coefficients = np.split(self._table, [4 * self.column_count])
        means, variances, group_variances, mean_variances = moments.reshape(4, -1)
        image_count, class_count = images.probabilities.shape
        statistic_count = images.statistics.shape[1]
        deviations = np.hstack([images.statistics, images.probabilities]) - means
        residuals = _remove_class_effects(deviations, coefficients.reshape(class_count, statistic_count))
        # The batch has no group ids. It is assumed to be grouped like the reference, or by its close pairs.
        close_fraction = np.mean(_compute_pair_distances(images.coordinates) <= self.close_distance)
        close_fraction = max(close_fraction - _CLOSE_PAIR_QUANTILE, 1 / image_count)
        batch_variances = np.maximum(variances, (variances + residuals.var(axis=0)) / 2)
        sampling_variances = np.maximum(
            np.minimum(group_variances / image_count, variances), close_fraction * batch_variances
        )
        tolerances = np.full(len(means), _ABSOLUTE_TOLERANCE**2)
        tolerances[:statistic_count] += _RELATIVE_TOLERANCE**2 * variances[:statistic_count]
        t_values = residuals.mean(axis=0) / np.sqrt(sampling_variances + mean_variances + tolerances)
        degrees_of_freedom = max(self.group_count - 1, _MIN_DEGREES_OF_FREEDOM)
        # The t-values as squared normal deviates. Inference from an export cannot import SciPy.
        chi_squares = (degrees_of_freedom - 0.5) * np.log1p(t_values**2 / degrees_of_freedom)
        feature_count = statistic_count - len(STATISTIC_NAMES)
        return MeanTests(
            [*STATISTIC_NAMES, *[FEATURES] * feature_count, *[CLASS_MIX] * class_count],
            np.array([math.erfc(math.sqrt(value / 2)) for value in chi_squares.tolist()]),
            deviations.mean(axis=0),
            residuals / np.sqrt(variances + _ABSOLUTE_TOLERANCE**2),
            _compute_joint_p_value(chi_squares[statistic_count:], images.probabilities),
        )


def _fit_class_effects(
    statistics: np.ndarray, probabilities: np.ndarray, label_matrix: np.ndarray
) -> np.ndarray:
    """Return (num_classes, num_statistics) coefficients from centered `probabilities` to `statistics`.

    They are fitted to the means of the true classes, so that they stay valid when the class mix changes.
    """
    memberships = (label_matrix == 1).T.astype(np.float64)
    counts = np.maximum(memberships.sum(axis=1, keepdims=True), 1)
    inputs, targets = (memberships @ values / np.sqrt(counts) for values in (probabilities, statistics))
    # The constant shrinks the effect of a class with few images.
    penalty = 1 + _RIDGE_STRENGTH * len(label_matrix) / max(len(counts), 1)
    return np.linalg.solve(inputs.T @ inputs + penalty * np.eye(inputs.shape[1]), inputs.T @ targets)


def _remove_class_effects(deviations: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """Subtract from the statistics in (num_images, num_columns) `deviations` what its classes explain."""
    statistics, probabilities = np.hsplit(deviations, [coefficients.shape[1]])
    return np.hstack([statistics - probabilities @ coefficients, probabilities])


def _sample_rows(rows: np.ndarray) -> np.ndarray:
    return rows[:: -(-len(rows) // _MAX_PAIRED_IMAGES)]


def _compute_pair_distances(coordinates: np.ndarray) -> np.ndarray:
    """Return the squared distances between a sample of the (num_images, num_components) `coordinates`."""
    sample = _sample_rows(coordinates).astype(np.float64)
    products = sample @ sample.T
    return products.diagonal()[:, None] + products.diagonal() - 2 * products


def _compute_joint_p_value(chi_squares: np.ndarray, values: np.ndarray) -> float:
    """Combine the (num_columns,) `chi_squares` of the correlated (num_images, num_columns) `values`.

    Their mean has Satterthwaite's degrees of freedom, and its cube root is nearly normal (Wilson-Hilferty).
    """
    if not len(chi_squares):
        return 1.0
    sample = _sample_rows(values)
    standardized = (sample - sample.mean(axis=0)) / (sample.std(axis=0) + 1e-9)
    correlations = standardized.T @ standardized / len(sample)
    np.fill_diagonal(correlations, 1)
    variance = 2 / 9 * float(np.mean(correlations**2))
    return math.erfc((math.cbrt(chi_squares.mean()) - 1 + variance) / math.sqrt(2 * variance)) / 2
