"""The specification of a model's input preprocessing."""

import math
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from visionkit.errors import OptionError
from visionkit.images.windows import Scaling, parse_scaling
from visionkit.utils.schema import declare_stored_keys, encode_record

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
MAX_SIZE = 4096
MAX_CHANNELS = 512
MAX_ELEMENT_COUNT = 4 * MAX_SIZE**2


@declare_stored_keys("size", "channels", "mean", "std", "crop_from", "clahe", "mask_blend", "width", "window")
@dataclass(frozen=True)
class Preprocessing:
    """The settings that convert an image to a model input. They are stored with the weights.

    Attributes:
        size: The side length of a square input in pixels, or the height if `width` is set.
        channels: 1 for grayscale, 3 for RGB. Other counts require TIFFs or arrays with that many channels.
        mean: The mean subtracted from values scaled to [0, 1]: one value, or one per channel.
        std: The standard deviation by which the centered values are divided.
        crop_from: Resize the shorter side to this length, then center-crop. By default the entire image is
            resized without cropping, which preserves content at its edges.
        clahe: Whether to enhance local contrast with adaptive histogram equalization (CLAHE).
        mask_blend: The opacity with which the image's masks are blended into it. This leaks labels.
        width: The width of a non-square input.
        window: The intensity window of high-bit-depth images: `(black, white)`, or one pair per channel.
            Training replaces `"auto"` with windows fitted to the training images. Before training, and with
            `"each"`, each image is scaled independently. 8-bit images are never scaled.
    """

    size: int = 224
    channels: int = 3
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    crop_from: int | None = None
    clahe: bool = False
    mask_blend: float = 0.0
    width: int | None = None
    window: Scaling = field(default="auto", repr=False)

    def __post_init__(self) -> None:
        size = _validate_integer("size", self.size, 1, MAX_SIZE)
        channels = _validate_integer("channels", self.channels, 1, MAX_CHANNELS)
        width = size if self.width is None else _validate_integer("width", self.width, 1, MAX_SIZE)
        if size * width * channels > MAX_ELEMENT_COUNT:
            raise OptionError(
                f"The input shape {size} x {width} x {channels} is too large: the limit is "
                f"{MAX_ELEMENT_COUNT:,} values. Use a smaller `size`."
            )
        if not isinstance(self.clahe, bool):
            raise OptionError(f"`clahe` must be true or false; got {self.clahe!r}.")
        if not _is_number(self.mask_blend) or not 0 <= self.mask_blend <= 1:
            raise OptionError(f"`mask_blend` must be a number from 0 to 1; got {self.mask_blend!r}.")
        validated_fields = {
            "size": size,
            "channels": channels,
            "mean": _validate_channel_values("mean", self.mean, channels),
            "std": _validate_channel_values("std", self.std, channels),
            "mask_blend": float(self.mask_blend),
            "width": None if width == size else width,
            "window": parse_scaling(self.window, channels),
        }
        if self.crop_from is not None:
            min_size = max(size, width)
            validated_fields["crop_from"] = _validate_integer(
                "crop_from", self.crop_from, min_size, 2 * MAX_SIZE
            )
        for name, value in validated_fields.items():
            object.__setattr__(self, name, value)
        if min(self.std) <= 0:
            raise OptionError(f"`std` must be > 0; got {self.std}.")

    @property
    def shape(self) -> tuple[int, int, int]:
        """The input shape (height, width, channels)."""
        return self.size, self.width or self.size, self.channels

    @property
    def side(self) -> int:
        """The side length of a square with approximately the same pixel count as the input."""
        return math.isqrt(self.size * (self.width or self.size))

    def statistics(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return mean and std, each of shape (channels,). RGB values are averaged if `channels` != 3."""
        mean, std = (
            np.full(self.channels, values if len(values) == self.channels else np.mean(values), np.float32)
            for values in (self.mean, self.std)
        )
        return mean, std

    def get_pixel_settings(self) -> dict[str, Any]:
        """Return the fields that affect the uint8 pixels, for use as a cache key."""
        return {key: value for key, value in encode_record(self).items() if key not in ("mean", "std")}


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _validate_integer(name: str, value: Any, min_value: int, max_value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not min_value <= int(value) <= max_value:
        raise OptionError(f"`{name}` must be an integer from {min_value} to {max_value}; got {value!r}.")
    return int(value)


def _validate_channel_values(name: str, values: Any, channels: int) -> tuple[float, ...]:
    channel_values = list(values) if isinstance(values, list | tuple | np.ndarray) else [values]
    if len(channel_values) not in (1, 3, channels) or not all(map(_is_number, channel_values)):
        raise OptionError(f"`{name}` must be one number, or one per channel ({channels}); got {values!r}.")
    return tuple(map(float, channel_values))
