"""Conversion of an image to the uint8 pixels of a model input."""

import os

import numpy as np
from PIL import Image

from visionkit.errors import ImageError
from visionkit.images.color_conversion import Pixels, to_uint8
from visionkit.images.decoding import (
    ImageLike,
    decode_image,
    describe_source,
    has_compatible_channels,
    read_raw_image,
)
from visionkit.images.masks import blend, find_masks, read_mask
from visionkit.images.preprocessing import Preprocessing
from visionkit.images.windows import apply_scaling

# `Image.draft` downscaling is coarse: decode JPEGs at >= 2x the target size, then resize bilinearly.
_JPEG_DRAFT_FACTOR = 2
RESIZE_FILTER = Image.Resampling.BILINEAR
CLAHE_CLIP_LIMIT = 2.0
CLAHE_GRID_SHAPE = (8, 8)


def prepare(source: ImageLike, preprocessing: Preprocessing) -> Pixels:
    """Decode and resize an image, then apply CLAHE and mask blending if `preprocessing` enables them.

    Returns:
        An unnormalized uint8 array of shape `preprocessing.shape`.

    Example:
        >>> prepare(np.zeros((30, 40), np.uint8), Preprocessing(size=8)).shape
        (8, 8, 3)
    """
    return prepare_with_range_check(source, preprocessing)[0]


def prepare_with_range_check(source: ImageLike, preprocessing: Preprocessing) -> tuple[Pixels, bool]:
    """Return the (height, width, channels) result of `prepare`, and the out-of-window flag of `source`."""
    channels = preprocessing.channels
    window = preprocessing.window
    if channels not in (1, 3) or (
        isinstance(source, np.ndarray) and has_compatible_channels(source, channels)
    ):
        with read_raw_image(source, channels) as raw_image:
            assert raw_image is not None
            pixels, is_out_of_window = apply_scaling(raw_image, window)
        size = (pixels.shape[1], pixels.shape[0])
        pixels = _resize_array(pixels, preprocessing)
    else:
        min_size = get_jpeg_draft_size(preprocessing)
        with decode_image(source, min_size, window, allow_extra_bands=False) as (image, is_out_of_window):
            size = image.size
            pixels = _resize_image(image.convert("L") if channels == 1 else image, preprocessing)
    if preprocessing.clahe:
        pixels = _apply_clahe(pixels)
    if preprocessing.mask_blend:
        mask = _load_resized_mask(source, size, preprocessing) > 127
        pixels = blend(pixels, mask, preprocessing.mask_blend)
    return pixels if pixels.shape[2] == channels else pixels.repeat(3, axis=2), is_out_of_window


def get_jpeg_draft_size(preprocessing: Preprocessing) -> int:
    """Return the minimum width and height to which a JPEG may be reduced while it is decoded."""
    return _JPEG_DRAFT_FACTOR * (preprocessing.crop_from or preprocessing.size)


def _resize_array(pixels: Pixels, preprocessing: Preprocessing) -> Pixels:
    if pixels.shape[:2] == preprocessing.shape[:2] and preprocessing.crop_from in (None, preprocessing.size):
        return pixels.copy()
    if pixels.shape[2] == 3:
        return _resize_image(Image.fromarray(pixels), preprocessing)
    planes = [_resize_image(Image.fromarray(plane), preprocessing) for plane in pixels.transpose(2, 0, 1)]
    return np.concatenate(planes, axis=2)


def _resize_image(image: Image.Image, preprocessing: Preprocessing) -> Pixels:
    height, width, _ = preprocessing.shape
    box = None
    if resize_length := preprocessing.crop_from:
        # Resize only the crop region; an extreme aspect ratio would otherwise give a huge intermediate image.
        (left, right), (top, bottom) = (
            _compute_center_crop(length, length * resize_length // min(image.size), crop_length)
            for length, crop_length in zip(image.size, (width, height), strict=True)
        )
        box = (left, top, right, bottom)
    return np.array(image.resize((width, height), RESIZE_FILTER, box)).reshape(height, width, -1)


def _compute_center_crop(length: int, resized_length: int, crop_length: int) -> tuple[float, float]:
    start = round((resized_length - crop_length) / 2)
    return start * length / resized_length, (start + crop_length) * length / resized_length


def _apply_clahe(pixels: Pixels) -> Pixels:
    import cv2

    clahe = cv2.createCLAHE(clipLimit=CLAHE_CLIP_LIMIT, tileGridSize=CLAHE_GRID_SHAPE)
    if pixels.shape[2] != 3:
        return np.dstack([clahe.apply(plane) for plane in cv2.split(pixels)]).astype(np.uint8)
    # Equalizing only luma preserves hue, and gives the same result for 1- and 3-channel grayscale.
    luma, *chroma = cv2.split(cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb))
    return np.asarray(cv2.cvtColor(cv2.merge([clahe.apply(luma), *chroma]), cv2.COLOR_YCrCb2RGB), np.uint8)


def _load_resized_mask(
    source: ImageLike, image_size: tuple[int, int], preprocessing: Preprocessing
) -> Pixels:
    mask_paths = find_masks(source) if isinstance(source, str | os.PathLike) else []
    if not mask_paths:
        reason = "the model requires a mask: pass the path of an image with NAME_mask.png in its directory"
        raise ImageError(describe_source(source), reason)
    return _resize_image(Image.fromarray(to_uint8(read_mask(mask_paths, image_size))), preprocessing)[..., 0]
