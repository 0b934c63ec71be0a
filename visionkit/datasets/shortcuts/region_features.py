"""Regions on the border and in the center of an image, and their pooled color and texture features."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from visionkit.datasets.cache.pixels import PixelArray

# An image has 14 x 14 cells, a cell has 4 x 4 blocks, and a block has 4 x 4 pixels.
GRID_SIZE = 14
_BLOCK_SIZE = 4
_BLOCKS_PER_AXIS = GRID_SIZE * _BLOCK_SIZE
_IMAGE_SIZE = _BLOCKS_PER_AXIS * _BLOCK_SIZE
# Cells between the image edge and the center regions; enough to exclude a large marker or letterbox.
_MARGIN_CELLS = 4
_CHUNK_SIZE = 16
_MAX_UNIFORM_RANGE = 12
_COLOR_BIN_WIDTH = 8
_BINS_PER_CHANNEL = 256 // _COLOR_BIN_WIDTH
COLOR_COUNT = _BINS_PER_CHANNEL**3

# (high, low) description per feature. The first `PEAK_FEATURE_COUNT` are max-pooled; the rest, mean-pooled.
FEATURE_DESCRIPTIONS = (
    ("has brighter spots", "lacks bright spots"),
    ("has darker spots", "lacks dark spots"),
    *[("has spots of another colour", "lacks spots of a colour")] * 6,
    ("has sharper details", "lacks sharp details"),
    ("has more uniform patches", "lacks uniform patches"),
    *[("has sharper lines", "lacks sharp lines")] * 2,
    ("is brighter", "is darker"),
    *[("has another colour", "has another colour")] * 2,
    ("has more texture", "has less texture"),
)
PEAK_FEATURE_COUNT = 12


class GridRegion(NamedTuple):
    """A rectangle of grid cells."""

    top: int
    left: int
    height: int
    width: int

    @property
    def area(self) -> int:
        return self.height * self.width

    @property
    def box(self) -> tuple[float, float, float, float]:
        right = self.left + self.width
        bottom = self.top + self.height
        return self.left / GRID_SIZE, self.top / GRID_SIZE, right / GRID_SIZE, bottom / GRID_SIZE

    @property
    def location_name(self) -> str:
        if min(self.height, self.width) > GRID_SIZE - _MARGIN_CELLS:
            return "border"
        center_y = self.top + self.height / 2
        center_x = self.left + self.width / 2
        row_name = "top" if center_y < GRID_SIZE / 2 else "bottom"
        column_name = "left" if center_x < GRID_SIZE / 2 else "right"
        distance_y, distance_x = (min(center, GRID_SIZE - center) for center in (center_y, center_x))
        if max(distance_y, distance_x) < _MARGIN_CELLS:
            return f"{row_name} {column_name} corner"
        return f"{row_name if distance_y < distance_x else column_name} edge"

    def has_overlap(self, other: GridRegion) -> bool:
        has_row_overlap = -other.height < other.top - self.top < self.height
        return has_row_overlap and -other.width < other.left - self.left < self.width

    def add_margin(self, margin: int) -> GridRegion:
        top = max(self.top - margin, 0)
        left = max(self.left - margin, 0)
        height = self.top + self.height + margin - top
        return GridRegion(top, left, height, self.left + self.width + margin - left)

    def crop_array(self, grid: np.ndarray, step: int = 1) -> np.ndarray:
        """Return the (step * height, step * width, ...) view of `grid`, with `step` entries per cell."""
        top, left, height, width = (step * cell_count for cell_count in self)
        return grid[top : top + height, left : left + width]


def _list_square_regions(size: int, stride: int, margin: int = 0) -> list[GridRegion]:
    corners = itertools.product(range(margin, GRID_SIZE - margin - size + 1, stride), repeat=2)
    return [GridRegion(top, left, size, size) for top, left in corners]


def _list_border_regions() -> list[GridRegion]:
    squares = [
        square
        for size, stride in ((1, 1), (2, 1), (4, 2))
        for square in _list_square_regions(size, stride)
        if min(square.top, square.left, GRID_SIZE - size - max(square.top, square.left)) <= 1
    ]
    rows = [GridRegion(top, 0, height, GRID_SIZE) for height in (1, 2, 3) for top in (0, GRID_SIZE - height)]
    return [*squares, *rows, *(GridRegion(0, row.top, GRID_SIZE, row.height) for row in rows)]


BORDER_REGIONS = _list_border_regions()
CENTER_REGIONS = [region for size in (1, 2, 4, 6) for region in _list_square_regions(size, 1, _MARGIN_CELLS)]
REGIONS = [*BORDER_REGIONS, *CENTER_REGIONS]


@dataclass(frozen=True)
class RegionFeatures:
    """Pooled statistics of the sampled images. The image axis is last, where NumPy pools fastest.

    Attributes:
        block_minima: Each block's minimum, of shape (blocks, blocks, 3, num_images).
        block_maxima: Each block's maximum, of the same shape.
        block_colors: Shape (blocks, blocks, num_images): a uniform block's color index, else `COLOR_COUNT`.
        cell_features: Shape (cells, cells, num_features, num_images).
        pooled_features: Shape (num_regions, num_features, num_images).
    """

    block_minima: np.ndarray
    block_maxima: np.ndarray
    block_colors: np.ndarray
    cell_features: np.ndarray
    pooled_features: np.ndarray

    def find_uniform_colors(self, region: GridRegion) -> tuple[np.ndarray, np.ndarray]:
        """Return the (num_pairs,) image and color indices of distinct uniform blocks in `region`."""
        blocks = region.crop_array(self.block_colors, _BLOCK_SIZE)
        colors = np.sort(np.ascontiguousarray(blocks.reshape(-1, blocks.shape[-1]).T), axis=1)
        # Appending `COLOR_COUNT` excludes the run of non-uniform blocks.
        is_run_end = np.diff(colors, axis=1, append=np.uint16(COLOR_COUNT)) > 0
        return np.repeat(np.arange(len(colors)), is_run_end.sum(1)), colors[is_run_end].astype(np.int32)

    def compute_color_distances(self, region: GridRegion, color: int) -> np.ndarray:
        """Return the minimum distance to `color` over single and 2 x 2 blocks, with shape (2, num_images)."""
        color_bins = np.array(np.unravel_index(color, (_BINS_PER_CHANNEL,) * 3), np.int16)
        target_rgb = (color_bins * _COLOR_BIN_WIDTH + _COLOR_BIN_WIDTH // 2)[:, None]
        minima = region.crop_array(self.block_minima, _BLOCK_SIZE)
        maxima = region.crop_array(self.block_maxima, _BLOCK_SIZE)
        # Clip deviations below `_COLOR_BIN_WIDTH`, so that ties are broken by the range `maxima - minima`.
        distances = (
            np.maximum(maxima - target_rgb, target_rgb - minima).clip(_COLOR_BIN_WIDTH) + (maxima - minima)
        ).max(2)
        pair_distances = np.maximum(distances[1:], distances[:-1])
        return np.array(
            [distances.min((0, 1)), np.maximum(pair_distances[:, 1:], pair_distances[:, :-1]).min((0, 1))]
        )


def extract_region_features(pixels: PixelArray, rows: np.ndarray) -> RegionFeatures:
    minima, maxima = (
        np.empty((_BLOCKS_PER_AXIS, _BLOCKS_PER_AXIS, 3, len(rows)), np.uint8) for _ in range(2)
    )
    for start in range(0, len(rows), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        images = _resize_to_rgb(pixels[rows[chunk]])
        for output, ufunc in ((minima, np.minimum), (maxima, np.maximum)):
            scanlines = ufunc.reduce(images.reshape(len(images), _BLOCKS_PER_AXIS, _BLOCK_SIZE, -1), axis=2)
            # Pool 4 adjacent RGB pixels (stride 3) with shifted slices, which is faster than `ufunc.reduce`.
            pair_extrema = ufunc(scanlines[..., :-3], scanlines[..., 3:])
            block_extrema = ufunc(pair_extrema[..., :-6], pair_extrema[..., 6:])
            for channel in range(3):
                output[:, :, channel, chunk] = np.moveaxis(block_extrema[..., channel::12], 0, -1)
    batch_size = 16 * _CHUNK_SIZE
    batches = [np.s_[..., start : start + batch_size] for start in range(0, len(rows), batch_size)]
    colors = np.concatenate([_quantize_colors(minima[batch], maxima[batch]) for batch in batches], axis=-1)
    cell_features = np.concatenate(
        [_compute_cell_features(minima[batch], maxima[batch]) for batch in batches], axis=-1
    )
    pooled_features = np.empty((len(REGIONS), len(FEATURE_DESCRIPTIONS), len(rows)), np.float32)
    for region, features in zip(REGIONS, pooled_features, strict=True):
        crop = region.crop_array(cell_features)
        features[:PEAK_FEATURE_COUNT] = crop[:, :, :PEAK_FEATURE_COUNT].max((0, 1))
        features[PEAK_FEATURE_COUNT:] = crop[:, :, PEAK_FEATURE_COUNT:].mean((0, 1), dtype=np.float32)
    return RegionFeatures(minima, maxima, colors, cell_features, pooled_features)


def _resize_to_rgb(images: np.ndarray) -> np.ndarray:
    """Resize (num_images, height, width, channels) to `_IMAGE_SIZE`, max-pooling to 3 channels."""
    if (channel_count := images.shape[3]) != 3:
        images = np.maximum.reduceat(images, np.arange(3) * channel_count // 3, axis=3)
    for axis in (2, 1):
        if images.shape[axis] != _IMAGE_SIZE:
            images = images.take(np.arange(_IMAGE_SIZE) * images.shape[axis] // _IMAGE_SIZE, axis)
    return images


def _quantize_colors(minima: np.ndarray, maxima: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis((minima.astype(np.uint16) + maxima) // (2 * _COLOR_BIN_WIDTH), 2, 0)
    color_indices = (red * _BINS_PER_CHANNEL + green) * _BINS_PER_CHANNEL + blue
    return np.where((maxima - minima).max(2) <= _MAX_UNIFORM_RANGE, color_indices, COLOR_COUNT)


def _compute_cell_features(minima: np.ndarray, maxima: np.ndarray) -> np.ndarray:
    """Pool (blocks, blocks, 3, num_images) extrema into (cells, cells, num_features, num_images)."""
    minima = minima.astype(np.int16)
    maxima = maxima.astype(np.int16)
    red, green, blue = np.moveaxis(minima + maxima, 2, 0)
    grayscale = (red + green + blue) // 3
    contrast = (maxima - minima).max(2)
    chroma = (red - green, green - blue, blue - red)

    def pool_blocks(blocks: np.ndarray, ufunc: np.ufunc) -> np.ndarray:
        rows = ufunc.reduce(blocks.reshape(GRID_SIZE, _BLOCK_SIZE, -1), axis=1, dtype=np.int16)
        return ufunc.reduce(rows.reshape(GRID_SIZE, GRID_SIZE, _BLOCK_SIZE, -1), axis=2, dtype=np.int16)

    peak_maps = (
        maxima.min(2),
        -minima.max(2),
        *chroma,
        *(-channel for channel in chroma),
        contrast,
        -contrast,
    )
    gradients = (np.abs(np.diff(grayscale, axis=axis, prepend=grayscale.take([0], axis))) for axis in (0, 1))
    peak_features = [pool_blocks(blocks, np.maximum) for blocks in peak_maps]
    sum_features = [pool_blocks(blocks, np.add) for blocks in (*gradients, grayscale, *chroma[:2], contrast)]
    return np.stack([*peak_features, *sum_features], axis=2)
