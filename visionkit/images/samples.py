"""Raw image values from a file or an array, and their conversion to 8-bit pixels."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from visionkit.images.color_conversion import (
    Pixels,
    compute_value_range,
    is_8_bit_equivalent,
    scale_range,
    select_display_range,
    to_uint8,
)

type IntensityUnits = Literal["Hounsfield", "arbitrary"] | None

_SUBSAMPLE_SIZE = 256
_MIN_FILTER_IMAGE_SIZE = 8
# `_compute_robust_range` excludes outliers only if they are at most this fraction of the valid pixels.
_MAX_OUTLIER_FRACTION = 0.05
# Common no-data sentinels, of either sign. A value is a sentinel only if it is far from all other values.
_FILL_VALUES = {0, 999, 9999, 99999, 2**15 - 1, 2**15, 2**16 - 1}
_LARGE_FILL_THRESHOLD = 1e20
_MIN_FILL_GAP_RATIO = 10
_MIN_8_BIT_CONTRAST = 4 / 255


@dataclass(frozen=True)
class RawImage:
    """Unscaled image values with their display metadata.

    Attributes:
        values: Shape (height, width, channels), in the file's units.
        has_alpha: Whether the last band is alpha.
        missing_mask: Shape (height, width, channels); true for padding and no-data values.
        inversion_offset: If low values are white, the sum of the minimum and maximum storable values.
        display_range: The values that the file declares as black and white.
        tone_curve: The file's nonlinear mapping from values to gray levels.
        force_stretch: Whether per-image scaling always stretches the values, which have no standard range.
        units: Hounsfield units are scanner-independent; arbitrary units depend on each scan's gain.
        in_memory: Whether the source is an array, which may be equivalent to 8-bit pixels.
        icc_profile: The ICC color profile.
        uses_frame_tags: Whether `display_range` and `tone_curve` come from a DICOM frame's tags, which
            `scales_raw_values` ignores.
    """

    values: NDArray[Any]
    has_alpha: bool = False
    missing_mask: NDArray[np.bool_] | None = None
    inversion_offset: float | None = None
    display_range: tuple[float, float] | None = None
    tone_curve: Callable[[NDArray[Any]], Pixels] | None = None
    force_stretch: bool = False
    units: IntensityUnits = None
    in_memory: bool = False
    icc_profile: bytes | None = None
    uses_frame_tags: bool = False

    @classmethod
    def from_image(cls, image: Image.Image) -> RawImage:
        """Create a `RawImage` from a PIL image in mode I or F."""
        values = np.asarray(image)[..., None]
        transparent_value = image.info.get("transparency")
        # Pillow applies TIFF's WhiteIsZero only up to 8 bits.
        is_inverted = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
        missing_mask = values == transparent_value if isinstance(transparent_value, int) else None
        return cls(values, missing_mask=missing_mask, inversion_offset=2**16 - 1 if is_inverted else None)

    @property
    def bands(self) -> NDArray[Any]:
        return self.values[..., :-1] if self.has_alpha else self.values

    @property
    def is_8_bit_array(self) -> bool:
        """Whether this is an 8-bit-equivalent array that retains its contrast when converted to uint8."""
        if not (self.in_memory and is_8_bit_equivalent(self.bands)):
            return False
        low, high = compute_value_range(self.bands)
        return not 0 < high - low < _MIN_8_BIT_CONTRAST or self.is_8_bit_lossless

    @property
    def is_8_bit_lossless(self) -> bool:
        """Whether all subsampled values are integer multiples of 1/255."""
        gray_levels = np.nan_to_num(self.subsampled_values) * 255
        return bool(np.allclose(gray_levels, np.rint(gray_levels), rtol=1e-6, atol=0))

    def select_display_bands(self) -> RawImage:
        """Return the image with only its displayable bands (the first one or three) and alpha."""
        band_count = self.bands.shape[2]
        if band_count in (1, 3):
            return self
        band_indices = [0, 1, 2] if band_count > 3 else [0]
        if self.has_alpha:
            band_indices.append(-1)
        missing_mask = None if self.missing_mask is None else self.missing_mask[..., band_indices]
        return dataclasses.replace(self, values=self.values[..., band_indices], missing_mask=missing_mask)

    @cached_property
    def subsampled_values(self) -> NDArray[np.float64]:
        """The brightness on a regular grid, shape (rows, columns, num_bands). Missing values are NaN."""
        grid_slices = tuple(
            slice(None, None, -(-length // _SUBSAMPLE_SIZE)) for length in self.values.shape[:2]
        )
        grid = self.bands[grid_slices].astype(np.float64)
        grid[~np.isfinite(grid)] = np.nan
        if self.missing_mask is not None:
            grid[self.missing_mask[grid_slices][..., : grid.shape[2]]] = np.nan
        return grid if self.inversion_offset is None else self.inversion_offset - grid

    @cached_property
    def band_ranges(self) -> NDArray[np.float64]:
        """Each band's minimum and maximum brightness, shape (num_bands, 2); NaN if it has no valid values.

        Fill values and hot or dead pixels are excluded. The full resolution is used, because subsampling
        reduces a small bright object to one pixel.
        """
        brightness_ranges = []
        for index, band in enumerate(self.bands.transpose(2, 0, 1)):
            valid_mask = np.isfinite(band)
            if self.missing_mask is not None:
                valid_mask &= ~self.missing_mask[..., index]
            low, high = _compute_robust_range(band, _exclude_fill_values(band, valid_mask))
            brightness_ranges.append(self.apply_inversion(low, high))
        return np.array(brightness_ranges)

    def apply_inversion(self, black_level: Any, white_level: Any) -> tuple[Any, Any]:
        """Convert a range from file units to brightness, or back, if the image is inverted."""
        if self.inversion_offset is None:
            return black_level, white_level
        return self.inversion_offset - white_level, self.inversion_offset - black_level

    def apply_window(self, black_level: Any, white_level: Any) -> Pixels:
        """Return (height, width, num_bands) uint8 pixels scaled between the scalar or per-band levels."""
        return self._finalize_pixels(scale_range(self.bands, *self.apply_inversion(black_level, white_level)))

    def scale_per_image(self) -> Pixels:
        """Return (height, width, num_bands) uint8 pixels scaled by this image's metadata and ranges."""
        bands = self.bands
        if self.tone_curve or self.display_range or bands.dtype in (np.uint8, bool) or self.is_8_bit_array:
            return self.scale_full_range()
        value_ranges = np.column_stack(self.apply_inversion(*self.band_ranges.T))
        if len(value_ranges) == 3:  # RGB bands share one range, to preserve the colors
            value_ranges = np.array([compute_value_range(value_ranges)])
        value_ranges = np.nan_to_num(value_ranges)
        if not self.force_stretch:
            is_float = bands.dtype.kind == "f"
            value_ranges = np.array([select_display_range(low, high, is_float) for low, high in value_ranges])
        return self._finalize_pixels(scale_range(bands, *value_ranges.T))

    def scale_full_range(self) -> Pixels:
        """Return (height, width, num_bands) uint8 pixels scaled by one range that includes outliers."""
        bands = self.bands
        if self.tone_curve:
            return self._finalize_pixels(self.tone_curve(bands))
        if self.display_range or self.force_stretch:
            black_level, white_level = self.display_range or compute_value_range(bands)
            return self._finalize_pixels(scale_range(bands, black_level, white_level))
        return self._finalize_pixels(to_uint8(bands, from_file=not self.in_memory))

    def to_image(self, pixels: Pixels) -> Image.Image:
        """Convert `pixels` (height, width, 1 or 3) to a PIL image with this image's alpha and ICC profile."""
        if self.has_alpha:
            opacity = self.values[..., -1]  # scaled separately, because 12-bit color may have 16-bit alpha
            has_valid_opacity = opacity.dtype == np.uint8 or np.ptp(opacity)
            alpha = to_uint8(opacity) if has_valid_opacity else np.full(opacity.shape, 255, np.uint8)
            pixels = np.dstack([pixels, alpha])
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        image.info["icc_profile"] = self.icc_profile
        return image

    def _finalize_pixels(self, pixels: Pixels) -> Pixels:
        pixels = pixels if self.inversion_offset is None else 255 - pixels
        if self.missing_mask is None:
            return pixels
        return np.where(self.missing_mask[..., : pixels.shape[2]], np.uint8(0), pixels)


