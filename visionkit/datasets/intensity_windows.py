"""Selection of intensity windows from a dataset's training images."""

import dataclasses

import numpy as np

from visionkit.datasets.dataset import ImageDataset
from visionkit.datasets.image_store import ImageStore
from visionkit.images import Preprocessing
from visionkit.images.window_selection import select_windows
from visionkit.images.windows import IntensityWindow

_TARGET_SAMPLE_SIZE = 400
_MIN_SAMPLES_PER_CLASS = 8


def resolve_auto_window(
    preprocessing: Preprocessing, dataset: ImageDataset, indices: np.ndarray | None = None
) -> Preprocessing:
    """Resolve `window="auto"` for high-bit-depth data from (num_selected,) `indices` (default: `train`)."""
    store = dataset.store
    if preprocessing.window != "auto" or not store.has_high_bit_depth:
        return preprocessing
    indices = np.unique(dataset.splits["train"] if indices is None else indices)
    dataset = dataset.discretize_labels(indices)
    labels = dataset.task.to_predictions(dataset.labels)
    strata = dataset.task.compute_strata(dataset.labels)
    windows = select_store_windows(store, indices, labels, strata, preprocessing.channels)
    return dataclasses.replace(preprocessing, window=windows or "each")


def select_store_windows(
    store: ImageStore,
    indices: np.ndarray,
    labels: np.ndarray,
    strata: np.ndarray,
    channels: int,
    *,
    prefer_single_window: bool = False,
) -> tuple[IntensityWindow, ...]:
    """Return the result of `select_windows` for a stratified sample of the (num_selected,) `indices`.

    `labels` has shape (num_images,) or (num_images, num_classes), and `strata` has shape (num_images,).
    """
    # Sorted by digest, so that the sample depends on neither the image order nor the other splits.
    high_bit_depth_indices: list[int] = indices[store.high_bit_depth_mask[indices]].tolist()
    candidate_indices = np.array(sorted(high_bit_depth_indices, key=store.digests.__getitem__), int)
    candidate_strata = strata[candidate_indices]
    stratum_ids = np.unique(candidate_strata)
    max_per_stratum = max(_TARGET_SAMPLE_SIZE // max(len(stratum_ids), 1), _MIN_SAMPLES_PER_CLASS)
    selected_indices: list[int] = [
        i for stratum in stratum_ids for i in candidate_indices[candidate_strata == stratum][:max_per_stratum]
    ]
    sample_indices = np.array(selected_indices, int)
    statistics = store.get_intensity_statistics(sample_indices, channels)
    is_readable = np.array([entry is not None for entry in statistics], bool)
    sample_labels = labels[sample_indices][is_readable]
    has_8_bit_images = len(candidate_indices) < len(indices)
    readable_statistics = [*filter(None, statistics)]
    return select_windows(
        readable_statistics, sample_labels, has_8_bit_images, prefer_single_window=prefer_single_window
    )


def describe_windows(preprocessing: Preprocessing) -> list[str]:
    """Return a console message that describes the fixed windows of `preprocessing`, if it has any."""
    if isinstance(windows := preprocessing.window, str):
        return []
    origin = "as specified" if windows[0].seen is None else "selected from the training images"
    if len(windows) == 1:
        return [f"Intensity window (black to white), {origin}: {windows[0]}."]
    return [f"Intensity windows for {len(windows)} value ranges, {origin}: {'; '.join(map(str, windows))}."]
