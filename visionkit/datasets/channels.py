"""Channel count detection. A fourth band may hold measurements or alpha."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from visionkit.errors import ImageError
from visionkit.images.decoding import read_raw_image

_MAX_CHECKED_FILES = 8
_MAX_CHECKED_ROWS = 100


def count_array_channels(array: np.ndarray) -> int:
    """Return the channel count, excluding alpha, of an array of shape (num_images, H, W, C)."""
    step = -(-len(array) // _MAX_CHECKED_ROWS)
    return 3 if array.shape[3] == 4 and _is_alpha(array[::step, ..., 3]) else array.shape[3]


def count_image_channels(
    images: Sequence[Any] | np.ndarray, digests: Sequence[bytes], get_field: Callable[[str], np.ndarray]
) -> int:
    """Return the channel count of `images`. `get_field` returns a (num_images,) `ImageMetadata` field."""
    has_header = get_field("width") > 0
    band_counts = get_field("band_count")
    is_rgba = get_field("is_rgba_tiff") > 0
    # Common TIFF writers declare any fourth band as alpha by default, so the values must be checked.
    if is_rgba.any() and np.all(((band_counts == 4) | is_rgba)[has_header]):
        sample_indices = sorted(np.flatnonzero(is_rgba).tolist(), key=digests.__getitem__)[
            :_MAX_CHECKED_FILES
        ]
        return 3 if any(_has_alpha_band(images[index]) for index in sample_indices) else 4
    band_count_histogram = np.bincount(band_counts[has_header], minlength=1)
    has_mixed_modes = np.count_nonzero(band_count_histogram) > 1 and get_field("is_displayable").all()
    return 3 if has_mixed_modes else int(band_count_histogram.argmax()) or 3


def _has_alpha_band(image: Any) -> bool:
    with contextlib.suppress(ImageError), read_raw_image(image, 4) as raw_image:
        assert raw_image is not None
        last_band = raw_image.values[..., 3]
        return _is_alpha(last_band) or not np.ptp(last_band)
    return False


def _is_alpha(band: np.ndarray) -> bool:
    """Return whether the (..., H, W) `band` is mostly fully transparent or opaque, unlike measurements."""
    opaque_mask = band == (np.iinfo(band.dtype).max if band.dtype.kind in "iu" else 1)
    return bool(opaque_mask.any() and np.mean(opaque_mask | (band == 0)) >= 0.8)
