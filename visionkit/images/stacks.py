"""The axes of a multi-page TIFF, parsed from its ImageJ, OME-TIFF or tifffile description.

tifffile's series API is avoided, because it opens other files that a description names and fills in
missing pages.
"""

import itertools
import json
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from PIL import ExifTags

from visionkit.images.preprocessing import MAX_CHANNELS

_Tag = ExifTags.Base
_IMAGEJ_SIZE_PATTERN = re.compile(r"^(images|channels|slices|frames)=(\d+)\s*$", re.MULTILINE)
_OME_PIXELS_PATTERN = re.compile(r"<(?:\w+:)?Pixels\s[^<>]*>")
_OME_SIZE_PATTERN = re.compile(r"""\sSize([CZT])\s*=\s*["'](\d+)""")
_MAX_ROW_LAYOUT_BANDS = 32
_MAX_AXIS_COUNT = 64
_REDUCED_OR_MASK_FLAGS = 0b101
# The number of pages searched for a second frame, which may follow thumbnails, masks or pyramid levels.
_LOOKAHEAD_PAGE_COUNT = 32


class TiffPageCounts(NamedTuple):
    """The number of pages along each axis; all are 1 for a single image.

    Attributes:
        channels: Pages that are bands.
        rows: Pages that are rows, which is tifffile's default for an array (height, width, channels).
        planes: Pages that are slices, time points or along an unnamed axis.
    """

    channels: int = 1
    rows: int = 1
    planes: int = 1


@dataclass(frozen=True)
class TiffDirectory:
    """The first page's tags, and the layout of the subsequent pages.

    Attributes:
        has_more_frames: Whether a page other than a thumbnail or a mask follows those in `page_counts`.
    """

    tags: Any
    page_counts: TiffPageCounts
    has_more_frames: bool

    @classmethod
    def from_file(cls, file: IO[bytes], signature: bytes) -> TiffDirectory:
        tag_iterator = _iterate_page_tags(file, signature)
        tags = next(tag_iterator)
        description = str(tags.get(_Tag.ImageDescription, ""))
        page_counts = _parse_description(description, get_page_shape(tags))
        # Ignore `description` if the file has one IFD, as a page extracted from a stack does. The exception
        # is a large ImageJ or tifffile stack, whose one IFD is followed by `data_size` contiguous bytes.
        data_size = math.prod(page_counts) * math.prod(get_page_shape(tags)) * get_bit_depth(tags) // 8
        is_contiguous = _Tag.TileWidth not in tags and description.startswith(("{", "ImageJ="))
        if not tags.next and not (
            is_contiguous and file.seek(0, os.SEEK_END) - len(description) >= data_size
        ):
            page_counts = TiffPageCounts()
        if page_counts.channels > MAX_CHANNELS:
            raise ValueError(f"it has {page_counts.channels:,} channels, and the limit is {MAX_CHANNELS:,}")
        start_index = page_counts.channels - 1
        next_pages = itertools.islice(tag_iterator, start_index, start_index + _LOOKAHEAD_PAGE_COUNT)
        has_more_frames = page_counts.rows == 1 and any(_is_frame(page, tags) for page in next_pages)
        return cls(tags, page_counts, has_more_frames)

    def select_first_page(self) -> TiffDirectory:
        """Return a directory for only the first page, treating other channels and planes as extra frames."""
        page_counts = self.page_counts
        has_more_frames = self.has_more_frames or page_counts.channels * page_counts.planes > 1
        return TiffDirectory(self.tags, TiffPageCounts(rows=page_counts.rows), has_more_frames)


