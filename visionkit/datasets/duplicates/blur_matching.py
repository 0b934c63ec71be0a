"""Sharpness equalization for small images, where downsampling cannot remove resizing and JPEG blur."""

import cv2
import numpy as np

# JPEG subsamples chroma to half the resolution, and quantizes it coarsely.
CHROMA_BLUR_SIGMA = 1.5
BLUR_SIGMAS = (0.45, 0.55, 0.7, 0.9)
MAX_SHARPNESS_RATIO = 1.2


def equalize_sharpness(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Blur the sharper of two uint8 images of shape (height, width, channels) to match the other."""
    blurry_image, sharp_image = sorted((_blur_chroma(first), _blur_chroma(second)), key=_measure_sharpness)
    target_sharpness = _measure_sharpness(blurry_image)
    if _measure_sharpness(sharp_image) > MAX_SHARPNESS_RATIO * target_sharpness:
        variants = (sharp_image, *(_blur_image(sharp_image, sigma) for sigma in BLUR_SIGMAS))
        sharp_image = min(variants, key=lambda variant: abs(_measure_sharpness(variant) - target_sharpness))
    return blurry_image, sharp_image


def _blur_chroma(image: np.ndarray) -> np.ndarray:
    if image.shape[2] == 1:
        return image
    ycrcb = cv2.cvtColor(image, cv2.COLOR_RGB2YCrCb)
    ycrcb[..., 1:] = _blur_image(ycrcb, CHROMA_BLUR_SIGMA)[..., 1:]
    return cv2.cvtColor(ycrcb, cv2.COLOR_YCrCb2RGB)


def _measure_sharpness(image: np.ndarray) -> float:
    laplacian_std = cv2.norm(cv2.meanStdDev(cv2.Laplacian(image, cv2.CV_32F))[1])
    return laplacian_std / (cv2.norm(cv2.meanStdDev(image)[1]) + 1e-6)


def _blur_image(image: np.ndarray, sigma: float) -> np.ndarray:
    return np.atleast_3d(cv2.GaussianBlur(image, (0, 0), sigma, borderType=cv2.BORDER_REFLECT))
