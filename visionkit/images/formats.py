"""Format detection and header parsing. Decoding is deferred until the pixel count is validated."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

from visionkit.errors import describe_missing_extra
from visionkit.images import dicom, jpeg_2000, tiff
from visionkit.images.jpeg import open_jpeg
from visionkit.images.samples import RawImage
from visionkit.images.stacks import TiffDirectory, get_page_shape

MAX_PIXELS = 128_000_000
MAX_PHOTO_PIXELS = 260_000_000
SIGNATURE_LENGTH = dicom.HEADER_LENGTH

# An allowlist: some of Pillow's other plugins start external programs.
_PILLOW_PLUGINS = {
    "JPEG": "Jpeg",
    "PNG": "Png",
    "BMP": "Bmp",
    "GIF": "Gif",
    "WEBP": "WebP",
    "TIFF": "Tiff",
    "PPM": "Ppm",
    "JPEG2000": "Jpeg2K",
    "AVIF": "Avif",
}
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class ImageHeader:
    """The header of an image whose pixels may not be decoded yet.

    Attributes:
        stored_size: The width and height before the orientation is applied.
        load: Decodes the pixels. Given a minimum size, it may downscale a JPEG, but not below that size.
        orientation: The EXIF orientation that must be applied to the result of `load`.
        max_pixels: The maximum pixel count for this format.
        is_high_bit_depth: Whether the values are not 8-bit and therefore need scaling.
        band_count: The number of bands excluding alpha, or None for a grayscale or RGB image.
        is_displayable: Whether the image is grayscale or RGB, possibly followed by extra bands.
        load_bands: Decodes all bands of a TIFF, including alpha.
        is_rgba_tiff: Whether the file is an RGB TIFF whose fourth band is declared as alpha.
        plane_count: The number of slices or time points that the file declares.
        has_more_frames: Whether other frames or pages follow the one that `load` returns.
    """

    stored_size: tuple[int, int]
    load: Callable[[int | None], Image.Image | RawImage]
    orientation: int = 1
    max_pixels: int = MAX_PIXELS
    is_high_bit_depth: bool = False
    band_count: int | None = None
    is_displayable: bool = True
    load_bands: Callable[[], RawImage] | None = None
    is_rgba_tiff: bool = False
    plane_count: int = 1
    has_more_frames: bool = False

    @property
    def size(self) -> tuple[int, int]:
        return self.stored_size[::-1] if self.orientation in (5, 6, 7, 8) else self.stored_size

    def apply_orientation(self, image: Image.Image) -> Image.Image:
        method = _TRANSPOSE_BY_ORIENTATION.get(self.orientation)
        return image if method is None else image.transpose(method)


def detect_format(signature: bytes) -> str | None:
    """Return the format name for a file's first `SIGNATURE_LENGTH` bytes, or None if it is unsupported."""
    if dicom.is_dicom(signature):
        return "DICOM"
    if signature[4:8] == b"ftyp" and signature[8:12] in _HEIC_BRANDS and b"avif" not in signature[:40]:
        return "HEIC"
    for name, plugin in _PILLOW_PLUGINS.items():
        if name not in Image.OPEN:
            importlib.import_module(f"PIL.{plugin}ImagePlugin")
        accepts_signature = Image.OPEN[name][1]
        if accepts_signature and accepts_signature(signature[:16]) is True:
            return name
    return None


def open_pillow_image(file: IO[bytes], format_name: str) -> ImageFile.ImageFile:
    """Open `file` with its Pillow plugin, bypassing the process-wide pixel limit of `Image.open`."""
    if format_name == "JPEG":
        return open_jpeg(file)
    file.seek(0)
    return Image.OPEN[format_name][0](file, "")


def read_header(file: IO[bytes], *, first_page_only: bool = False) -> ImageHeader:
    """Read the header of `file`, which must remain open until the pixels are loaded.

    With `first_page_only`, a TIFF's metadata about its other pages is ignored.
    """
    signature = file.read(SIGNATURE_LENGTH)
    file.seek(0)
    if not signature:
        raise ValueError("the file is empty")
    if not (format_name := detect_format(signature)):
        raise ValueError(f"not an image in a supported format ({', '.join(_PILLOW_PLUGINS)}, HEIC, DICOM)")
    if format_name == "DICOM":
        tags = dicom.read_dicom_header(file)
        return ImageHeader(
            (int(tags.Columns), int(tags.Rows)),
            lambda _: dicom.read_dicom_image(file),
            is_high_bit_depth=dicom.is_high_bit_depth(tags),
            has_more_frames=dicom.has_multiple_frames(tags),
        )
    if format_name == "HEIC":
        return _read_heic_header(file)
    if format_name == "TIFF":
        directory = TiffDirectory.from_file(file, signature)
        directory = directory.select_first_page() if first_page_only else directory
        header = _read_tiff_header(directory, file)
        return dataclasses.replace(
            header, plane_count=directory.page_counts.planes, has_more_frames=directory.has_more_frames
        )
    image = open_pillow_image(file, format_name)
    is_multi_frame = _is_multi_frame(image, file)
    return dataclasses.replace(_read_pillow_header(image, file), has_more_frames=is_multi_frame)


