"""Permutation test of whether images are more similar within groups than within their class."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from itertools import combinations
from typing import NamedTuple

import cv2
import numpy as np

from visionkit.datasets.cache.pixels import PixelArray
from visionkit.datasets.inferred_groups.codes import combine_codes, encode_values, get_group_sizes

# Sample size limits, which make the cost of a test independent of the dataset size.
_MAX_GROUPED_UNITS = 600
_MAX_OTHER_UNITS = 200
_MAX_UNITS_PER_GROUP = 8
_MAX_IMAGES_PER_UNIT = 4
_STRATA_PER_BLOCK = 20
_MIN_TESTABLE_FRACTION = 0.25
_PERMUTATION_BATCHES = 40
_PERMUTATIONS_PER_BATCH = 50
# A dataset has dozens of candidates, so the significance level is corrected for multiple comparisons.
_SIGNIFICANCE_LEVEL = 0.0005
# Small samples cannot reach `_SIGNIFICANCE_LEVEL`, so an effect size >= `_LARGE_EFFECT` has a relaxed level.
_LARGE_EFFECT = 0.5
_LARGE_EFFECT_SIGNIFICANCE_LEVEL = 0.02
_THUMBNAIL_SIZE = 16
_SPECTRUM_INPUT_SIZE = 32
_SPECTRUM_SIZE = 8


class SimilarityResult(NamedTuple):
    """A test result. `effect_size` is the mean within-group correlation above chance, from 0 to about 1."""

    effect_size: float = 0.0
    p_value: float = 1.0

    def is_significant(self, min_effect: float) -> bool:
        alpha = _LARGE_EFFECT_SIGNIFICANCE_LEVEL if self.effect_size >= _LARGE_EFFECT else _SIGNIFICANCE_LEVEL
        return self.effect_size >= min_effect and self.p_value <= alpha


class SimilarityTest:
    """A permutation test on color, thumbnail and spectrum descriptors and, if available, backbone features.

    Args:
        pixels: Shape (num_images, height, width, channels).
        get_features: Returns an array of shape (num_images, num_features), or None. It is called lazily.
        strata: Class indices of shape (num_images,). Units are permuted within their stratum.
        label_matrix: For multi-label data, shape (num_images, num_labels). Its effect is regressed out.
    """

    def __init__(
        self,
        pixels: PixelArray,
        get_features: Callable[[], np.ndarray | None],
        strata: np.ndarray,
        label_matrix: np.ndarray | None = None,
    ) -> None:
        self._get_descriptors = cache(lambda index: _compute_pixel_descriptors(pixels[index]))
        self._get_features = get_features
        self._strata = strata
        self._label_matrix = label_matrix
        self._label_sets = None if label_matrix is None else encode_values(map(bytes, label_matrix))

    def measure_similarity(self, groups: np.ndarray, units: np.ndarray, mask: np.ndarray) -> SimilarityResult:
        """Test whether different `units` with the same entry of `groups` are similar.

        Args:
            groups: Codes of shape (num_images,), with -1 for none.
            units: Codes of shape (num_images,). A unit, such as a set of duplicates, is one observation.
            mask: A (num_images,) mask of the images to use.
        """
        rng = np.random.default_rng(0)
        image_strata, groups = self._choose_strata(groups, mask)
        images_by_unit, pairs = _sample_units(groups, units, image_strata, mask, rng)
        if not len(pairs):
            return SimilarityResult()
        first_images = np.array([images[0] for images in images_by_unit])
        strata = image_strata[first_images]
        descriptors = self._compute_unit_descriptors(images_by_unit)
        matrices = [self._correlate_residuals(descriptor, first_images, strata) for descriptor in descriptors]
        correlations = np.stack(matrices).reshape(-1, len(images_by_unit) ** 2)

        def average_pairs(order: np.ndarray) -> np.ndarray:
            flat_indices = order[..., pairs[:, 0]] * len(images_by_unit) + order[..., pairs[:, 1]]
            return correlations[:, flat_indices].mean(axis=-1)

        observed_means = average_pairs(np.arange(len(images_by_unit)))
        positions = np.argsort(np.argsort(strata, kind="stable"))
        null_means = np.empty((len(observed_means), 0))
        for _ in range(_PERMUTATION_BATCHES):
            orders = np.argsort(strata + rng.random((_PERMUTATIONS_PER_BATCH, len(images_by_unit))))[
                :, positions
            ]
            null_means = np.hstack([null_means, average_pairs(orders)])
            # Use the maximum z-score over descriptors to correct for multiple testing (Westfall-Young).
            chance_mean = null_means.mean(axis=1)
            chance_std = null_means.std(axis=1) + 1e-4
            z_scores = (observed_means - chance_mean) / chance_std
            exceeding_count = (
                ((null_means.T - chance_mean) / chance_std).max(axis=1) >= z_scores.max() - 1e-2
            ).sum()
            if exceeding_count > 5 + _LARGE_EFFECT_SIGNIFICANCE_LEVEL * null_means.shape[1]:
                break
        effect_sizes = (observed_means - chance_mean) / np.maximum(1 - chance_mean, 0.5)
        top_effects = effect_sizes[z_scores >= min(z_scores.max(), 4)]
        return SimilarityResult(float(top_effects.max()), (exceeding_count + 1) / (null_means.shape[1] + 1))

    def _choose_strata(self, groups: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the permutation strata and the testable subset of `groups`. All arrays are (num_images,).

        Multi-label data is stratified by label set, if enough images share a label set with another group.
        """
        if self._label_sets is None:
            return self._strata, groups
        groups = np.where(mask, groups, -1)
        sizes = get_group_sizes(combine_codes(groups, self._label_sets))
        is_testable = (sizes > 1) & (sizes < get_group_sizes(np.where(mask, self._label_sets, -1)))
        if is_testable.sum() < _MIN_TESTABLE_FRACTION * (get_group_sizes(groups) > 1).sum():
            return self._strata, groups
        return self._label_sets, np.where(is_testable, groups, -1)

    def _compute_unit_descriptors(self, members: list[np.ndarray]) -> list[np.ndarray]:
        """Return each descriptor's (num_units, descriptor_size) means over the 1-D indices in `members`."""
        images = np.concatenate(members)
        image_descriptors = map(self._get_descriptors, images.tolist())
        views = [np.stack(view) for view in zip(*image_descriptors, strict=True)]
        if (features := self._get_features()) is not None:
            views.append(features[images])
        sizes = np.array([len(unit_images) for unit_images in members], np.float32)
        starts = (np.cumsum(sizes) - sizes).astype(int)
        return [np.add.reduceat(view, starts, dtype=np.float32) / sizes[:, None] for view in views]

    def _correlate_residuals(
        self, descriptors: np.ndarray, images: np.ndarray, strata: np.ndarray
    ) -> np.ndarray:
        """Return (num_units, num_units) cosines of (num_units, dim) `descriptors`, net of label effects."""
        residuals = descriptors.copy()
        for stratum in np.unique(strata):
            residuals[strata == stratum] -= residuals[strata == stratum].mean(axis=0)
        if self._label_matrix is not None:
            design = np.column_stack([self._label_matrix[images] == 1, strata[:, None] == np.unique(strata)])
            design = design.astype(np.float32)
            residuals -= design @ (np.linalg.pinv(design, rcond=1e-4) @ residuals)
        # Clamp the norm to 1e-2, to avoid amplifying rounding errors in constant descriptors.
        residuals /= np.maximum(np.linalg.norm(residuals, axis=1, keepdims=True), 1e-2)
        return residuals @ residuals.T


