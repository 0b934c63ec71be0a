"""Decoded pixels of an image store: memory-mapped from the cache, or decoded on access."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from visionkit.datasets.cache import array_cache
from visionkit.datasets.threads import CHUNK_SIZE, iterate_index_chunks
from visionkit.images import Preprocessing
from visionkit.utils import progress

if TYPE_CHECKING:
    from visionkit.datasets.image_store import ImageStore

_CHUNK_BYTES = 2**26


class StreamedPixels:
    """A substitute for a pixel array that is too large to cache. Rows are decoded on access."""

    dtype = np.dtype(np.uint8)
    ndim = 4

    def __init__(self, store: ImageStore, preprocessing: Preprocessing) -> None:
        self._store = store
        self._preprocessing = preprocessing
        self.shape = (len(store), *preprocessing.shape)
        self._all_indices = np.arange(len(store))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: int | slice | np.ndarray) -> np.ndarray:
        indices = self._all_indices[rows]
        failures: dict[str, str] = {}
        pixels = self._store.decode_images(np.ravel(indices), self._preprocessing, failures)
        self._store.require_readable(failures)
        return pixels.reshape(*np.shape(indices), *self.shape[1:])


PixelArray = np.ndarray | StreamedPixels


def _decode_chunks(
    store: ImageStore, preprocessing: Preprocessing, failures: dict[str, str]
) -> Iterator[np.ndarray]:
    chunk_size = min(CHUNK_SIZE, max(8, _CHUNK_BYTES // math.prod(preprocessing.shape)))
    out_of_window_indices: set[int] = set()
    for chunk in iterate_index_chunks("Reading images", len(store), chunk_size):
        yield store.decode_images(chunk, preprocessing, failures, out_of_window_indices)
    if out_of_window_indices:
        progress.log_message(
            f"Warning: {len(out_of_window_indices):,} of {len(store):,} images have values outside the "
            f"model's intensity window, such as {store.names[min(out_of_window_indices)]}."
        )


def load_cached_pixels(
    store: ImageStore, key: str, preprocessing: Preprocessing
) -> tuple[np.ndarray, dict[str, str]] | None:
    def load_or_decode() -> tuple[np.ndarray, dict[str, str]] | None:
        description = f"{len(store)} images at {preprocessing.size} px, from {store.names[0]}"
        generate_chunks = functools.partial(_decode_chunks, store, preprocessing)
        shape = (len(store), *preprocessing.shape)
        return array_cache.get_or_create_array(key, shape, np.uint8, generate_chunks, description)

    was_cached = array_cache.is_cached(key)
    cache_entry = load_or_decode()
    if not was_cached or cache_entry is None:
        return cache_entry
    # Retry the cached failures, which may be readable now, for example with a newly installed decoder.
    failures: dict[str, str] = {}
    for index in cache_entry[1]:
        store.decode_images(np.array([int(index)]), preprocessing, failures)
    if failures.keys() == cache_entry[1].keys():
        return cache_entry[0], failures
    del cache_entry  # Windows cannot remove a file that is mapped
    array_cache.evict_array(key)
    return load_or_decode()


def stream_pixels(store: ImageStore, preprocessing: Preprocessing) -> tuple[StreamedPixels, dict[str, str]]:
    if not array_cache.is_cache_unwritable():
        progress.log_message("The images do not fit in the cache, so they are decoded on demand.")
    failures: dict[str, str] = {}
    if store.get_pixel_settings(preprocessing) == store.get_pixel_settings(store.audit_preprocessing):
        for _ in _decode_chunks(store, preprocessing, failures):  # detects unreadable files in advance
            pass
    return StreamedPixels(store, preprocessing), failures
