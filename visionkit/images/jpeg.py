"""Opening of JPEG files above Pillow's pixel limit, which can only be raised process-wide."""

import io
from typing import IO

from PIL import Image, ImageFile, JpegImagePlugin

_START_OF_SCAN = 0xDA
_START_OF_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MAX_SEGMENT_COUNT = 10_000


def open_jpeg(file: IO[bytes]) -> ImageFile.ImageFile:
    """Open a JPEG without Pillow's pixel limit. The caller must enforce a limit before decoding."""
    size_offset, size, header_length = _scan_header(file)
    file.seek(0)
    if not header_length or size[0] * size[1] <= (Image.MAX_IMAGE_PIXELS or size[0] * size[1]):
        return JpegImagePlugin.jpeg_factory(file, "")
    # Pillow checks `MAX_IMAGE_PIXELS` during parsing: parse a copy of the header with the size set to 1 x 1.
    header = bytearray(file.read(header_length))
    header[size_offset : size_offset + 4] = b"\0\1\0\1"
    image = JpegImagePlugin.JpegImageFile(io.BytesIO(header))
    image.fp, image._size = file, size
    image.tile = [tile._replace(extents=tile.extents and (0, 0, *size)) for tile in image.tile]
    return image


def _scan_header(file: IO[bytes]) -> tuple[int, tuple[int, int], int]:
    """Return the size field's offset, (width, height), and the header length (0 if it is malformed)."""
    size_offset = 0
    size = (0, 0)
    offset = file.seek(2)
    for _ in range(_MAX_SEGMENT_COUNT):
        segment = file.read(9)
        if len(segment) < 9 or segment[0] != 0xFF:
            break
        if segment[1] in _START_OF_FRAME_MARKERS:
            size_offset = offset + 5
            size = (int.from_bytes(segment[7:9]), int.from_bytes(segment[5:7]))
        offset = file.seek(offset + (1 if segment[1] == 0xFF else 2 + int.from_bytes(segment[2:4])))
        if segment[1] == _START_OF_SCAN:
            return size_offset, size, offset
    return size_offset, size, 0
