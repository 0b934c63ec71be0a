"""Outputs of frozen layers, computed once and shared by the audit, review and training.

An entry holds the outputs of the requested images of a store. A new entry copies the rows that other entries
have for the same pixels. Rounding depends on the batch size, so every batch is padded to the same size: a row
is bit-identical whether or not it was copied, and whichever other images exist.
"""

import contextlib
import inspect
import tempfile
from collections.abc import Iterable, Iterator
from typing import cast

import numpy as np
import torch
from filelock import Timeout
from torch import nn

from visionkit.datasets.cache import array_cache
from visionkit.datasets.cache.feature_computation import (
    FeatureComputation,
    ProcessGroup,
    get_padded_batch_size,
)
from visionkit.datasets.cache.module_digest import compute_module_digest
from visionkit.datasets.cache.row_cache import get_array_key, write_index
from visionkit.datasets.cache.row_subset import RowSubset
from visionkit.datasets.image_store import ImageStore
from visionkit.images import Preprocessing
from visionkit.models.runtime.inference import supports_reduced_precision

_MAX_UNCACHED_ARRAY_COUNT = 4
# Long enough for the lock's owner to find that the cache is full, and to release the lock.
_SHARDED_LOCK_TIMEOUT_SECONDS = 0.5


def get_frozen_features(
    store: ImageStore,
    layers: nn.Module,
    preprocessing: Preprocessing,
    device: torch.device,
    *,
    indices: np.ndarray | None = None,
    compute: bool = True,
    reduced_precision: bool = False,
    processes: ProcessGroup | None = None,
    superset: nn.Module | None = None,
) -> np.ndarray | None:
    """Return the float32 outputs of `layers`, of shape (num_images, num_features) or (num_images, H, W, C).

    The result is None for feature maps that cannot be cached, and for a cache miss with `compute=False`.

    Args:
        indices: The (num_selected,) images to compute; by default, all. If it omits any image, the result is
            a `RowSubset`, which supports only indexing and raises for an omitted image.
        reduced_precision: Let layers that support it compute approximate outputs and return float16.
        processes: The ranks among which the batches are sharded. All of them must make the same call.
        superset: Layers whose leading outputs are those of `layers`. On a cache miss they run instead, so
            that one forward pass fills the cache for both.
    """
    indices = _normalize_indices(indices, len(store))
    reduced_precision = reduced_precision and supports_reduced_precision(layers)
    namespace = array_cache.compute_cache_key(
        compute_module_digest(layers),
        preprocessing.shape,
        preprocessing.mean,
        preprocessing.std,
        device.type,
        reduced_precision,
        get_padded_batch_size(preprocessing, device),
    )
    pixel_key = store.compute_pixel_key(preprocessing)
    entry = _FeatureEntry(
        store, namespace, array_cache.compute_cache_key(namespace, pixel_key, indices.tolist())
    )
    if not (compute or entry.exists()):
        return None
    computation = FeatureComputation(store, indices, layers, preprocessing, device, reduced_precision)
    rows = entry.load_rows(computation)
    if compute and rows is None:
        # Call before `entry` is locked, or two processes reading each other's entries deadlock.
        computation.find_reusable_rows(namespace)
        if superset is not None and computation.list_missing_rows():
            computation.reuse_leading_columns(get_frozen_features(store, superset, preprocessing, device))
    if compute and processes and processes.count > 1:
        rows = entry.create_sharded_rows(computation, processes, rows)
    if compute and rows is None:
        rows = entry.create_rows(computation)
    if rows is None or len(indices) == len(store):
        return rows
    return cast("np.ndarray", RowSubset(rows, indices, len(store)))


def _normalize_indices(indices: np.ndarray | None, image_count: int) -> np.ndarray:
    """Return the (num_selected,) `indices` sorted and without repeats."""
    if indices is None:
        return np.arange(image_count)
    indices = np.unique(indices)
    if not (len(indices) and indices.dtype.kind in "iu" and 0 <= indices[0] <= indices[-1] < image_count):
        raise ValueError(f"`indices` must be one or more integers in [0, {image_count}); got {indices}.")
    return indices


