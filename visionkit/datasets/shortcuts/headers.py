"""Features from image file headers: dimensions, format, color mode, bit depth and JPEG quality."""

import functools
import io
import os
from contextlib import suppress
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin

from visionkit.datasets.image_store import ImageStore
from visionkit.datasets.shortcuts.scalar_features import ScalarFeature
from visionkit.images.dicom import read_dicom_header
from visionkit.images.formats import SIGNATURE_LENGTH, detect_format, open_pillow_image

_PILLOW_MODES = {"1": "grey", "L": "grey", "I": "grey", "F": "grey", "LA": "grey with alpha", "P": "palette"}
_DICOM_MODES = {"MONOCHROME2": "grey", "MONOCHROME1": "inverted grey", "PALETTE COLOR": "palette"}
_ARRAY_MODES = {1: "grey", 3: "RGB", 4: "RGBA"}
_BIT_DEPTHS = {"1": 1, "I": 32, "F": 32}


class _FileMetadata(NamedTuple):
    format: str | None = None
    mode: str | None = None
    bit_depth: int | None = None
    jpeg_quality: int | None = None


def extract_file_features(store: ImageStore, rows: np.ndarray) -> list[ScalarFeature]:
    """Return the header features of the images at the (num_samples,) `rows`, by reporting priority."""
    widths, heights = store.sizes[rows].T.astype(float)
    size_texts = [f"{width:.0f} x {height:.0f}" for width, height in zip(widths, heights, strict=True)]
    metadata = (_read_metadata(store.images[int(row)]) for row in rows)
    formats, modes, bit_depths, qualities = zip(*metadata, strict=True)
    quality_texts = [f"about {quality}" if quality else None for quality in qualities]
    dimensions = [widths, heights, widths / heights, widths * heights]
    return [
        ScalarFeature("file", "width and height", size_texts, dimensions),
        ScalarFeature("file", "format", formats),
        ScalarFeature("file", "mode", modes),
        ScalarFeature("file", "depth", [f"{depth}-bit" if depth else None for depth in bit_depths]),
        ScalarFeature("file", "JPEG quality", quality_texts, [np.array(qualities, float)]),
    ]


def _read_metadata(image: Any) -> _FileMetadata:
    if isinstance(image, Image.Image):
        return _read_pillow_metadata(image)
    if isinstance(image, bytes | bytearray | memoryview):
        return _read_file_metadata(io.BytesIO(image))
    if isinstance(image, str | os.PathLike):
        with suppress(OSError), open(image, "rb") as file:
            return _read_file_metadata(file)
        return _FileMetadata()
    array = np.asarray(image)
    channels = array.shape[2] if array.ndim == 3 else 1
    return _FileMetadata(None, _ARRAY_MODES.get(channels, f"{channels} channels"), 8 * array.itemsize)


def _read_file_metadata(file: IO[bytes]) -> _FileMetadata:
    signature = file.read(SIGNATURE_LENGTH)
    format_name = detect_format(signature)
    # A readable image may still fail in Pillow, whose parsers raise many exception types.
    with suppress(Exception):
        if format_name == "DICOM":
            header = read_dicom_header(file)
            mode = _DICOM_MODES.get(header.get("PhotometricInterpretation", ""), "RGB")
            return _FileMetadata(format_name, mode, header.get("BitsStored"))
        metadata = _read_pillow_metadata(open_pillow_image(file, format_name or ""))
        return metadata._replace(bit_depth=signature[24]) if format_name == "PNG" else metadata
    return _FileMetadata(format_name)


def _read_pillow_metadata(image: Image.Image) -> _FileMetadata:
    mode, _, layout = image.mode.partition(";")
    bit_depth = 16 if layout.startswith("16") else _BIT_DEPTHS.get(mode, 8)
    bit_depth = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (bit_depth,))[0]
    quality = None
    if tables := getattr(image, "quantization", None):
        quality = int(np.abs(_compute_quantization_sums() - sum(tables[min(tables)])).argmin()) + 1
    format_name = "JPEG" if image.format == "MPO" else image.format
    return _FileMetadata(format_name, _PILLOW_MODES.get(mode, mode), bit_depth, quality)


@functools.cache
def _compute_quantization_sums() -> np.ndarray:
    """Return the (100,) sums of libjpeg's luminance quantization tables for qualities 1 to 100."""
    table_sums = []
    for quality in range(1, 101):
        Image.new("L", (8, 8)).save(file := io.BytesIO(), "JPEG", quality=quality)
        file.seek(0)
        table_sums.append(sum(JpegImagePlugin.JpegImageFile(file).quantization[0]))
    return np.array(table_sums)
