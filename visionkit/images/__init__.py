"""Image decoding and resizing, shared by training, prediction, export and serving."""

from visionkit.images.color_conversion import visible
from visionkit.images.decoding import ImageLike, channels_last, image_size, read_image
from visionkit.images.discovery import find_images, natural_key
from visionkit.images.masks import blend, find_masks, is_mask, read_mask, without_masks
from visionkit.images.preparation import prepare
from visionkit.images.preprocessing import Preprocessing

__all__ = [
    "ImageLike",
    "Preprocessing",
    "blend",
    "channels_last",
    "find_images",
    "find_masks",
    "image_size",
    "is_mask",
    "natural_key",
    "prepare",
    "read_image",
    "read_mask",
    "visible",
    "without_masks",
]
