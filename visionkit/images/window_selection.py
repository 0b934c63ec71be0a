"""Selection of intensity windows from training images: one window for each distinct intensity scale."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from visionkit.images.color_conversion import MIN_CONTRAST_FRACTION, find_white_level
from visionkit.images.samples import IntensityUnits, RawImage
from visionkit.images.windows import IntensityWindow

NO_LABEL = -1
_MAX_SPLIT_DEPTH = 3
# Use [0, white_level] as the window if the values span this fraction of it, to match 8-bit conversions.
_MIN_RANGE_COVERAGE = 0.75
# The minimum image count of an intensity cluster that is unlikely to occur by chance.
_MIN_CLUSTER_SIZE = 6
# Without an intensity gap, split a cluster only if 10% of its images span less than this fraction of it.
_MIN_WINDOW_COVERAGE = 1 / 8
_MIN_ARBITRARY_UNIT_COVERAGE = 1 / 2
# CT slices spanning at most this many HU (no metal) share one window, for consistent tissue gray levels.
_MAX_HOUNSFIELD_RANGE = 6200


@dataclass(frozen=True)
class IntensityStatistics:
    """The statistics of one image that window selection uses.

    Attributes:
        band_ranges: The minimum and maximum of each band, shape (num_bands, 2).
        display_range: The window that the file declares.
        is_float: Whether the dtype is floating-point, for which [0, 1] is a standard range.
        is_8_bit_array: Whether the image is an array in the value range of 8-bit pixels.
        is_8_bit_lossless: Whether conversion to 8 bits is lossless.
    """

    band_ranges: np.ndarray
    display_range: tuple[float, float] | None
    is_float: bool
    is_8_bit_array: bool
    is_8_bit_lossless: bool
    units: IntensityUnits

    @classmethod
    def from_raw_image(cls, image: RawImage) -> IntensityStatistics | None:
        """Return the statistics of `image`, or None if intensity windows do not apply to it."""
        if image.tone_curve or image.values.dtype in (np.uint8, bool) or np.isnan(image.band_ranges).all():
            return None
        is_8_bit_array = image.is_8_bit_array
        is_lossless = is_8_bit_array and image.is_8_bit_lossless
        display_range = image.display_range and image.apply_inversion(*image.display_range)
        is_float = image.values.dtype.kind == "f"
        return cls(image.band_ranges, display_range, is_float, is_8_bit_array, is_lossless, image.units)


def select_windows(
    statistics: Sequence[IntensityStatistics],
    labels: np.ndarray,
    has_8_bit_images: bool,
    *,
    prefer_single_window: bool = False,
) -> tuple[IntensityWindow, ...]:
    """Return the windows from darkest to brightest, or none if all images are 8-bit-equivalent arrays.

    `labels` has shape (num_images,) with class indices or `NO_LABEL`, or (num_images, num_labels) with 0
    and 1. Intensity clusters that correlate with `labels` share a window. With few labels, pass
    `prefer_single_window` to split only if a cluster spans under `_MIN_WINDOW_COVERAGE` of a single window.
    """
    if not statistics:
        return ()
    image_minima, image_maxima = np.array([np.nanmean(stats.band_ranges, axis=0) for stats in statistics]).T
    total_range = image_maxima.max() - image_minima.min()
    if all(stats.is_8_bit_array for stats in statistics) and (
        total_range >= MIN_CONTRAST_FRACTION or all(stats.is_8_bit_lossless for stats in statistics)
    ):
        return ()
    units = statistics[0].units if len({stats.units for stats in statistics}) == 1 else None
    label_columns = labels.reshape(len(labels), -1).T
    clusters = _cluster_by_scale(
        np.lexsort((*label_columns, image_minima, image_maxima)),
        lambda indices: _find_split_index(
            image_minima[indices], image_maxima[indices], label_columns[:, indices], units
        ),
    )
    min_coverage = MIN_CONTRAST_FRACTION if has_8_bit_images else _MIN_RANGE_COVERAGE
    windows = tuple(_fit_window([statistics[i] for i in cluster], min_coverage) for cluster in clusters)
    if prefer_single_window and len(windows) > 1:
        single_window = _fit_window([*statistics], min_coverage)
        min_width = _MIN_WINDOW_COVERAGE * _compute_window_width(single_window)
        if all((_compute_window_width(window) >= min_width).all() for window in windows):
            return (single_window,)
    return windows


def _compute_window_width(window: IntensityWindow) -> np.ndarray:
    return np.subtract(window.white, window.black)


def _fit_window(statistics: list[IntensityStatistics], min_coverage: float) -> IntensityWindow:
    band_ranges = np.array(np.broadcast_arrays(*(stats.band_ranges for stats in statistics)))
    black_levels, white_levels = np.fmin.reduce(band_ranges[..., 0]), np.fmax.reduce(band_ranges[..., 1])
    low, high = np.nanmin(black_levels), np.nanmax(white_levels)
    black_levels = np.nan_to_num(black_levels, nan=low)  # NaN marks a band without data
    white_levels = np.nan_to_num(white_levels, nan=high)
    image_minima, image_maxima = np.nanmean(band_ranges, axis=1).T
    training_stats = (
        image_minima.min(),
        _ensure_upper_bound(image_minima.min(), image_maxima.max()),
        (image_maxima - image_minima).min(),
    )
    display_ranges = [stats.display_range for stats in statistics if stats.display_range]
    if 2 * len(display_ranges) > len(statistics):
        low, high = np.min(display_ranges), np.max(display_ranges)
        return IntensityWindow((low,), (_ensure_upper_bound(low, high),), training_stats)
    # RGB bands share one range. Other bands may have different units, so each can have its own range.
    if len(black_levels) != 3 and (white_levels - black_levels).min() < (high - low) / 2:
        upper_bounds = tuple(map(_ensure_upper_bound, black_levels, white_levels, strict=True))
        return IntensityWindow(tuple(black_levels), upper_bounds, training_stats)
    white_level = find_white_level(high, any(stats.is_float for stats in statistics))
    if white_level and low >= 0 and high - low >= min_coverage * white_level:
        low, high = 0, white_level
    return IntensityWindow((low,), (_ensure_upper_bound(low, high),), training_stats)


def _ensure_upper_bound(low: float, high: float) -> float:
    return high if high > low else low + max(1.0, abs(low) * 1e-6)


def _cluster_by_scale(
    indices: np.ndarray, find_split: Callable[[np.ndarray], int | None], max_depth: int = _MAX_SPLIT_DEPTH
) -> list[np.ndarray]:
    """Split `indices` (num_images,), sorted by maximum intensity, into one cluster per intensity scale."""
    split_index = find_split(indices) if max_depth and len(indices) > 1 else None
    if split_index is None:
        return [indices]
    subsets = np.split(indices, [split_index])
    return [cluster for subset in subsets for cluster in _cluster_by_scale(subset, find_split, max_depth - 1)]


def _find_split_index(
    lows: np.ndarray, highs: np.ndarray, label_columns: np.ndarray, units: IntensityUnits
) -> int | None:
    """Return the index that separates two intensity scales without separating the classes, or None.

    `lows` and `highs` have shape (num_images,), and `label_columns` (num_columns, num_images).
    """
    image_count = len(lows)
    lower_spans = highs - lows.min()
    total_range = lower_spans[-1]
    gaps = np.diff(lower_spans)
    candidate_splits = np.arange(1, image_count)
    if units == "Hounsfield" and total_range <= _MAX_HOUNSFIELD_RANGE:
        return None
    is_small_cluster = np.minimum(candidate_splits, image_count - candidate_splits) < _MIN_CLUSTER_SIZE
    has_gap = (
        (gaps > 0) & (gaps >= lower_spans[:-1]) & (gaps >= total_range / np.where(is_small_cluster, 3, 100))
    )
    for split in sorted(candidate_splits[has_gap].tolist(), key=lambda split: -gaps[split - 1]):
        min_contrast, max_contrast = sorted(map(np.median, np.split(highs - lows, [split])))
        has_similar_contrast = bool(max_contrast <= 2 * min_contrast)
        label_splits = _iterate_observed_labels(label_columns, split)
        if not any(
            _is_class_boundary(*pair, allow_single_class=has_similar_contrast) for pair in label_splits
        ):
            return split
    min_cluster_size = max(image_count / 5, _MIN_CLUSTER_SIZE)
    valid_splits = [
        split for split in candidate_splits.tolist() if min_cluster_size <= min(split, image_count - split)
    ]
    min_coverage = _MIN_ARBITRARY_UNIT_COVERAGE if units == "arbitrary" else _MIN_WINDOW_COVERAGE
    if not valid_splits or np.quantile(highs - lows, 0.1) >= min_coverage * total_range:
        return None
    label_splits = (pair for split in valid_splits for pair in _iterate_observed_labels(label_columns, split))
    if any(_compute_adjusted_r_squared(*pair) > 0.15 for pair in label_splits):
        return None
    upper_spans = highs[-1] - np.minimum.accumulate(lows[::-1])[::-1]

    def compute_cost(split: int) -> float:
        return split * np.log(lower_spans[split - 1]) + (image_count - split) * np.log(upper_spans[split])

    with np.errstate(divide="ignore"):
        return min(valid_splits, key=compute_cost)


def _iterate_observed_labels(label_columns: np.ndarray, split_index: int) -> Iterator[tuple[np.ndarray, int]]:
    """Yield each column's (num_observed,) labels and their split index, if both subsets have labels.

    `label_columns` has shape (num_columns, num_images).
    """
    for labels in label_columns:
        is_observed = labels != NO_LABEL
        if is_observed[:split_index].any() and is_observed[split_index:].any():
            yield labels[is_observed], int(is_observed[:split_index].sum())


def _count_classes(labels: np.ndarray, split_index: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (num_classes,) counts of `labels[:split_index]` and of all `labels` (num_images,)."""
    _, class_indices, class_counts = np.unique(labels, return_inverse=True, return_counts=True)
    return np.bincount(class_indices[:split_index], minlength=len(class_counts)), class_counts


