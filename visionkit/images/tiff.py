"""Decoding of the TIFFs that Pillow truncates or rejects: high bit depths, extra bands and newer codecs."""

import io
import math
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from PIL import ExifTags

from visionkit.images.samples import RawImage
from visionkit.images.stacks import TiffDirectory, TiffPageCounts, get_bit_depth, get_page_shape

_Tag = ExifTags.Base
_GDAL_NODATA = 42113
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _YCBCR = 0, 1, 2, 6
_WEBP_COMPRESSION = 50001
_ALPHA_SAMPLE_TYPES = (1, 2)


@dataclass(frozen=True)
class TiffLayout:
    """The layout of the first image in a grayscale, RGB or multiband TIFF.

    Attributes:
        shape: The stored (height, width, num_bands).
        has_alpha: Whether the last band is alpha.
        page_counts: The pages that the image spans.
    """

    tags: Any
    shape: tuple[int, int, int]
    has_alpha: bool
    page_counts: TiffPageCounts

    @classmethod
    def from_directory(cls, directory: TiffDirectory) -> TiffLayout | None:
        """Return the layout of `directory`, or None for other color spaces, such as palette or CMYK."""
        tags = directory.tags
        page_counts = directory.page_counts
        height, width, band_count = get_page_shape(tags)
        photometric = tags.get(_Tag.PhotometricInterpretation, _BLACK_IS_ZERO)
        if page_counts.channels > 1:  # ignore `photometric`: a palette only sets channel 0's display color
            return cls(tags, (height, width, page_counts.channels), False, page_counts)
        if photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB):
            return None
        if page_counts.rows > 1:
            return cls(tags, (page_counts.rows, height, width), False, page_counts)
        extra_samples = tags.get(_Tag.ExtraSamples)
        has_alpha = (
            extra_samples[-1] in _ALPHA_SAMPLE_TYPES
            if extra_samples
            else (photometric, band_count) == (_RGB, 4)
        )
        return cls(tags, (height, width, band_count), has_alpha and band_count > 1, page_counts)

    @property
    def band_count(self) -> int:
        return self.shape[2] - self.has_alpha

    @property
    def is_rgb(self) -> bool:
        return bool(self.tags.get(_Tag.PhotometricInterpretation) == _RGB)

    @property
    def is_high_bit_depth(self) -> bool:
        return get_bit_depth(self.tags) > 8 or self.tags.get(_Tag.SampleFormat, (1,))[0] != 1

    @property
    def is_pillow_compatible(self) -> bool:
        """Whether the image is grayscale or RGB of at most 8 bits, with no extra band except alpha."""
        has_standard_bands = self.band_count == (3 if self.is_rgb else 1)
        return not (self.is_high_bit_depth or self.page_counts.rows > 1) and has_standard_bands

    @property
    def size(self) -> tuple[int, int]:
        """The (width, height) after the orientation is applied."""
        height, width, _ = self.shape
        return (height, width) if self.tags.get(_Tag.Orientation, 1) in (5, 6, 7, 8) else (width, height)

    def read_raw_image(self, file: IO[bytes]) -> RawImage:
        import tifffile

        file.seek(0)
        with tifffile.TiffFile(file) as tiff:
            if (channel_count := self.page_counts.channels) > 1:
                pages = tiff.pages[:channel_count]
                if len(pages) < channel_count:
                    raise ValueError(f"it contains only {len(pages)} of its {channel_count} channels")
                values = np.dstack([_read_values(page, page, self.shape[:2]) for page in pages])
            else:
                source = tiff.series[0] if self.page_counts.rows > 1 else tiff.pages.first
                values = _read_values(source, tiff.pages.first, self.shape)
        values = _apply_orientation(values, self.tags.get(_Tag.Orientation, 1))
        is_inverted = self.tags.get(_Tag.PhotometricInterpretation) == _WHITE_IS_ZERO
        inversion_offset = 2 ** get_bit_depth(self.tags) - 1 if values.dtype.kind == "u" else 0
        return RawImage(
            values,
            self.has_alpha,
            self._compute_nodata_mask(values) if self.is_high_bit_depth else None,
            inversion_offset if is_inverted else None,
            icc_profile=self.tags.get(_Tag.InterColorProfile),
        )

    def _compute_nodata_mask(self, values: np.ndarray) -> np.ndarray | None:
        try:
            nodata_value = float(self.tags[_GDAL_NODATA].strip("\0").replace(",", "."))
        except KeyError, ValueError:
            return None
        if values.dtype.kind != "f":
            return values == nodata_value
        with np.errstate(over="ignore", invalid="ignore"):  # `nodata_value` is often a rounded float minimum
            return np.isclose(
                values, np.float64(nodata_value), rtol=1e-5 if abs(nodata_value) > 1e30 else 1e-7, atol=0
            )


def has_pillow_codec(tags: Any) -> bool:
    """Return whether Pillow can decompress the page. It lists WebP, but its wheels omit that TIFF codec."""
    from PIL.TiffImagePlugin import COMPRESSION_INFO

    return tags.get(_Tag.Compression, 1) in COMPRESSION_INFO.keys() - {_WEBP_COMPRESSION}


def decompress_first_page(file: IO[bytes], tags: Any) -> IO[bytes]:
    """Return the first page as an uncompressed TIFF without orientation, so that Pillow reads its colors."""
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        if page.photometric == _YCBCR:  # whether the codec converts to RGB depends on the writer
            raise ValueError(f"YCbCr TIFFs with compression {page.compression} are not supported; use RGB")
        values = _read_values(page, page, get_page_shape(tags))
        tifffile.imwrite(
            buffer := io.BytesIO(),
            values[..., 0] if values.shape[2] == 1 else values,
            photometric=page.photometric,
            planarconfig="contig",
            extrasamples=page.extrasamples,
            colormap=page.colormap,
            iccprofile=page.iccprofile,
        )
    return buffer


def _read_values(source: Any, page: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Read `source`, a page or a series that starts with `page`, as an array of `shape`."""
    if source.size != math.prod(shape) or source.dtype is None or source.dtype.kind not in "buif":
        raise ValueError(
            f"volumetric and complex-valued TIFFs are not supported; got {source.dtype} {source.shape}"
        )
    if len(page.dataoffsets) < math.prod(page.chunked):  # tifffile would fill in the missing chunks
        raise ValueError(f"the file is corrupt: strips or tiles are missing; got {len(page.dataoffsets)}")
    values = source.asarray(maxworkers=1)
    return np.reshape(np.moveaxis(values, 0, -1) if source.axes[0] == "S" else values, shape)


def _apply_orientation(values: np.ndarray, orientation: int) -> np.ndarray:
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    values = values[:, ::-1] if orientation in (2, 3, 6, 7) else values
    return values[::-1] if orientation in (3, 4, 7, 8) else values
