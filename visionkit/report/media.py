"""Encoding of images and figures as data URLs, so that the report is a single file."""

import base64
import io
import warnings
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

from visionkit.errors import VisionkitError
from visionkit.plots.overlay import convert_to_rgb, create_color_key, overlay_heatmap
from visionkit.report.content import THUMBNAIL_SIZE, ImageLookup

# The maximum image size, in pixels, for PNG encoding. Upscaling would make JPEG artifacts visible.
MAX_LOSSLESS_SIZE = 64


def encode_figure_url(figure: Figure) -> str:
    """Encode `figure` as SVG. Text elements are faster than paths, and let the browser select fonts."""
    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "report"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return _format_data_url("svg+xml", buffer)


def try_load_image(image_lookup: ImageLookup | None, path: str) -> NDArray[Any] | None:
    """Return the (height, width, channels) image at `path`, or None if it is missing or unreadable."""
    try:
        return image_lookup(path) if image_lookup else None
    except VisionkitError, OSError:
        return None


def encode_image_url(image_lookup: ImageLookup | None, image_size: int, path: str) -> str | None:
    pixels = try_load_image(image_lookup, path)
    return None if pixels is None else _encode_pil_image(_create_thumbnail(pixels, image_size))


def encode_heatmap_url(image: NDArray[Any], heatmap: NDArray[Any]) -> str:
    """Encode the overlay of a 2-D `heatmap` of any size on a (height, width, 1 or 3) `image`."""
    thumbnail = np.asarray(_create_thumbnail(image, 2 * THUMBNAIL_SIZE))
    return _encode_pil_image(Image.fromarray(overlay_heatmap(thumbnail, heatmap)))


def encode_color_key_url() -> str:
    return _encode_pil_image(Image.fromarray(create_color_key()))


def _create_thumbnail(pixels: NDArray[Any], image_size: int) -> Image.Image:
    image = Image.fromarray(convert_to_rgb(pixels))
    image.thumbnail((image_size, image_size))
    return image


def _encode_pil_image(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image_format = "png" if max(image.size) <= MAX_LOSSLESS_SIZE else "jpeg"
    image.save(buffer, image_format, quality=82)
    return _format_data_url(image_format, buffer)


def _format_data_url(image_format: str, buffer: io.BytesIO) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