def _compute_min_max(band: NDArray[Any], valid_mask: NDArray[np.bool_]) -> tuple[float, float]:
    values = band if valid_mask.all() else band[valid_mask]
    return (float(values.min()), float(values.max())) if values.size else (np.nan, np.nan)


def _exclude_fill_values(band: NDArray[Any], valid_mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    for extreme_value in _compute_min_max(band, valid_mask):
        if abs(extreme_value) in _FILL_VALUES or abs(extreme_value) >= _LARGE_FILL_THRESHOLD:
            low, high = _compute_min_max(band, remaining_mask := valid_mask & (band != extreme_value))
            if 0 < _MIN_FILL_GAP_RATIO * (high - low) < max(low - extreme_value, extreme_value - high):
                valid_mask = remaining_mask
    return valid_mask


def _compute_robust_range(band: NDArray[Any], valid_mask: NDArray[np.bool_]) -> tuple[float, float]:
    """Return the range of `band` (height, width), excluding outliers beyond its median-filtered range."""
    if min(band.shape) >= _MIN_FILTER_IMAGE_SIZE and valid_mask.any():
        import cv2

        median = np.median(band[valid_mask][:: 1 + np.count_nonzero(valid_mask) // _SUBSAMPLE_SIZE**2])
        with np.errstate(over="ignore", invalid="ignore"):
            centered_band = np.subtract(band, median, dtype=np.result_type(band.dtype, np.float32))
            centered_band = centered_band.astype(np.float32, order="C", copy=False)
            centered_band[~valid_mask] = 0
            low, high = compute_value_range(cv2.medianBlur(centered_band, 3)[1:-1, 1:-1])
            inlier_mask = valid_mask & (centered_band >= 2 * low - high) & (centered_band <= 2 * high - low)
        min_inlier_count = (1 - _MAX_OUTLIER_FRACTION) * np.count_nonzero(valid_mask)
        if high > low and np.count_nonzero(inlier_mask) >= min_inlier_count:
            valid_mask = inlier_mask
    return _compute_min_max(band, valid_mask)