class _FeatureEntry:
    """The storage of (num_selected, ...) outputs: the cache, or else a temporary file owned by `store`."""

    def __init__(self, store: ImageStore, namespace: str, index_key: str) -> None:
        self._store = store
        self._namespace = namespace
        self._index_key = index_key
        self._key = get_array_key(index_key)

    def exists(self) -> bool:
        return self._key in self._store.uncached_features or array_cache.is_cached(self._key)

    def load_rows(self, computation: FeatureComputation) -> np.ndarray | None:
        rows = self._store.uncached_features.get(self._key)
        if rows is not None and computation.is_valid_array(rows):
            return rows
        cache_entry = array_cache.load_cached_array(
            self._key, computation.shape, computation.dtype, computation.is_valid_array
        )
        return cache_entry[0] if cache_entry else None

    def create_rows(self, computation: FeatureComputation) -> np.ndarray | None:
        missing_rows = computation.list_missing_rows()

        def generate_chunks() -> Iterator[np.ndarray]:
            yield from computation.iterate_chunks(missing_rows, computation.compute_rows(missing_rows))

        rows = self._write_to_cache(computation, generate_chunks())
        return self._write_temporary_file(computation, generate_chunks()) if rows is None else rows

    def create_sharded_rows(
        self, computation: FeatureComputation, processes: ProcessGroup, rows: np.ndarray | None
    ) -> np.ndarray | None:
        """Compute a shard of the rows that any rank lacks. `rows` is this rank's result of `load_rows`.

        Return None if this rank must call `create_rows`, which loads an entry that another rank wrote.
        """
        missing_rows = computation.list_missing_rows() if rows is None else []
        signatures = processes.gather_objects((self._key, computation.sample_outputs.tobytes()))
        missing_rows = sorted(set().union(*processes.gather_objects(missing_rows)))
        # Ranks that differ in data, weights or rounding cannot exchange rows.
        if len(set(signatures)) > 1 or not missing_rows:
            return rows
        computed_rows = computation.compute_rows(missing_rows, processes)
        if rows is None:
            chunks = computation.iterate_chunks(missing_rows, computed_rows)
            # Of the ranks that share a cache, one gets the lock. It needs the others, so they must not block.
            with contextlib.suppress(Timeout):
                rows = self._write_to_cache(computation, chunks, _SHARDED_LOCK_TIMEOUT_SECONDS)
                if rows is None and inspect.getgeneratorstate(chunks) == inspect.GEN_CREATED:
                    rows = self._write_temporary_file(computation, chunks)
        for _ in computed_rows:  # a rank that stores nothing still computes its shard
            pass
        return rows

    def _write_to_cache(
        self, computation: FeatureComputation, chunks: Iterable[np.ndarray], lock_timeout: float = -1
    ) -> np.ndarray | None:
        cache_entry = array_cache.get_or_create_array(
            self._key,
            computation.shape,
            computation.dtype,
            lambda _: chunks,
            f"features of {computation.shape[0]} images, from {self._store.names[0]}",
            computation.is_valid_array,
            lock_timeout=lock_timeout,
        )
        if cache_entry and computation.digests:
            write_index(self._namespace, self._index_key, computation.digests)
        return cache_entry[0] if cache_entry else None

    def _write_temporary_file(
        self, computation: FeatureComputation, chunks: Iterable[np.ndarray]
    ) -> np.ndarray | None:
        """Return `chunks` mapped from a file, as they may exceed memory, or None for feature maps."""
        if len(computation.shape) > 2:
            return None
        with tempfile.TemporaryFile() as file:
            file.writelines(chunk.tobytes() for chunk in chunks)
            file.flush()
            rows = np.asarray(np.memmap(file, computation.dtype, "r", shape=computation.shape))
        # Several arrays are retained, because a run may reuse a backbone that it evaluated earlier.
        recent_entries = list(self._store.uncached_features.items())[1 - _MAX_UNCACHED_ARRAY_COUNT :]
        self._store.uncached_features = dict(recent_entries) | {self._key: rows}
        return rows
