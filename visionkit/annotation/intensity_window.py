"""The intensity window that a pool's high-bit-depth images share, which preserves relative brightness."""

from collections.abc import Sequence

import numpy as np

from visionkit.annotation.rows import ManifestRow
from visionkit.datasets.image_store import ImageStore
from visionkit.datasets.intensity_windows import select_store_windows
from visionkit.images import Preprocessing
from visionkit.images.window_selection import NO_LABEL
from visionkit.images.windows import IntensityWindow, Scaling

_QUANTIZATION_STEPS = 16


def select_pool_scaling(
    store: ImageStore, rows: Sequence[ManifestRow], preprocessing: Preprocessing | None
) -> Scaling:
    """Return `preprocessing.window`, or else windows selected from `store`. `rows` is in `store` order."""
    if not store.has_high_bit_depth:
        return "each"
    if preprocessing and not isinstance(preprocessing.window, str) and preprocessing.channels in (1, 3):
        return preprocessing.window
    # Use only the dataset's labels: new annotations would change the window and invalidate the cache.
    row_labels = [
        row.annotation.labels if row.annotation.is_prelabelled and not row.is_test else None for row in rows
    ]
    label_ids = {label: index for index, label in enumerate(sorted(set(row_labels) - {None}, key=repr))}
    labels = np.array([label_ids.get(label, NO_LABEL) for label in row_labels])
    windows = select_store_windows(
        store, np.arange(len(rows)), labels, labels, channels=3, prefer_single_window=True
    )
    return tuple(map(_quantize_window, windows)) or "each"


def _quantize_window(window: IntensityWindow) -> IntensityWindow:
    """Expand `window` to quantized bounds, so that adding a few files rarely invalidates the cache."""
    assert window.seen is not None
    minimum, maximum, contrast = window.seen
    black_level, white_level = _round_range_outward(np.array(window.black), np.array(window.white))
    lower_bound, upper_bound = _round_range_outward(np.array(minimum), np.array(maximum))
    statistics = (lower_bound, upper_bound, contrast and _floor_to_power_of_two(np.array(contrast)))
    return IntensityWindow(tuple(black_level), tuple(white_level), tuple(map(float, statistics)))


def _round_range_outward(lower_bound: np.ndarray, upper_bound: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    step = _floor_to_power_of_two((upper_bound - lower_bound) / _QUANTIZATION_STEPS)
    return np.floor(lower_bound / step) * step, np.ceil(upper_bound / step) * step


def _floor_to_power_of_two(values: np.ndarray) -> np.ndarray:
    return 2 ** np.floor(np.log2(values))
