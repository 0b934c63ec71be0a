"""Comparison of two frames at a resolution low enough to suppress most sensor noise."""

from dataclasses import dataclass

import cv2
import numpy as np

from visionkit.datasets.duplicates import alignment

COMPARISON_SIZE = alignment.ALIGNMENT_STEPS[-1][0]
MIN_CELL_TEXTURE = 0.01
MIN_CELL_SHADING = 0.02
MIN_TEXTURE_FRACTION = 0.2
# A local residual is attributed to noise up to these multiples of the image contrast or of the noise level.
MAX_RESIDUAL_TO_CONTRAST = 0.2
MAX_RESIDUAL_TO_NOISE = 0.8
MAX_GRAIN_SIZE = 2.5


@dataclass(frozen=True)
class FrameDifference:
    """Measurements of two aligned images. The defaults describe images that do not overlap.

    Attributes:
        correlation: The correlation of their detail maps.
        texture_fraction: The fraction of the image area with shared texture.
        coverage: The fraction of the image area with any shared non-uniform content.
        is_repetitive: Whether the first image is a periodic pattern.
        shift: The mean displacement of the corners, as a fraction of the image size.
        noise_ratio: The noise-to-contrast ratio; infinite if the images differ beyond noise and exposure.
    """

    correlation: float = 0
    texture_fraction: float = 0
    coverage: float = 0
    is_repetitive: bool = False
    shift: float = 0
    noise_ratio: float = np.inf

    @property
    def is_textured(self) -> bool:
        """Whether `texture_fraction` is at least `MIN_TEXTURE_FRACTION` and the image is not periodic."""
        return self.texture_fraction >= MIN_TEXTURE_FRACTION and not self.is_repetitive


def compare_frames(first: np.ndarray, second: np.ndarray) -> FrameDifference:
    """Align and compare two uint8 images of shape (height, width, channels), of any size."""
    first_grayscale, second_grayscale = (
        _resize_frame(alignment.to_grayscale(image)) for image in (first, second)
    )
    first_pyramid, second_pyramid = map(alignment.build_pyramid, (first_grayscale, second_grayscale))
    warp = alignment.estimate_affine_warp(first_pyramid, second_pyramid)
    overlap = alignment.apply_warp(np.ones_like(first_grayscale), warp)
    if overlap.mean() < alignment.MIN_OVERLAP:
        return FrameDifference()
    reference = first_pyramid[-1] * overlap
    warped_map = alignment.apply_warp(second_pyramid[-1], warp)
    shared_shading = alignment.downsample_image(reference * warped_map, alignment.GRID_SIZE)
    size = COMPARISON_SIZE
    corners = np.array([[0, 0, size, size], [0, size, 0, size], [1, 1, 1, 1]])
    overlap_mask = cv2.erode(overlap, np.ones((3, 3), np.uint8)) > 0.999
    grain_size = np.clip(size / min(first.shape[:2]), 1, MAX_GRAIN_SIZE)  # Noise grain size in pixels.
    return FrameDifference(
        correlation=alignment.compute_correlation(reference, warped_map),
        texture_fraction=alignment.measure_shared_texture(reference, warped_map, MIN_CELL_TEXTURE),
        coverage=float(np.mean(shared_shading > MIN_CELL_SHADING)),
        is_repetitive=alignment.measure_repetition(first_pyramid[-1]) > alignment.MAX_REPETITION,
        shift=float(np.linalg.norm(warp @ corners - corners[:2], axis=0).mean() / size),
        # Noise on a uniform background can corrupt `warp`, so the unwarped image is compared too.
        noise_ratio=min(
            _measure_noise_ratio(first_grayscale, variant, overlap_mask, grain_size)
            for variant in (second_grayscale, alignment.apply_warp(second_grayscale, warp))
        ),
    )


def _measure_noise_ratio(first: np.ndarray, second: np.ndarray, mask: np.ndarray, grain_size: float) -> float:
    polynomial_basis = np.vander(second[mask] / np.float64(255), 4)
    residuals = np.zeros_like(first)
    residuals[mask] = first[mask] - polynomial_basis @ np.linalg.lstsq(polynomial_basis, first[mask])[0]
    contrast = first[mask].std()
    noise_level = 1.48 * np.median(np.abs(residuals[mask]))
    peak_residual = np.abs(alignment.apply_gaussian_blur(residuals, 2)).max()
    tolerance = max(MAX_RESIDUAL_TO_CONTRAST * contrast, MAX_RESIDUAL_TO_NOISE * grain_size * noise_level)
    return float(noise_level / (contrast + 1e-6)) if peak_residual < tolerance else np.inf


def _resize_frame(grayscale: np.ndarray) -> np.ndarray:
    if min(grayscale.shape) >= COMPARISON_SIZE:
        return alignment.downsample_image(grayscale, COMPARISON_SIZE)
    return cv2.resize(grayscale, (COMPARISON_SIZE, COMPARISON_SIZE), interpolation=cv2.INTER_CUBIC)
