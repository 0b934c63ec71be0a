"""Batched computation of frozen features, with reuse of cached rows and sharding between processes."""

import hashlib
import itertools
from collections.abc import Generator, Iterator
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import nn

from visionkit.datasets.cache.row_cache import find_rows
from visionkit.datasets.image_store import ImageStore
from visionkit.datasets.threads import map_in_threads
from visionkit.images import Preprocessing
from visionkit.models.runtime.inference import optimize_for_inference
from visionkit.models.runtime.runner import InferenceRunner, get_batch_size
from visionkit.utils import progress
from visionkit.utils.time_limit import check_deadline

# Tolerances relative to the largest output. Thread counts and batch sizes change the rounding.
_FLOAT32_TOLERANCE = 1e-3
_REDUCED_PRECISION_TOLERANCE = 5e-2
# Limits the cost of padding when the images are small.
_MAX_CPU_BATCH_SIZE = 64
# The minimum number of rows that verify a cached array, if the batch size allows it.
_MIN_VERIFIED_ROWS = 5
# The minimum image size, in bytes, for which multi-threaded hashing is faster than serial.
_MIN_THREADED_BYTES = 2**16
# Maps a row to (cached array, row in that array).
_CachedRows = dict[int, tuple[np.ndarray, int]]


class ProcessGroup(Protocol):
    """The processes of a distributed run."""

    count: int
    rank: int

    def gather_objects[T](self, value: T) -> list[T]:
        """Return the `value` of every rank, in rank order. Every rank must call this method."""


def get_padded_batch_size(preprocessing: Preprocessing, device: torch.device) -> int:
    batch_size = get_batch_size(preprocessing, device)
    return min(batch_size, _MAX_CPU_BATCH_SIZE) if device.type == "cpu" else batch_size