def _is_class_boundary(labels: np.ndarray, split_index: int, *, allow_single_class: bool) -> bool:
    """Return whether classes in `labels` (num_images,) are significantly rarer on one side of the split.

    With `allow_single_class`, one underrepresented class suffices. Set it for subsets of similar contrast,
    which differ in intensity level but not in bit depth.
    """
    lower_counts, class_counts = _count_classes(labels, split_index)
    subsets = sorted((lower_counts, class_counts - lower_counts), key=np.sum)
    if subsets[0].sum() < _MIN_CLUSTER_SIZE and np.max(subsets[0] / class_counts) < 0.25:
        return False
    for subset_counts in subsets:
        subset_fraction = subset_counts.sum() / len(labels)
        is_absent = subset_counts < 0.2 * subset_fraction * class_counts
        absence_probability = (1 - subset_fraction) ** class_counts
        if np.average(is_absent - absence_probability, weights=class_counts) > 0.2:
            return True
        if allow_single_class and np.any(is_absent & (absence_probability * len(class_counts) < 0.01)):
            return True
    return False


def _compute_adjusted_r_squared(labels: np.ndarray, split_index: int) -> float:
    """Return the adjusted R squared of predicting index < `split_index` from `labels` (num_images,)."""
    lower_counts, class_counts = _count_classes(labels, split_index)
    within_variance = np.sum(lower_counts * (1 - lower_counts / class_counts)) / max(
        len(labels) - len(class_counts), 1
    )
    return float(1 - within_variance / (split_index * (1 - split_index / len(labels)) / (len(labels) - 1)))
