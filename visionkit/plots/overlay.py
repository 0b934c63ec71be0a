"""Heatmap and mask overlays."""

import numpy as np
from matplotlib import colormaps
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from visionkit.errors import VisionkitError

Pixels = NDArray[np.uint8]


def convert_to_rgb(image: ArrayLike) -> Pixels:
    """Convert a uint8 image of shape (height, width) or (height, width, 1 or 3) to (height, width, 3)."""
    pixels = np.atleast_3d(np.asarray(image))
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (1, 3):
        raise VisionkitError(
            f"`image` must be uint8 with shape (height, width, 1 or 3); got {pixels.dtype} of shape "
            f"{pixels.shape}. Pass the decoded image, before normalization."
        )
    return np.broadcast_to(pixels, (*pixels.shape[:2], 3))


def blend_color(pixels: Pixels, color: ArrayLike, opacity: ArrayLike) -> Pixels:
    """Alpha-blend `color`, RGB in [0, 1], into (height, width, 3) `pixels` by (height, width) `opacity`."""
    alpha = np.asarray(opacity)[..., None]
    return np.rint(pixels * (1 - alpha) + 255 * np.asarray(color) * alpha).astype(np.uint8)


def overlay_heatmap(image: ArrayLike, heatmap: ArrayLike) -> Pixels:
    """Return a uint8 (height, width, 3) overlay, from transparent through blue to red at the maximum.

    Args:
        image: A uint8 array of shape (height, width, 1 or 3).
        heatmap: A 2-D array of any size. It is resized to the image and normalized by its maximum.
    """
    pixels = convert_to_rgb(image)
    intensity: np.ndarray = np.nan_to_num(np.asarray(heatmap, dtype=np.float32)).clip(min=0)
    if intensity.ndim != 2:
        raise VisionkitError(f"`heatmap` must be 2-D; got shape {intensity.shape}.")
    heatmap_image = Image.fromarray(intensity / (intensity.max() or 1))
    intensity = np.asarray(heatmap_image.resize(pixels.shape[1::-1], Image.Resampling.BILINEAR))
    return blend_color(pixels, colormaps["turbo"](0.9 * intensity)[..., :3], 0.6 * np.sqrt(intensity))


def create_color_key() -> Pixels:
    """Return the (16, 256, 3) overlay of a ramp from zero to the maximum, on a mid-gray image."""
    return overlay_heatmap(np.full((16, 256, 1), 128, np.uint8), np.linspace(0, 1, 256)[None])
