"""Intensity windows, which map a range of raw values to the 8-bit range of a model input."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Final, Literal

import numpy as np

from visionkit.errors import OptionError
from visionkit.images.color_conversion import Pixels
from visionkit.images.samples import RawImage
from visionkit.utils.schema import declare_stored_keys, decode_record

# An image is underexposed if its contrast is `_MAX_CONTRAST_REDUCTION` times below the training minimum,
# and its values are within the lowest `_DARK_RANGE_FRACTION` of the training range.
_MAX_CONTRAST_REDUCTION = 3
_DARK_RANGE_FRACTION = 1 / 8
# `_is_within_window` treats values in this lowest fraction of the training range as background.
_BACKGROUND_FRACTION = 0.05


@declare_stored_keys("black", "white", "seen")
@dataclass(frozen=True)
class IntensityWindow:
    """The range of raw values that is mapped to [0, 255].

    Attributes:
        black: The value mapped to 0: one for all bands, or one per band.
        white: The value mapped to 255.
        seen: The minimum, maximum and minimum contrast of the training images for this window, each
            averaged over the bands. None for a user-specified window.
    """

    black: tuple[float, ...]
    white: tuple[float, ...]
    seen: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        for name, values in vars(self).items():
            if values is not None:
                object.__setattr__(self, name, tuple(map(float, values)))
        widths = np.subtract(self.white, self.black)
        if not (len(self.black) == len(self.white) > 0 and np.all(np.isfinite(widths) & (widths > 0))):
            raise ValueError(f"`white` must be finite and > `black`; got {self.white} and {self.black}.")
        if self.seen is not None and not (len(self.seen) == 3 and self.seen[0] < self.seen[1]):
            raise ValueError(f"`seen` must be (minimum, maximum, contrast); got {self.seen}.")

    def __str__(self) -> str:
        # Do not change this format: the string is stored in resume.pt and compared on resume.
        text = f"{min(self.black):.6g} to {max(self.white):.6g}"
        return f"a range for each band, within {text}" if len(self.black) > 1 else text


type Scaling = tuple[IntensityWindow, ...] | Literal["auto", "each", "format 1"]

# The scaling mode that `ModelCard.from_json` assigns to a model that was stored without a window.
FIRST_PAGE_SCALING: Final = "format 1"


@dataclass(frozen=True)
class DecodingOptions:
    """The effects of a scaling mode on how a file is decoded.

    Attributes:
        first_page_only: Read the first page of a stack instead of rejecting the stack.
        accepts_two_bands: Read a two-band image as grayscale instead of rejecting it.
        fourth_band_is_alpha: Treat the fourth band of a high-bit-depth image as alpha, even if undeclared.
        scales_raw_values: Scale each image independently, including padding and hot pixels, and ignore the
            display range of a DICOM frame.
    """

    first_page_only: bool = False
    accepts_two_bands: bool = False
    fourth_band_is_alpha: bool = False
    scales_raw_values: bool = False


def get_decoding_options(scaling: Scaling) -> DecodingOptions:
    """Return the decoding options that `scaling` implies."""
    if scaling != FIRST_PAGE_SCALING:
        return DecodingOptions()
    return DecodingOptions(
        first_page_only=True, accepts_two_bands=True, fourth_band_is_alpha=True, scales_raw_values=True
    )


def parse_scaling(value: Any, channels: int) -> Scaling:
    """Parse a mode name, `(black, white)`, one such pair per band, or the windows in a model card."""
    try:
        if isinstance(value, str):
            modes: tuple[Scaling, ...] = ("auto", "each", FIRST_PAGE_SCALING)
            return modes[modes.index(value)]
        if isinstance(value[0], IntensityWindow | dict):
            windows = tuple(
                item if isinstance(item, IntensityWindow) else decode_record(IntensityWindow, item)
                for item in value
            )
        else:
            black_levels, white_levels = np.atleast_2d(np.array(value, float)).T
            windows = (IntensityWindow(black_levels, white_levels),)
        if all(len(window.black) in (1, channels) for window in windows):
            return windows
    except LookupError, TypeError, ValueError:
        pass
    raise OptionError(
        '`window` must be "auto", "each", [black, white] with white > black, '
        f"or one such pair for each of {channels} channels; got {value!r}."
    )


def apply_scaling(image: RawImage, scaling: Scaling) -> tuple[Pixels, bool]:
    """Return uint8 pixels (height, width, num_bands), and whether `image` is outside the windows."""
    if get_decoding_options(scaling).scales_raw_values:
        if image.uses_frame_tags:
            image = dataclasses.replace(image, display_range=None, tone_curve=None, force_stretch=True)
        return dataclasses.replace(image, missing_mask=None).scale_full_range(), False
    if isinstance(scaling, str) or image.values.dtype in (np.uint8, bool):
        return image.scale_per_image(), False
    if scaling[0].seen is None:
        pixels = image.apply_window(np.array(scaling[0].black), np.array(scaling[0].white))
        return pixels, bool(np.mean((pixels == 0) | (pixels == 255)) > 0.99)
    if image.tone_curve or np.isnan(image.band_ranges).all():
        return image.scale_per_image(), False
    low, high = np.nanmean(image.band_ranges, axis=0)
    window = min(scaling, key=lambda window: _compute_window_cost(window, low, high))
    black_levels, white_levels = np.array(window.black), np.array(window.white)
    if _is_within_window(window, image, low, high):
        return image.apply_window(black_levels, white_levels), False
    assert window.seen is not None
    train_min, train_max, min_contrast = window.seen
    if (
        len(black_levels) == 1
        and min_contrast / _MAX_CONTRAST_REDUCTION <= high - low <= train_max - train_min
    ):
        # The contrast matches the training images: translate `window` by `shift` to contain [low, high].
        shift = high - train_max if high > train_max else low - train_min
        return image.apply_window(black_levels + shift, white_levels + shift), True
    return image.scale_per_image(), True


def _compute_window_cost(window: IntensityWindow, low: float, high: float) -> float:
    """Return a cost that penalizes the width of `window` and, more strongly, clipping of [low, high]."""
    assert window.seen is not None
    train_min, train_max, _ = window.seen
    return float(4 * np.log(max(high, train_max) - min(low, train_min)) - 3 * np.log(train_max - train_min))


def _is_within_window(window: IntensityWindow, image: RawImage, low: float, high: float) -> bool:
    assert window.seen is not None
    train_min, train_max, min_contrast = window.seen
    is_low_contrast = 0 < high - low < min_contrast / _MAX_CONTRAST_REDUCTION
    if is_low_contrast and high < train_min + _DARK_RANGE_FRACTION * (train_max - train_min):
        return False
    has_data = ~np.isnan(image.band_ranges[:, 0])
    grid = image.subsampled_values[..., has_data]
    band_ranges = image.band_ranges[has_data]
    intensities = np.where((grid >= band_ranges[:, 0]) & (grid <= band_ranges[:, 1]), grid, np.nan).mean(
        axis=2
    )
    intensities = intensities[~np.isnan(intensities)]
    lower_bound, upper_bound = min(train_min, np.mean(window.black)), max(train_max, np.mean(window.white))
    foreground_count = np.sum(intensities > train_min + _BACKGROUND_FRACTION * (train_max - train_min))
    return bool(
        2 * np.sum(intensities > upper_bound) <= foreground_count
        and 2 * np.sum(intensities < lower_bound) <= intensities.size
    )