def has_more_frames(image: Image.Image) -> bool:
    """Return whether `image` has multiple frames and the caller has not seeked past frame 0."""
    with suppress(ValueError):  # `is_animated` reads a GIF's file, which may be closed
        return image.format != "MPO" and image.tell() == 0 and bool(getattr(image, "is_animated", False))
    return False


def _is_multi_frame(image: Image.Image, file: IO[bytes]) -> bool:
    """Return whether a second frame exists. An MPO's previews and gain maps differ in size or mode."""
    if image.format != "MPO":
        return getattr(image, "is_animated", False)
    with suppress(Exception):  # image editors often delete the extra MPO frames but keep the MPO index
        mpo_image = open_jpeg(file)
        mpo_image.seek(1)
        return (mpo_image.size, mpo_image.mode) == (image.size, image.mode)
    return False


def read_orientation(image: Image.Image) -> int:
    """Return the pending EXIF orientation: 1 for a TIFF, which Pillow orients itself, or for corrupt EXIF."""
    if image.format != "TIFF":
        with suppress(Exception):
            # Call `Image.getexif` directly, because `PngImageFile.getexif` decodes the pixels.
            return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    return 1


def _read_pillow_header(image: ImageFile.ImageFile, file: IO[bytes]) -> ImageHeader:
    orientation = read_orientation(image)
    if _has_high_bit_depth_color(image):
        return ImageHeader(
            image.size, lambda _: _load_high_bit_depth(file, image.info), orientation, is_high_bit_depth=True
        )
    if (
        image.format == "JPEG2000"
        and image.mode in ("LA", "RGB", "RGBA")
        and jpeg_2000.read_bit_depth(file) > 8
    ):
        return ImageHeader(image.size, lambda _: jpeg_2000.read_raw_image(file), is_high_bit_depth=True)

    is_jpeg = image.format in ("JPEG", "MPO")

    def load_pixels(min_size: int | None) -> Image.Image:
        if min_size and is_jpeg:  # for HEIC, `draft` would select the embedded thumbnail
            image.draft(None, (min_size, min_size))
        image.load()
        return image

    is_photo = is_jpeg or image.format == "HEIF"
    max_pixels = MAX_PHOTO_PIXELS if is_photo else MAX_PIXELS
    return ImageHeader(
        image.size, load_pixels, orientation, max_pixels, is_high_bit_depth=image.mode[0] in "IF"
    )


def _read_heic_header(file: IO[bytes]) -> ImageHeader:
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise ValueError(f"HEIC {describe_missing_extra('heic', 'pillow-heif')}") from None
    image = HeifImageFile(file)
    return dataclasses.replace(_read_pillow_header(image, file), has_more_frames=image.is_animated)


def _has_high_bit_depth_color(image: ImageFile.ImageFile) -> bool:
    if image.mode not in ("RGB", "RGBA") or image.format not in ("PNG", "PPM"):
        return False
    decoder_args: Any = image.tile[0].args
    return (
        ";16" in decoder_args
        if isinstance(decoder_args, str)
        else image.format == "PPM" and decoder_args[-1] > 255
    )


def _read_pillow_tiff_header(tags: Any, file: IO[bytes]) -> ImageHeader:
    if tiff.has_pillow_codec(tags):
        return _read_pillow_header(open_pillow_image(file, "TIFF"), file)
    height, width, band_count = get_page_shape(tags)
    return ImageHeader(
        (width, height),
        lambda _: open_pillow_image(tiff.decompress_first_page(file, tags), "TIFF").copy(),
        tags.get(ExifTags.Base.Orientation, 1),
        max_pixels=4 * MAX_PIXELS // max(4, band_count),
    )


def _read_tiff_header(directory: TiffDirectory, file: IO[bytes]) -> ImageHeader:
    layout = tiff.TiffLayout.from_directory(directory)
    if layout is None or layout.is_pillow_compatible:
        header = _read_pillow_tiff_header(directory.tags, file)
        if layout and layout.has_alpha:
            load_bands = functools.partial(layout.read_raw_image, file)
            return dataclasses.replace(header, load_bands=load_bands, is_rgba_tiff=layout.is_rgb)
        return header
    return ImageHeader(
        layout.size,
        lambda _: layout.read_raw_image(file),
        max_pixels=4 * MAX_PIXELS // max(4, layout.band_count),
        is_high_bit_depth=layout.is_high_bit_depth,
        band_count=None if layout.band_count in (1, 3) else layout.band_count,
        is_displayable=layout.is_rgb or layout.band_count in (1, 3),
        load_bands=functools.partial(layout.read_raw_image, file),
        is_rgba_tiff=layout.has_alpha and layout.band_count == 3,
    )


def _load_high_bit_depth(file: IO[bytes], image_info: dict[Any, Any]) -> RawImage:
    """Decode `file` with OpenCV: Pillow drops the low byte, which makes 12-bit color nearly black."""
    import cv2

    file.seek(0)
    values = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise ValueError("the file is truncated, corrupt or in an unsupported format")
    values[..., :3] = values[..., 2::-1]
    return RawImage(values, has_alpha=values.shape[2] == 4, icc_profile=image_info.get("icc_profile"))
