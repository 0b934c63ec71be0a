"""Browser-compatible thumbnails for any supported image format."""

import base64
import io
from pathlib import Path

from visionkit.images.decoding import decode_image
from visionkit.images.windows import Scaling

# Small images are encoded losslessly, because upscaling would magnify JPEG artefacts.
_MAX_LOSSLESS_PIXEL_COUNT = 128 * 128


def encode_thumbnail_url(path: Path, image_size: int, window: Scaling) -> str:
    """Return a data URL of the image, with EXIF orientation applied and no side longer than `image_size`."""
    with decode_image(path, image_size, window) as (decoded_image, _):
        image = decoded_image.copy()
    image.thumbnail((image_size, image_size))
    image_format = "png" if image.width * image.height <= _MAX_LOSSLESS_PIXEL_COUNT else "jpeg"
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=92, subsampling=0, icc_profile=None)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