def _is_frame(tags: Any, first_tags: Any) -> bool:
    """Return whether the page with `tags` is a frame, as opposed to a thumbnail or a mask."""
    height, width, _ = get_page_shape(tags)
    first_height, first_width, _ = get_page_shape(first_tags)
    # Some writers omit `NewSubfileType`: detect thumbnails by equal aspect ratio and at most half the width.
    is_proportional = abs(width * first_height - height * first_width) <= max(first_height, first_width)
    is_reduced = is_proportional and 2 * width <= first_width + 1 and width < first_width
    subfile_type = tags.get(_Tag.NewSubfileType, 0)
    return bool(height and width) and not (is_reduced or subfile_type & _REDUCED_OR_MASK_FLAGS)


def _iterate_page_tags(file: IO[bytes], signature: bytes) -> Iterator[Any]:
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    header = signature[:16] if 43 in signature[2:4] else signature[:8]  # 43 identifies BigTIFF
    offset = ImageFileDirectory_v2(header).next
    file_size = file.seek(0, os.SEEK_END)
    while True:
        file.seek(offset)
        (tags := ImageFileDirectory_v2(header)).load(file)
        yield tags
        if tags.next == offset or not 0 < (offset := tags.next) < file_size:
            return


def get_page_shape(tags: Any) -> tuple[int, int, int]:
    return tags.get(_Tag.ImageLength, 0), tags.get(_Tag.ImageWidth, 0), tags.get(_Tag.SamplesPerPixel, 1)


def get_bit_depth(tags: Any) -> int:
    return int(tags.get(_Tag.BitsPerSample, (1,))[0])


def _parse_description(description: str, page_shape: tuple[int, int, int]) -> TiffPageCounts:
    """Parse the page counts. `page_shape` is the first page's (height, width, samples_per_pixel)."""
    if description.startswith("{"):
        return _parse_tifffile_description(description, page_shape)
    if description.startswith("ImageJ="):
        axis_sizes = {name: int(size) for name, size in _IMAGEJ_SIZE_PATTERN.findall(description)}
        channel_count = axis_sizes.get("channels", 1)
        plane_count = axis_sizes.get("slices", 1) * axis_sizes.get("frames", 1)
        plane_count = max(plane_count, axis_sizes.get("images", 1) // max(channel_count, 1))
    elif "OME" in description and (match := _OME_PIXELS_PATTERN.search(description)):
        axis_sizes = {name: int(size) for name, size in _OME_SIZE_PATTERN.findall(match[0])}
        channel_count = axis_sizes.get("C", 1)
        plane_count = axis_sizes.get("Z", 1) * axis_sizes.get("T", 1)
    else:
        return TiffPageCounts()
    samples_per_pixel = page_shape[2]
    if samples_per_pixel > 1:  # `channel_count` may already include `samples_per_pixel`
        plane_count *= (
            channel_count if channel_count % samples_per_pixel else channel_count // samples_per_pixel
        )
        channel_count = 1
    return TiffPageCounts(channels=max(channel_count, 1), planes=max(plane_count, 1))


def _parse_tifffile_description(description: str, page_shape: tuple[int, int, int]) -> TiffPageCounts:
    try:
        metadata = json.loads(description)
        shape = [int(size) for size in metadata["shape"][:_MAX_AXIS_COUNT]]
        page_count, remainder = divmod(math.prod(shape), math.prod(page_shape))
        axis_sizes = dict(zip(metadata.get("axes", ""), shape, strict=False))
    except ValueError, TypeError, LookupError, ArithmeticError:
        return TiffPageCounts()
    if remainder or page_count <= 1:
        return TiffPageCounts()
    height, width, samples_per_pixel = page_shape
    if samples_per_pixel == 1 and shape == [page_count, height, width]:
        is_narrow = width < min(page_count, height) and width <= _MAX_ROW_LAYOUT_BANDS
        if [*axis_sizes][:2] == ["Y", "X"] or (is_narrow and not axis_sizes):
            return TiffPageCounts(rows=page_count)
    channel_count = (
        axis_sizes.get("C", 1) if samples_per_pixel == 1 and [*axis_sizes][-2:] == ["Y", "X"] else 1
    )
    return TiffPageCounts(channels=channel_count, planes=page_count // channel_count)
