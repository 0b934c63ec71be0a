"""DICOM decoding: color as 8-bit pixels, and grayscale as raw values with their display settings."""

import io
import struct
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from visionkit.errors import describe_missing_extra
from visionkit.images.color_conversion import scale_range
from visionkit.images.samples import IntensityUnits, RawImage

HEADER_LENGTH = 132
_PREAMBLE_LENGTH = 128
_MAGIC_BYTES = b"DICM"
_MISSING_EXTRA_MESSAGE = describe_missing_extra(
    "dicom", "pydicom", "pylibjpeg", "pylibjpeg-libjpeg", "pylibjpeg-openjpeg"
)


def is_dicom(header: bytes) -> bool:
    """Detect DICOM by its magic bytes or, without a preamble, by a first element in group 0002 or 0008."""
    if _MAGIC_BYTES in (header[_PREAMBLE_LENGTH:HEADER_LENGTH], header[:4]):
        return True
    if len(header) < HEADER_LENGTH:
        return False
    has_explicit_vr = header[4:6] in (b"UL", b"OB", b"UI", b"CS", b"DA", b"TM", b"SH", b"LO")
    return any(
        group in (2, 8) and element <= 0x70 and (has_explicit_vr or (byte_order == "<" and 0 < length <= 256))
        for byte_order in "<>"
        for group, element, length in [struct.unpack(f"{byte_order}HHI", header[:8])]
    )


def read_dicom_header(file: IO[bytes], *, include_pixels: bool = False) -> Any:
    """Read the pydicom dataset of `file`, whose header must satisfy `is_dicom`."""
    try:
        import pydicom
    except ImportError:
        raise ValueError(f"DICOM {_MISSING_EXTRA_MESSAGE}") from None
    file.seek(0)
    signature = file.read(HEADER_LENGTH)
    if signature[:4] == _MAGIC_BYTES and signature[_PREAMBLE_LENGTH:] != _MAGIC_BYTES:
        file = io.BytesIO(bytes(_PREAMBLE_LENGTH) + signature + file.read())
    file.seek(0)
    header = pydicom.dcmread(file, stop_before_pixels=not include_pixels, force=True)
    if not header.get("Rows") or not header.get("Columns"):
        raise ValueError("this DICOM file contains no image: its Rows or Columns tag is missing or 0")
    return header


def is_high_bit_depth(header: Any) -> bool:
    """Return whether `header` describes a grayscale image that is over 8 bits, signed or rescaled."""
    slope = _get_first_value(header, "RescaleSlope") or 1
    intercept = _get_first_value(header, "RescaleIntercept") or 0
    exceeds_uint8 = header.get("BitsAllocated", 8) > 8 or header.get("PixelRepresentation") == 1
    is_grayscale = str(header.get("PhotometricInterpretation")).startswith("MONOCHROME")
    return is_grayscale and (exceeds_uint8 or slope != 1 or intercept != 0)


def has_multiple_frames(header: Any) -> bool:
    return (_get_first_value(header, "NumberOfFrames") or 1) > 1


def read_dicom_image(file: IO[bytes]) -> RawImage:
    """Decode the first frame of a DICOM file."""
    from pydicom import pixels

    header = read_dicom_header(file, include_pixels=True)
    stored_values = _decode_first_frame(header)
    if header.PhotometricInterpretation == "PALETTE COLOR":
        colors = pixels.apply_color_lut(stored_values, header)[..., :3]
        return RawImage(scale_range(colors, 0, 255 if colors.max() <= 255 else 65535))
    if stored_values.ndim == 3:
        return RawImage(scale_range(stored_values, 0, 2**header.BitsStored - 1))
    stored_values = stored_values[..., None]
    uses_frame_tags = header.BitsAllocated > 8 and _merge_frame_tags(header)
    values = pixels.apply_modality_lut(stored_values, header)
    display_settings = _read_display_settings(header) or (
        {"display_range": (0, 2**header.BitsStored - 1)}
        if values.dtype == np.uint8
        else {"force_stretch": True}
    )
    is_inverted = header.PhotometricInterpretation == "MONOCHROME1"
    inversion_offset = _compute_inversion_offset(header, stored_values) if is_inverted else None
    if is_high_bit_depth(header):
        return RawImage(
            values,
            missing_mask=_compute_padding_mask(header, stored_values),
            inversion_offset=inversion_offset,
            units=_get_units(header),
            uses_frame_tags=uses_frame_tags,
            **display_settings,
        )
    return RawImage(
        RawImage(values, inversion_offset=inversion_offset, **display_settings).scale_full_range()
    )


