"""Decoding of images from paths, bytes, PIL images and arrays."""

import dataclasses
import io
import math
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from visionkit.errors import ImageError, describe_missing_module
from visionkit.images.color_conversion import Pixels, convert_for_display
from visionkit.images.formats import MAX_PIXELS, ImageHeader, has_more_frames, read_header, read_orientation
from visionkit.images.samples import RawImage
from visionkit.images.windows import Scaling, apply_scaling, get_decoding_options
from visionkit.utils import progress

type ImageLike = str | os.PathLike[str] | bytes | Image.Image | NDArray[Any]

# Images above this pixel count are decoded serially, to keep peak memory independent of the thread count.
_LARGE_IMAGE_PIXEL_COUNT = 32_000_000
_large_image_lock = threading.RLock()
_multi_frame_warning_shown = threading.Event()


def read_image(source: ImageLike) -> Pixels:
    """Decode an image to sRGB, applying its EXIF orientation and compositing transparency on white.

    Args:
        source: A path, a file's bytes, a PIL image, or an RGB-order array (height, width[, channels]).

    Returns:
        A uint8 array of shape (height, width, 3). Above 128 megapixels, the width and height are halved.

    Raises:
        ImageError: The image is missing, corrupt, too large or in an unsupported format.

    Example:
        >>> read_image(np.ones((4, 6))).shape
        (4, 6, 3)
    """
    with decode_image(source) as (image, _):
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))


class ImageMetadata(NamedTuple):
    """The oriented size, and fields of `ImageHeader`. `band_count` is 0 for grayscale and RGB images."""

    width: int = 0
    height: int = 0
    is_high_bit_depth: bool = False
    band_count: int = 0
    is_displayable: bool = True
    is_rgba_tiff: bool = False
    plane_count: int = 1


def read_image_metadata(source: ImageLike) -> ImageMetadata:
    """Read the metadata of `source` from its header, without decoding the pixels."""
    if isinstance(source, np.ndarray):
        check_array(source)
        height, width, channel_count = np.atleast_3d(source).shape
        is_high_bit_depth = source.dtype not in (np.uint8, bool)
        return ImageMetadata(
            width, height, is_high_bit_depth, channel_count if channel_count > 4 else 0, channel_count <= 4
        )
    with open_image(source, allow_stacks=True) as header:
        return ImageMetadata(
            *header.size,
            header.is_high_bit_depth,
            header.band_count or 0,
            header.is_displayable,
            header.is_rgba_tiff,
            header.plane_count,
        )


def is_multi_frame(source: ImageLike, scaling: Scaling) -> bool:
    """Return whether `source` has frames or pages after the first, which decoding with `scaling` ignores."""
    if isinstance(source, np.ndarray):
        return False
    with open_image(source, first_page_only=get_decoding_options(scaling).first_page_only) as header:
        return header.has_more_frames


def image_size(source: ImageLike) -> tuple[int, int]:
    """Return (width, height) after EXIF orientation, reading only the header."""
    return read_image_metadata(source)[:2]


def describe_source(source: object) -> str:
    """Return the name of the image `source` for use in messages."""
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source)
    if isinstance(source, np.ndarray):
        return f"an array of shape {source.shape}"
    return str(getattr(source, "filename", "") or "the image")


def check_array(array: NDArray[Any]) -> None:
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "buif":
        reason = f"expected a non-empty numeric array (height, width[, channels]); got dtype {array.dtype}"
        raise ImageError(describe_source(array), reason)


