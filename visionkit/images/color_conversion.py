"""Conversion from any bit depth, color space and transparency to 8-bit grayscale or sRGB."""

from __future__ import annotations

import functools
import io
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

Pixels = NDArray[np.uint8]

BACKGROUND_COLOR = "white"
# Common sensor bit depths. A 16-bit file rarely records its number of significant bits.
_WHITE_LEVELS = (2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
# `select_display_range` stretches values that span less than this fraction of [0, white_level].
MIN_CONTRAST_FRACTION = 0.25


def scale_range(values: NDArray[Any], black_level: Any, white_level: Any) -> Pixels:
    """Map `values` (any shape) linearly from [black_level, white_level] to [0, 255], with clipping.

    The levels are scalars or have shape (num_bands,). NaN maps to 0.
    """
    dtype = np.result_type(values.dtype, np.float32)
    range_width = np.subtract(white_level, black_level, dtype=float)
    with np.errstate(over="ignore", invalid="ignore"):
        levels = np.subtract(values, black_level, dtype=dtype)
        levels *= (255 / np.where(range_width, range_width, 1)).astype(dtype)
    return np.rint(np.nan_to_num(levels.clip(0, 255, out=levels), copy=False), out=levels).astype(np.uint8)


def compute_value_range(values: NDArray[Any]) -> tuple[float, float]:
    """Return the minimum and maximum of the finite `values` (any shape), or (0, 0) if there are none."""
    finite_values = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    return (float(finite_values.min()), float(finite_values.max())) if finite_values.size else (0.0, 0.0)


def find_white_level(high: float, is_float: bool) -> int | None:
    """Return the smallest standard white level that is >= `high`, or None."""
    white_levels = (1, *_WHITE_LEVELS) if is_float else _WHITE_LEVELS
    return next((level for level in white_levels if high <= level), None)


def select_display_range(low: float, high: float, is_float: bool) -> tuple[float, float]:
    """Return the smallest (0, white_level) containing [low, high], or (low, high) if contrast is low."""
    white_level = find_white_level(high, is_float)
    if low < 0 or white_level is None or 0 < high - low < MIN_CONTRAST_FRACTION * white_level:
        return low, high
    return 0, white_level


def is_8_bit_equivalent(values: NDArray[Any]) -> bool:
    """Return whether all `values` (any shape) are in [0, 1], or are integers in [0, 255]."""
    low, high = compute_value_range(values)
    return low >= 0 and (high <= 1 or (high <= 255 and not np.any(values % 1)))


def to_uint8(values: NDArray[Any], *, from_file: bool = False) -> Pixels:
    """Scale `values` (any shape) to uint8 of the same shape using `select_display_range`.

    Unless `from_file` is set, 8-bit-equivalent arrays are not contrast-stretched, so that they give the
    same result as the corresponding uint8 arrays.
    """
    if values.dtype == np.uint8:
        return values
    if values.dtype == bool:
        return np.where(values, np.uint8(255), np.uint8(0))
    low, high = compute_value_range(values)
    is_float = values.dtype.kind == "f"
    if not from_file and is_8_bit_equivalent(values):
        return scale_range(values, 0, find_white_level(high, is_float))
    return scale_range(values, *select_display_range(low, high, is_float))


def visible(pixels: Pixels) -> Pixels:
    """Return the displayable channels of `pixels` (..., channels): the first three, or else the first."""
    return pixels[..., : 3 if pixels.shape[-1] >= 3 else 1]


def convert_for_display(image: Image.Image) -> Image.Image:
    """Convert `image` to 8-bit mode L or RGB as an image viewer would, without modifying it."""
    profile = image.info.get("icc_profile")
    if image.has_transparency_data:
        foreground = image if image.mode == "RGBA" else image.convert("LA" if image.mode == "La" else "RGBA")
        image = Image.new("RGB", image.size, BACKGROUND_COLOR)
        image.paste(foreground, mask=foreground)
    elif image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    if profile and image.mode != "L" and (transform := _build_srgb_transform(profile, image.mode)):
        return transform.apply(image)
    return image.convert("RGB") if image.mode == "CMYK" else image


@functools.lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCmsTransform | None:
    """Return the transform to sRGB, or None if `profile` is sRGB, corrupt or incompatible with `mode`."""
    from PIL import ImageCms

    try:
        icc_profile = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if ImageCms.getProfileDescription(icc_profile).startswith("sRGB IEC"):
            return None
        # `NOCACHE` disables the last-pixel cache, which is unsafe when threads share the transform.
        flags = ImageCms.Flags.NOCACHE
        return ImageCms.buildTransform(icc_profile, ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags)
    except OSError, TypeError, ImageCms.PyCMSError:
        return None