def _decode_first_frame(header: Any) -> NDArray[Any]:
    from pydicom import pixels, uid

    if not any(tag_name in header for tag_name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise ValueError("the file is truncated, or contains no pixel data: its PixelData tag is missing")
    if "TransferSyntaxUID" not in header.file_meta:
        is_implicit, is_little_endian = header.original_encoding
        explicit_syntax = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        header.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit_syntax
        if "PixelData" in header and header["PixelData"].is_undefined_length:
            raise ValueError("this DICOM file is compressed, but has no TransferSyntaxUID")
    transfer_syntax = header.file_meta.TransferSyntaxUID
    decoder = pixels.get_decoder(transfer_syntax)
    # pydicom lists Pillow as a decoder for `JPEGExtended12Bit`, but Pillow cannot decode 12-bit data.
    is_12_bit_jpeg = transfer_syntax == uid.JPEGExtended12Bit and header.BitsStored > 8
    # Without `plugin`, pydicom tries GDCM first, which aborts the process on some corrupt files.
    plugin = "pylibjpeg" if "pylibjpeg" in decoder.available_plugins else ""
    if not decoder.is_available or (is_12_bit_jpeg and not plugin):
        raise ValueError(f"DICOM compressed as '{transfer_syntax.name}' {_MISSING_EXTRA_MESSAGE}")
    return pixels.pixel_array(header, index=0, decoding_plugin=plugin)


def _merge_frame_tags(header: Any) -> bool:
    """Copy an enhanced file's functional-group rescale and window tags to `header`; return True if any."""
    if any(name in header for name in ("RescaleIntercept", "WindowCenter", "VOILUTSequence")):
        return False
    tag_datasets = [
        tag_dataset
        for sequence_name in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
        for group in (header.get(sequence_name) or [])[:1]
        for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence")
        for tag_dataset in (group.get(name) or [])[:1]
    ]
    for tag_dataset in tag_datasets:
        header.update(tag_dataset)
    return bool(tag_datasets)


def _read_display_settings(header: Any) -> dict[str, Any]:
    """Return the first VOI lookup table or window as keyword arguments for `RawImage`."""
    from pydicom.pixels import apply_voi_lut

    if header.get("VOILUTSequence"):
        white_level = 2 ** header.VOILUTSequence[0].LUTDescriptor[2] - 1
        return {
            "tone_curve": lambda values: scale_range(
                apply_voi_lut(values.astype(np.int32), header), 0, white_level
            )
        }
    center, width = _get_first_value(header, "WindowCenter"), _get_first_value(header, "WindowWidth")
    if center is None or width is None or width <= 0:
        return {}
    if header.get("VOILUTFunction") == "SIGMOID":
        return {"tone_curve": lambda values: scale_range(np.tanh(2 * (values - center) / width), -1, 1)}
    is_exact = header.get("VOILUTFunction") == "LINEAR_EXACT" or width <= 1
    return {"display_range": (center - width / 2, center + width / 2 - (0 if is_exact else 1))}


def _get_units(header: Any) -> IntensityUnits:
    if header.get("Modality") == "CT" and "RescaleIntercept" in header:
        return "Hounsfield"
    return "arbitrary" if header.get("Modality") == "MR" else None


def _compute_inversion_offset(header: Any, stored_values: NDArray[Any]) -> float:
    from pydicom.pixels import apply_modality_lut

    if stored_values.dtype.kind == "f":
        return 0.0
    level_count = 2**header.BitsStored
    bounds = np.array([0, level_count - 1]) - (level_count // 2 if header.PixelRepresentation else 0)
    return float(apply_modality_lut(bounds, header).astype(float).sum())


def _compute_padding_mask(header: Any, stored_values: NDArray[Any]) -> NDArray[np.bool_] | None:
    """Return the (height, width, 1) padding mask of `stored_values`, which are not yet rescaled."""
    prefix = {"float32": "Float", "float64": "DoubleFloat"}.get(stored_values.dtype.name, "")
    tag_values = (_get_first_value(header, f"{prefix}PixelPadding{name}") for name in ("Value", "RangeLimit"))
    bounds = [bound for bound in tag_values if bound is not None]
    if stored_values.dtype.kind == "i":  # some writers encode a negative value as unsigned 16-bit
        bounds = [bound - 2**16 if bound >= 2**15 else bound for bound in bounds]
    return (stored_values >= min(bounds)) & (stored_values <= max(bounds)) if bounds else None


def _get_first_value(header: Any, tag_name: str) -> float | None:
    value = header.get(tag_name)
    return None if value is None or value == "" or isinstance(value, bytes) else float(np.ravel(value)[0])
