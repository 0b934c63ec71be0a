"""Verification of candidate pairs, which separates duplicates from merely similar images."""

from functools import lru_cache

import cv2
import numpy as np

from visionkit.datasets.duplicates import alignment
from visionkit.datasets.duplicates.blur_matching import equalize_sharpness
from visionkit.datasets.duplicates.frame_difference import compare_frames
from visionkit.datasets.duplicates.orientations import orient_image

SMALL_IMAGE_SIZE = 64

# Thresholds for aligned detail maps.
MIN_CORRELATION = 0.38
MIN_LOW_TEXTURE_CORRELATION = 0.85
LOW_TEXTURE_FRACTION = 0.1
HIGH_TEXTURE_FRACTION = 0.3
DEFAULT_CONTROL_CORRELATION = 0.6  # Used if the dataset has no controls.

# Pixelwise thresholds. `MAX_ERROR_DOWNSAMPLED` is lower because downsampling reduces compression artifacts.
MAX_ERROR_SMALL = 0.2
# Below this size in pixels, non-duplicates often match after reorientation or blurring.
TINY_IMAGE_SIZE = 16
MAX_ERROR_DOWNSAMPLED = 0.06
MAX_ERROR_BEFORE_BLUR = 0.6
MAX_ERROR_TO_CONTROL = 0.3
MIN_NOISE_CORRELATION = 0.7
QUANTIZATION_CONTRAST = 0.35
TONE_CURVE_BASIS = np.vander(np.linspace(-1, 1, 256), 5)


# Two image indices, and the orientation of the second image.
OrientedPair = tuple[int, int, int]


