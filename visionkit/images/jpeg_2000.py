"""Decoding of high-bit-depth color JPEG 2000, which Pillow reduces to 8 bits, with overflow at white."""

import os
import struct
from typing import IO

from visionkit.images.samples import RawImage

_CODESTREAM_SIGNATURE = b"\xff\x4f\xff\x51"
# The offset of the first component's precision in the SIZ marker segment (ISO/IEC 15444-1, A.5.1).
_PRECISION_OFFSET = 42


def read_bit_depth(file: IO[bytes]) -> int:
    """Return the bit depth of the first component of a JP2 file or a raw codestream."""
    file.seek(0)
    while not (box_header := file.read(8)).startswith(_CODESTREAM_SIGNATURE):
        length, box_type = struct.unpack(">I4s", box_header)
        content_length = struct.unpack(">Q", file.read(8))[0] - 16 if length == 1 else length - 8
        if box_type != b"jp2c":
            file.seek(max(content_length, 0), os.SEEK_CUR)
    file.seek(_PRECISION_OFFSET - len(box_header), os.SEEK_CUR)
    return (file.read(1)[0] & 0x7F) + 1


def read_raw_image(file: IO[bytes]) -> RawImage:
    """Decode a file with 2 to 4 components to values of shape (height, width, num_components)."""
    import imagecodecs

    file.seek(0)
    values = imagecodecs.jpeg2k_decode(file.read(), planar=False)
    return RawImage(values, has_alpha=values.shape[2] in (2, 4))
