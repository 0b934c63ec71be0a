"""Conversion of the input types that prediction accepts."""

import io
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from visionkit.errors import DataError
from visionkit.images import ImageLike, channels_last, find_images, without_masks
from visionkit.images.discovery import count_hidden_images, find_containers
from visionkit.utils import progress


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "detach") and hasattr(value, "cpu")  # file objects have `detach` too


def convert_to_array(values: Any) -> np.ndarray:
    return values.detach().cpu().numpy() if _is_tensor(values) else values


def convert_tensors(values: Any) -> Any:
    """Convert a tensor, or each tensor in a list, to an array, since NumPy cannot read GPU tensors."""
    return [*map(convert_to_array, values)] if isinstance(values, list | tuple) else convert_to_array(values)


def iterate_images(images: Any, channels: int) -> Iterator[ImageLike]:
    """Yield each image of a single input or an iterable, expanding directories and converting tensors."""
    if _is_tensor(images) and images.ndim == 3 and len(images) in (1, 3, channels):
        images = images[None]  # a single image of shape (channels, height, width)
    images = convert_to_array(images)
    is_single_array = isinstance(images, np.ndarray) and (
        images.ndim == 2 or (images.ndim == 3 and images.shape[2] in (1, 3, 4, channels))
    )
    is_single_image = (
        is_single_array
        or isinstance(images, str | bytes | bytearray | memoryview | os.PathLike | Image.Image)
        or is_file_object(images)
        or not isinstance(images, Iterable)
    )
    for image in [images] if is_single_image else images:
        if isinstance(image, str | os.PathLike) and os.path.isdir(image):
            if hidden_count := count_hidden_images(image):
                noun = "image" if hidden_count == 1 else "images"
                progress.log_message(
                    f"Warning: skipped {hidden_count:,} hidden {noun} in {image} "
                    "(a file or directory name starts with a dot). Pass their paths to include them."
                )
            if not (paths := without_masks(find_images(image)) or find_containers(image)):
                raise DataError(
                    f"The directory {image} contains no images. Pass image files or their directory."
                )
            yield from paths
        else:
            yield to_image_like(image)


def to_image_like(image: Any) -> ImageLike:
    """Convert `image`. Return an undecoded Pillow JPEG as bytes, to allow reduced-resolution decoding."""
    if isinstance(image, JpegImageFile) and image.tile and image.fp and not image.tell():
        image.fp.seek(0)
        return image.fp.read()
    if is_file_object(image):
        return _read_file_object(image)
    pixels = convert_to_array(image)
    return channels_last(pixels) if isinstance(pixels, np.ndarray) and pixels.ndim == 3 else pixels


def is_file_object(value: Any) -> bool:
    # Exclude a DataFrame with a column named `read`, and path classes that define `read`.
    return callable(getattr(value, "read", None)) and not isinstance(value, os.PathLike)


def _read_file_object(file: Any) -> bytes:
    """Return the bytes of `file` from its start, since a newly written buffer is positioned at its end."""
    name = getattr(file, "name", type(file).__name__)
    if isinstance(file, io.TextIOBase) or getattr(file, "encoding", None):  # for tempfile wrappers
        raise DataError(f"The file object {name!r} is in text mode. Use binary mode: open(path, 'rb').")
    try:
        if hasattr(file, "seekable") and file.seekable():
            file.seek(0)
        return bytes(file.read())
    except (OSError, ValueError) as error:
        raise DataError(
            f"Cannot read the file object {name!r} ({error}). It must be open for reading."
        ) from error