class DuplicateVerifier:
    """A scorer of candidate pairs among uint8 `pixels` of shape (num_images, height, width, channels)."""

    def __init__(self, pixels: np.ndarray) -> None:
        self._image_size = max(pixels.shape[1:3])
        self.has_small_images = self._image_size <= SMALL_IMAGE_SIZE
        self._get_detail_maps = lru_cache(1024)(lambda index: alignment.extract_detail_maps(pixels[index]))
        size = self._image_size if self.has_small_images else alignment.DETAIL_SIZE
        self._get_square_image = lru_cache(1024)(
            lambda index: np.atleast_3d(alignment.downsample_image(pixels[index], size))
        )
        self._get_error = lru_cache(4096)(self._measure_error)
        self._compare_details = lru_cache(4096)(
            lambda first, second, orientation: alignment.compare_aligned_maps(
                self._get_detail_maps(first), self._get_detail_maps(second).apply_orientation(orientation)
            )
        )

    def score_pair(self, pair: OrientedPair, controls: list[OrientedPair]) -> float:
        """Return a similarity in (0, 1] if `pair` is a duplicate, and 0 otherwise.

        `controls` pairs each image with a similar non-duplicate. It is empty if the dataset is too small.
        """
        if self.has_small_images:
            return self._score_small_pair(pair, controls)
        correlation, _ = self._compare_details(*pair)
        if correlation < MIN_CORRELATION:
            return 0.0
        if self._is_detail_match(pair, controls):
            return min(correlation, 1.0)
        return self._score_pixels(pair, controls, MAX_ERROR_DOWNSAMPLED)

    def _score_small_pair(self, pair: OrientedPair, controls: list[OrientedPair]) -> float:
        is_tiny = self._image_size < TINY_IMAGE_SIZE
        score = self._score_pixels(pair, controls, MAX_ERROR_SMALL / (2 if is_tiny and pair[2] else 1))
        if score or self._get_error(pair, False) > MAX_ERROR_BEFORE_BLUR:
            return score
        score = self._score_pixels(pair, controls, MAX_ERROR_SMALL / (4 if is_tiny else 1), use_blur=True)
        # Distinct low-texture images also match after blurring, so a low `score` requires `is_textured`.
        is_low_score = 0 < score < 1 - MAX_ERROR_SMALL / 2
        return (
            0.0
            if is_low_score and not compare_frames(*self._prepare_pair(pair, False)).is_textured
            else score
        )

    def _is_detail_match(self, pair: OrientedPair, controls: list[OrientedPair]) -> bool:
        correlation, texture_fraction = self._compare_details(*pair)
        if texture_fraction < LOW_TEXTURE_FRACTION:
            return False
        if alignment.measure_repetition(self._get_detail_maps(pair[0]).fine) > alignment.MAX_REPETITION:
            return False
        # A fixed background or common anatomy also raises the correlation of `controls`, so subtract
        # `baseline`. The required margin increases with `baseline` and decreases with `texture_fraction`.
        control_correlations = (max(self._compare_details(*control)[0], 0) for control in controls)
        baseline = max(control_correlations, default=DEFAULT_CONTROL_CORRELATION)
        texture_range = (LOW_TEXTURE_FRACTION, HIGH_TEXTURE_FRACTION)
        threshold = np.interp(texture_fraction, texture_range, (MIN_LOW_TEXTURE_CORRELATION, MIN_CORRELATION))
        return correlation - baseline > max(float(threshold), baseline) * (1 - baseline)

    def _score_pixels(
        self, pair: OrientedPair, controls: list[OrientedPair], max_error: float, use_blur: bool = False
    ) -> float:
        error = self._get_error(pair, use_blur)
        if error > max_error:
            return 0.0
        if _compute_noise_correlation(*self._prepare_pair(pair, use_blur)) < MIN_NOISE_CORRELATION:
            return 0.0
        if any(error >= MAX_ERROR_TO_CONTROL * self._get_error(control, use_blur) for control in controls):
            return 0.0
        return 1 - error

    def _measure_error(self, pair: OrientedPair, use_blur: bool) -> float:
        first, second = self._prepare_pair(pair, use_blur)
        # Highlight clipping is not invertible, so the tone curve is fitted in both directions.
        return min(_compute_tone_error(first, second), _compute_tone_error(second, first))

    def _prepare_pair(self, pair: OrientedPair, use_blur: bool) -> tuple[np.ndarray, np.ndarray]:
        first = self._get_square_image(pair[0])
        second = orient_image(self._get_square_image(pair[1]), pair[2])
        return equalize_sharpness(first, second) if use_blur else (first, second)


def _compute_tone_error(source: np.ndarray, target: np.ndarray) -> float:
    """Return the residual-to-contrast ratio of a tone curve fit between (size, size, channels) images."""
    source_values = source.ravel().astype(np.intp)
    target_values = target.ravel().astype(np.float64)
    contrast = np.linalg.norm(cv2.meanStdDev(target)[1]) * np.sqrt(target[..., 0].size)
    if contrast < 1e-3:
        return 1.0
    gram_matrix = (TONE_CURVE_BASIS.T * np.bincount(source_values, minlength=256)) @ TONE_CURVE_BASIS
    moments = np.bincount(source_values, target_values, minlength=256) @ TONE_CURVE_BASIS
    tone_curve = TONE_CURVE_BASIS @ np.linalg.solve(gram_matrix + 1e-6 * np.eye(len(gram_matrix)), moments)
    return float(np.linalg.norm(target_values - tone_curve[source_values]) / contrast)


def _compute_noise_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Correlate the finest detail of two (size, size, channels) images, where both have detail.

    Two separate photographs have independent sensor noise, and therefore a lower correlation than duplicates.
    """
    first_detail = alignment.normalize_local_contrast(alignment.to_grayscale(first), 1)
    second_detail = alignment.normalize_local_contrast(alignment.to_grayscale(second), 1)
    mask = (np.abs(first_detail) > QUANTIZATION_CONTRAST) & (np.abs(second_detail) > QUANTIZATION_CONTRAST)
    return alignment.compute_correlation(first_detail[mask], second_detail[mask])