@contextmanager
def decode_image(
    source: ImageLike,
    min_size: int | None = None,
    scaling: Scaling = "each",
    *,
    allow_extra_bands: bool = True,
) -> Iterator[tuple[Image.Image, bool]]:
    """Yield the oriented image in mode L or RGB, and whether it is outside the windows of `scaling`.

    A JPEG may be downscaled, but not below `min_size`. With `allow_extra_bands`, a multiband image is
    reduced to its first one or three bands instead of being rejected.
    """
    options = get_decoding_options(scaling)
    with open_image(source, first_page_only=options.first_page_only) as header:
        is_accepted_two_band = options.accepts_two_bands and header.band_count == 2
        if not (header.is_displayable or allow_extra_bands or is_accepted_two_band):
            raise ValueError(f"it has {header.band_count} bands, but the model expects grayscale or RGB")
        pixel_count = math.prod(header.size)
        is_out_of_window = False
        if pixel_count > MAX_PIXELS:
            min_size = min(min_size or pixel_count, min(header.size) // 2)
        with _get_decode_lock(header):
            image = _load_pixels(header, min_size)
            if isinstance(image, RawImage):
                if options.fourth_band_is_alpha and header.is_high_bit_depth and image.values.shape[2] == 4:
                    image = dataclasses.replace(image, has_alpha=True)
                display_image = image.select_display_bands()
                scaled_pixels, is_out_of_window = apply_scaling(display_image, scaling)
                image = display_image.to_image(scaled_pixels)
            image = convert_for_display(image)
            if image.width * image.height > MAX_PIXELS:
                image = image.reduce(2)
            yield header.apply_orientation(image), is_out_of_window


@contextmanager
def read_raw_image(source: ImageLike, channels: int) -> Iterator[RawImage | None]:
    """Yield the unscaled values for a model with `channels` input channels, or None for an 8-bit image."""
    if isinstance(source, np.ndarray) and has_compatible_channels(source, channels):
        yield RawImage(np.atleast_3d(source), in_memory=True)
    elif channels in (1, 3):
        with open_image(source) as header, _get_decode_lock(header):
            image = _load_pixels(header, None) if header.is_high_bit_depth else None
            yield image.select_display_bands() if isinstance(image, RawImage) else None
    else:
        message = f"the model requires a TIFF or an array of shape (height, width, {channels})"
        if isinstance(source, np.ndarray):
            raise ImageError(describe_source(source), message)
        with open_image(source) as header, _get_decode_lock(header):
            raw_image = header.load_bands() if header.load_bands else None
            if raw_image is None or channels not in (raw_image.values.shape[2], raw_image.bands.shape[2]):
                raise ValueError(message + (f"; got {raw_image.bands.shape[2]} bands" if raw_image else ""))
            yield dataclasses.replace(raw_image, has_alpha=raw_image.values.shape[2] > channels)


def has_compatible_channels(array: NDArray[Any], expected_channels: int) -> bool:
    check_array(array)
    channels = array.shape[2] if array.ndim == 3 else 1
    return channels == expected_channels or (channels, expected_channels) == (1, 3)


def _get_decode_lock(header: ImageHeader) -> AbstractContextManager[Any]:
    element_count = math.prod(header.size) * max(header.band_count or 0, 4)
    return _large_image_lock if element_count > 4 * _LARGE_IMAGE_PIXEL_COUNT else nullcontext()


def _load_pixels(header: ImageHeader, min_size: int | None) -> Image.Image | RawImage:
    image = header.load(min_size)
    return RawImage.from_image(image) if isinstance(image, Image.Image) and image.mode[0] in "IF" else image


@contextmanager
def open_image(
    source: ImageLike, *, first_page_only: bool = False, allow_stacks: bool = False
) -> Iterator[ImageHeader]:
    """Yield the header of an image within the pixel limit. Exceptions in the block become `ImageError`.

    A z-stack or time series is rejected unless `first_page_only` or `allow_stacks` is set.
    """
    try:
        with _open_header(source, first_page_only) as header:
            width, height = header.size
            if not 0 < width * height <= header.max_pixels:
                max_megapixels = header.max_pixels // 1_000_000
                raise ValueError(
                    f"it has {width} x {height} pixels, and the limit is {max_megapixels} megapixels"
                )
            if not isinstance(source, Image.Image):  # the caller has already selected a PIL image's frame
                _check_frames(header, describe_source(source), allow_stacks)
            yield header
    except ImageError:
        raise
    except Exception as error:  # decoders raise many exception types for corrupt input
        raise ImageError(describe_source(source), _describe_decode_error(error)) from error


def _check_frames(header: ImageHeader, name: str, allow_stacks: bool) -> None:
    if header.plane_count > 1 and not allow_stacks:
        raise ValueError(
            f"it is a stack of {header.plane_count:,} slices or time points. Save a single plane or a "
            "projection. If the planes are channels, save the file with the axes CYX"
        )
    if header.has_more_frames and header.plane_count == 1 and not _multi_frame_warning_shown.is_set():
        _multi_frame_warning_shown.set()
        progress.log_message(
            f"Warning: {name} has multiple frames or pages. Only the first frame of such files is read."
        )


def _describe_decode_error(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "there is not enough memory to decode it"
    if isinstance(error, ModuleNotFoundError):
        return f"it {describe_missing_module(str(error.name))}"
    if "'imagecodecs' package" in str(error):  # tifffile reports a missing codec only as text
        return f"its compression {describe_missing_module('imagecodecs')}"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    message = " ".join(str(error).split())
    if message and isinstance(error, ValueError | OSError | Image.DecompressionBombError):
        return message
    return f"the file is corrupt or in an unsupported format ({message or type(error).__name__})"


@contextmanager
def _open_header(source: ImageLike, first_page_only: bool) -> Iterator[ImageHeader]:
    if isinstance(source, str | os.PathLike):
        if os.path.exists(source) and not os.path.isfile(source):
            raise ValueError("it is not a file, but a directory or a special file. Pass an image file")
        with open(source, "rb") as file:
            yield read_header(file, first_page_only=first_page_only)
    elif isinstance(source, bytes | bytearray | memoryview):
        yield read_header(io.BytesIO(source), first_page_only=first_page_only)
    elif isinstance(source, Image.Image):
        yield _read_pil_image_header(source)
    elif isinstance(source, np.ndarray):
        check_array(source)
        if source.ndim == 3 and source.shape[2] > 4:
            raise ValueError(f"expected 1 to 4 channels on the last axis; got {source.shape[2]}")
        values = np.atleast_3d(source)
        raw_image = RawImage(values, has_alpha=values.shape[2] in (2, 4), in_memory=True)
        size = (source.shape[1], source.shape[0])
        yield ImageHeader(size, lambda _: raw_image, is_high_bit_depth=source.dtype != np.uint8)
    else:
        raise ValueError(f"expected a path, bytes, a PIL image or a NumPy array; got {type(source).__name__}")


def _read_pil_image_header(image: Image.Image) -> ImageHeader:
    file = getattr(image, "fp", None) if getattr(image, "tile", None) else None
    if file and image.format in ("EPS", "WMF"):
        raise ValueError(f"{image.format} is not supported; save it as PNG")
    if file and image.format in ("PNG", "TIFF", "PPM") and image.tell() == 0:
        # `image` is not decoded yet: reread `file` to preserve its bit depth and orientation.
        file.seek(0)
        return read_header(io.BytesIO(file.read()), first_page_only=True)

    def load_pixels(_: int | None) -> Image.Image:
        image.load()
        return image

    return ImageHeader(
        image.size,
        load_pixels,
        read_orientation(image),
        is_high_bit_depth=image.mode[0] in "IF",
        has_more_frames=has_more_frames(image),
    )


def channels_last(array: NDArray[Any]) -> NDArray[Any]:
    """Return an image or batch as (..., height, width, channels), moving a leading channel axis last."""
    shape = array.shape[-3:]
    may_be_chw = shape[0] in (1, 3, 4) or shape[0] < shape[1] == shape[2]
    return np.moveaxis(array, -3, -1) if may_be_chw and shape[2] not in (1, 3, 4) else array