def _sample_units(
    groups: np.ndarray, unit_ids: np.ndarray, strata: np.ndarray, mask: np.ndarray, rng: np.random.Generator
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return a sample of each selected unit's images, and the index pairs of units that share a group.

    The inputs have shape (num_images,), each unit's sample (num_sampled,), and the pairs (num_pairs, 2).
    """
    images = rng.permutation(np.flatnonzero(mask))
    images = images[np.argsort(groups[images] < 0, kind="stable")]
    exemplars = images[np.sort(np.unique(unit_ids[images], return_index=True)[1])]  # One image per unit.
    unit_counts = np.bincount(groups[exemplars] + 1, minlength=1)
    grouped_exemplars = exemplars[(groups[exemplars] >= 0) & (unit_counts[groups[exemplars] + 1] > 1)]
    if not len(grouped_exemplars):
        return [], np.empty((0, 2), np.int64)
    exemplars_by_group = defaultdict(list)
    # Sample `_STRATA_PER_BLOCK` classes at a time, so that each sampled class has enough units to permute.
    block_indices = rng.permutation(strata.max() + 1)[strata[grouped_exemplars]] // _STRATA_PER_BLOCK
    for index in grouped_exemplars[np.argsort(block_indices, kind="stable")].tolist():
        exemplars_by_group[groups[index]].append(index)
    sample: list[int] = []
    pairs: list[tuple[int, int]] = []
    for group_exemplars in exemplars_by_group.values():
        start = len(sample)
        sample += group_exemplars[:_MAX_UNITS_PER_GROUP]
        pairs += combinations(range(start, len(sample)), 2)
        if len(sample) >= _MAX_GROUPED_UNITS:
            break
    controls = exemplars[np.isin(strata[exemplars], strata[sample]) & ~np.isin(exemplars, sample)]
    sample += rng.permutation(controls)[:_MAX_OTHER_UNITS].tolist()
    images = images[np.isin(unit_ids[images], unit_ids[sample])]
    image_units = unit_ids[images]
    image_strata = strata[images]
    images_by_unit = [
        images[(image_units == unit_ids[index]) & (image_strata == strata[index])] for index in sample
    ]
    return [unit_images[:_MAX_IMAGES_PER_UNIT] for unit_images in images_by_unit], np.array(pairs)


def _compute_pixel_descriptors(image: np.ndarray) -> list[np.ndarray]:
    """Return 1-D color moments, thumbnail and log spectrum of a (height, width, channels) `image`."""
    size = min(_SPECTRUM_INPUT_SIZE, *image.shape[:2])
    channels = [
        cv2.resize(np.ascontiguousarray(image[..., channel]), (size, size), interpolation=cv2.INTER_AREA)
        for channel in range(image.shape[2])
    ]
    resized_image = np.stack(channels).astype(np.float32)
    grayscale = resized_image.mean(axis=0)
    thumbnail = cv2.resize(grayscale - grayscale.mean(), (_THUMBNAIL_SIZE,) * 2, interpolation=cv2.INTER_AREA)
    magnitudes = np.abs(np.fft.fft2(grayscale - grayscale.mean()))
    spectrum = np.log1p(cv2.resize(magnitudes, (_SPECTRUM_SIZE,) * 2, interpolation=cv2.INTER_AREA))
    moments = np.concatenate([resized_image.mean(axis=(1, 2)), resized_image.std(axis=(1, 2))])
    return [moments, thumbnail.ravel(), spectrum.ravel()]