class FeatureComputation:
    """The lazily computed outputs of `layers`. Two sample rows are computed eagerly, for validation.

    Row `i` is the output for image `indices[i]`.
    """

    def __init__(
        self,
        store: ImageStore,
        indices: np.ndarray,
        layers: nn.Module,
        preprocessing: Preprocessing,
        device: torch.device,
        reduced_precision: bool,
    ) -> None:
        self._pixels = store.get_pixels(preprocessing)
        self._indices = indices
        network = optimize_for_inference(layers, device, reduced_precision=reduced_precision)
        self._runner = InferenceRunner(network, device, preprocessing)
        self._batch_size = get_padded_batch_size(preprocessing, device)
        self._reusable_rows: _CachedRows = {}
        self._tolerance = _REDUCED_PRECISION_TOLERANCE if reduced_precision else _FLOAT32_TOLERANCE
        self._sample_rows = np.array([0, len(indices) - 1])
        self.sample_outputs = self._compute_batch_features(self._sample_rows)
        self.shape = (len(indices), *self.sample_outputs.shape[1:])
        self.dtype = self.sample_outputs.dtype.type

    def is_valid_array(self, cached_array: np.ndarray) -> bool:
        """Return whether the (num_selected, ...) `cached_array` matches the recomputed `sample_outputs`."""
        # Unlike the module digest, this comparison detects patched libraries.
        if cached_array.shape != self.shape:
            return False
        atol = self._tolerance * np.abs(np.nan_to_num(self.sample_outputs, posinf=0, neginf=0)).max()
        stored_rows = cached_array[self._sample_rows]
        return np.allclose(stored_rows, self.sample_outputs, rtol=0, atol=atol, equal_nan=True)

    @cached_property
    def digests(self) -> list[bytes]:
        """The pixel digest of each row's image. Empty for `StreamedPixels`, to avoid decoding."""
        pixels = self._pixels
        if not isinstance(pixels, np.ndarray):
            return []
        return map_in_threads(
            lambda index: hashlib.sha256(pixels[index].tobytes()).digest(),
            self._indices.tolist(),
            is_gil_bound=pixels[0].nbytes < _MIN_THREADED_BYTES,
        )

    def find_reusable_rows(self, namespace: str) -> None:
        """Select cached rows for `iterate_chunks` to copy, from arrays whose sampled rows reproduce exactly.

        That check rejects arrays from other thread counts, hardware or library code, and layers whose output
        depends on the other images of a batch.
        """
        sources = []
        for array, row_by_digest in find_rows(namespace, set(self.digests), self.shape[1:], self.dtype):
            matches = {
                row: (array, row_by_digest[digest])
                for row, digest in enumerate(self.digests)
                if digest in row_by_digest
            }
            if len(matches) > self._batch_size:  # otherwise verifying costs as much as reuse saves
                sources.append(matches)
        # Several arrays share one batch, as when the folds of a cross-validation have each left an array.
        for group in itertools.batched(sources, max(1, self._batch_size // _MIN_VERIFIED_ROWS), strict=False):
            # A mismatch may depend on the position in the batch, so the others must pass at all positions.
            remaining = list(group)
            while remaining and len(matching := self._select_matching_sources(remaining)) < len(remaining):
                remaining = matching
            for matches in remaining:
                self._reusable_rows |= matches

    def _select_matching_sources(self, sources: list[_CachedRows]) -> list[_CachedRows]:
        """Return the `sources` whose samples reproduce exactly. Their samples together fill one batch."""
        rng = np.random.default_rng(0)
        sizes = np.bincount(np.arange(self._batch_size) % len(sources))
        samples = [
            rng.choice(list(matches), size, replace=False)
            for matches, size in zip(sources, sizes, strict=True)
        ]
        outputs = np.split(self._compute_batch_features(np.concatenate(samples)), sizes.cumsum()[:-1])
        return [
            matches
            for matches, rows, actual in zip(sources, samples, outputs, strict=True)
            if actual.tobytes()
            == b"".join(array[row].tobytes() for array, row in map(matches.__getitem__, rows))
        ]

    def reuse_leading_columns(self, outputs: np.ndarray | None) -> None:
        """Let `iterate_chunks` copy all rows from `outputs` (num_images, width >= num_features), if valid."""
        assert outputs is not None
        leading_columns = outputs[:, : self.shape[1]]
        if self.is_valid_array(leading_columns[self._indices]):
            self._reusable_rows = {
                row: (leading_columns, int(index)) for row, index in enumerate(self._indices)
            }

    def list_missing_rows(self) -> list[int]:
        return [row for row in range(self.shape[0]) if row not in self._reusable_rows]

    def compute_rows(self, rows: list[int], processes: ProcessGroup | None = None) -> Iterator[np.ndarray]:
        """Yield the output of each of `rows`. In each step, every rank of `processes` computes one batch."""
        rank, process_count = (processes.rank, processes.count) if processes else (0, 1)
        with progress.ProgressBar("Computing features", len(rows)) as bar:
            for step_rows in itertools.batched(rows, process_count * self._batch_size, strict=False):
                check_deadline()
                batch_rows = step_rows[rank * self._batch_size : (rank + 1) * self._batch_size]
                outputs = self.sample_outputs[:0]
                if batch_rows:  # `resize` pads the last batch with repeats
                    outputs = self._compute_batch_features(np.resize(batch_rows, self._batch_size))
                outputs = outputs[: len(batch_rows)]
                bar.update_progress(len(step_rows))
                yield from itertools.chain(*(processes.gather_objects(outputs) if processes else [outputs]))

    def iterate_chunks(
        self, missing_rows: list[int], computed_rows: Iterator[np.ndarray]
    ) -> Generator[np.ndarray]:
        """Yield all rows in order: `missing_rows` from `computed_rows`, and the others from the cache."""
        missing_row_set = set(missing_rows)

        def read_row(row: int) -> np.ndarray:
            if row in missing_row_set:
                return next(computed_rows)
            array, cached_row = self._reusable_rows[row]
            return np.asarray(array[cached_row])

        for rows in itertools.batched(range(self.shape[0]), self._batch_size, strict=False):
            yield np.stack([read_row(row) for row in rows])

    def _compute_batch_features(self, rows: np.ndarray) -> np.ndarray:
        indices = self._indices[rows]
        [outputs] = self._runner.run_batch(np.ascontiguousarray(self._pixels[indices]))
        return (outputs.permute(0, 2, 3, 1) if outputs.ndim == 4 else outputs).cpu().numpy()
