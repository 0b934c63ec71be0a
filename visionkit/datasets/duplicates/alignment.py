"""Affine alignment of two images, and comparison of their high-frequency detail."""

from contextlib import suppress
from dataclasses import dataclass

import cv2
import numpy as np

from visionkit.datasets.duplicates.orientations import orient_image

DETAIL_SIZE = 112
# (size, iteration count) per pyramid level. The size doubles at each level, up to half of `DETAIL_SIZE`.
ALIGNMENT_STEPS = ((28, 12), (56, 5))
MIN_OVERLAP = 0.5
MAX_REPETITION = 0.8
GRID_SIZE = 14
MIN_CELL_TEXTURE = 0.02


@dataclass(frozen=True)
class DetailMaps:
    """Contrast-normalized maps of one image.

    Attributes:
        fine: The band-pass map that is compared, of shape (DETAIL_SIZE, DETAIL_SIZE).
        coarse: The image pyramid, with one map per entry of `ALIGNMENT_STEPS`.
    """

    fine: np.ndarray
    coarse: tuple[np.ndarray, ...]

    def apply_orientation(self, orientation: int) -> DetailMaps:
        pyramid = tuple(orient_image(level, orientation) for level in self.coarse)
        return DetailMaps(orient_image(self.fine, orientation), pyramid)


def downsample_image(image: np.ndarray, size: int) -> np.ndarray:
    """Resize a (height, width[, channels]) `image` to (size, size[, channels]) by area averaging."""
    return cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA)


def to_grayscale(image: np.ndarray) -> np.ndarray:
    """Convert a uint8 image of shape (height, width, channels) to float32 of shape (height, width)."""
    grayscale = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) if image.shape[2] == 3 else image[..., 0]
    return grayscale.astype(np.float32)


def normalize_local_contrast(grayscale: np.ndarray, sigma: float) -> np.ndarray:
    """Standardize a (height, width) image by its local mean and standard deviation, keeping the shape.

    This gives faint texture the same weight as strong edges, which also match between non-duplicates.
    Deviations below about one gray level are quantization noise; the `+ 1` attenuates them.
    """
    deviation = grayscale - apply_gaussian_blur(grayscale, sigma)
    contrast: np.ndarray = deviation / np.sqrt(apply_gaussian_blur(deviation * deviation, 1.5 * sigma) + 1)
    return contrast


def extract_detail_maps(image: np.ndarray) -> DetailMaps:
    """Compute the detail maps of a uint8 image of shape (height, width, channels)."""
    grayscale = downsample_image(to_grayscale(image), DETAIL_SIZE)
    return DetailMaps(
        normalize_local_contrast(apply_gaussian_blur(grayscale, 0.8), 2), build_pyramid(grayscale)
    )


def build_pyramid(grayscale: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return a contrast-normalized (size, size) map of a 2-D image per entry of `ALIGNMENT_STEPS`."""
    levels = (normalize_local_contrast(downsample_image(grayscale, size), 3) for size, _ in ALIGNMENT_STEPS)
    return tuple(apply_gaussian_blur(level, 0.8) for level in levels)


def compare_aligned_maps(first: DetailMaps, second: DetailMaps) -> tuple[float, float]:
    """Align two images with an affine transform, and compare their fine detail.

    Returns:
        The correlation within the overlap, and the fraction of the image area with shared texture. Uniform
        regions, straight edges and stripes are excluded, because they also align between unrelated images.
    """
    warp = _upscale_warp(estimate_affine_warp(first.coarse, second.coarse))
    overlap_mask = apply_warp(np.ones_like(first.fine), warp)
    if overlap_mask.mean() < MIN_OVERLAP:
        return 0.0, 0.0
    reference = first.fine * overlap_mask
    warped_map = apply_warp(second.fine, warp)
    return compute_correlation(reference, warped_map), measure_shared_texture(
        reference, warped_map, MIN_CELL_TEXTURE
    )


def measure_repetition(contrast_map: np.ndarray) -> float:
    """Return the peak off-center autocorrelation of a (size, size) map; it is high for a periodic pattern."""
    margin = len(contrast_map) // 4
    center = contrast_map[margin:-margin, margin:-margin]
    autocorrelation = cv2.matchTemplate(contrast_map, center, cv2.TM_CCORR_NORMED)
    autocorrelation[margin - 4 : margin + 5, margin - 4 : margin + 5] = 0
    return float(autocorrelation.max())


def compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return the cosine similarity of two zero-mean arrays of equal shape, or 0 if either is all zeros."""
    return float(np.vdot(first, second) / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-6))


def estimate_affine_warp(first: tuple[np.ndarray, ...], second: tuple[np.ndarray, ...]) -> np.ndarray:
    """Estimate the (2, 3) affine transform between two `build_pyramid` outputs, at the finest level."""
    warp: np.ndarray = np.eye(2, 3, dtype=np.float32)
    for (_, iteration_count), fixed_map, moving_map in zip(ALIGNMENT_STEPS, first, second, strict=True):
        warp = _upscale_warp(warp)
        criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, iteration_count, 2e-3)
        mask = np.ones(fixed_map.shape, np.uint8)
        with suppress(cv2.error):  # OpenCV raises if the images are uncorrelated.
            _, warp = cv2.findTransformECC(
                fixed_map, moving_map, warp.copy(), cv2.MOTION_AFFINE, criteria, mask, 1
            )
    return warp


def apply_warp(image: np.ndarray, warp: np.ndarray) -> np.ndarray:
    """Resample the (size, size) `image` with a (2, 3) `warp` that maps output to input coordinates."""
    return cv2.warpAffine(image, warp, image.shape, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)


def _upscale_warp(warp: np.ndarray) -> np.ndarray:
    """Convert the (2, 3) `warp` to twice the resolution, where pixel centers shift by half a pixel."""
    return np.column_stack([warp[:, :2], 2 * warp[:, 2] + 0.5 * (1 - warp[:, :2].sum(axis=1))])


def measure_shared_texture(first: np.ndarray, second: np.ndarray, threshold: float) -> float:
    """Return the fraction of cells where two (size, size) maps' gradients correlate above `threshold`.

    The correlation must exceed `threshold` in all directions.
    """
    first_dy, first_dx = np.gradient(first)
    second_dy, second_dx = np.gradient(second)
    yy_products = downsample_image(first_dy * second_dy, GRID_SIZE)
    xx_products = downsample_image(first_dx * second_dx, GRID_SIZE)
    cross_term = downsample_image(first_dy * second_dx + first_dx * second_dy, GRID_SIZE)
    min_eigenvalues = (yy_products + xx_products - np.hypot(yy_products - xx_products, cross_term)) / 2
    return float(np.mean(min_eigenvalues > threshold))


def apply_gaussian_blur(image: np.ndarray, sigma: float) -> np.ndarray:
    kernel_size = 2 * round(2.5 * sigma) + 1
    return cv2.GaussianBlur(image, (kernel_size, kernel_size), sigma)
