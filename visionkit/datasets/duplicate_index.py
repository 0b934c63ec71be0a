"""Duplicate search over a dataset's images, including the feature extraction that it needs."""

import dataclasses
import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from visionkit.datasets.cache.feature_computation import ProcessGroup
from visionkit.datasets.cache.features import get_frozen_features
from visionkit.datasets.duplicates import Duplicates, find_duplicates
from visionkit.datasets.image_store import ImageStore
from visionkit.datasets.splitting import merge_groups
from visionkit.errors import ModelError
from visionkit.registry import build

FEATURE_MODEL = "mobilenet_v3"


def _reduce_bands(pixels: np.ndarray) -> np.ndarray:
    """Average all bands of (H, W, C) `pixels` into (H, W, 3), discarding none, unless C is 1 or 3."""
    band_count = pixels.shape[2]
    if band_count in (1, 3):
        return pixels
    band_groups = [pixels[..., offset::3] if offset < band_count else pixels for offset in range(3)]
    return np.dstack([np.rint(bands.mean(axis=2, dtype=np.float32)) for bands in band_groups]).astype(
        np.uint8
    )


class _PixelRowView:
    """A lazy concatenation of selected rows of pixel arrays, each reduced to grayscale or RGB."""

    def __init__(self, *selections: tuple[Any, np.ndarray]) -> None:
        self._row_references = [(pixels, row) for pixels, rows in selections for row in rows.tolist()]
        self.shape = (len(self._row_references), *_reduce_bands(selections[0][0][0]).shape)

    def __len__(self) -> int:
        return len(self._row_references)

    def __getitem__(self, index: int) -> np.ndarray:
        pixels, row = self._row_references[index]
        return _reduce_bands(pixels[row])


class DuplicateIndex:
    """The entry point of the duplicate search, which caches the result of each method.

    Args:
        store: The images.
        precomputed: The images' pixels, each of shape (H, W, 3), and features of shape
            (num_images, num_features), if all are readable. A feature-based search then decodes no file.
    """

    def __init__(
        self, store: ImageStore, precomputed: tuple[Sequence[np.ndarray], np.ndarray] | None = None
    ) -> None:
        self._store = store
        self._precomputed = precomputed
        self._results_by_method: dict[str, Duplicates] = {}
        self._features: np.ndarray | None = None

    def find_duplicates(self, method: str) -> Duplicates:
        if method not in self._results_by_method:
            self._results_by_method[method] = self._run_search(method)
        return self._results_by_method[method]

    def match_originals(self, originals: ImageStore, original_indices: np.ndarray) -> np.ndarray:
        """Return a (num_images,) mask of the pixel-level duplicates of selected `originals`.

        `original_indices` has shape (num_selected,). The search also caches `find_duplicates("pixels")`.
        """
        store = self._store
        readable_indices = self._get_readable_indices()
        duplicate_mask = np.zeros(len(store), bool)
        original_indices = np.setdiff1d(original_indices, list(originals.decode_errors))
        if not len(original_indices) or (
            store.channels != originals.channels and {store.channels, originals.channels} != {1, 3}
        ):
            return duplicate_mask
        # Use the smaller `audit_preprocessing.size`, so that thumbnails and originals have equal resolution.
        preprocessing = min(
            originals, store, key=lambda source: (not source.first_page_only, source.audit_preprocessing.size)
        ).audit_preprocessing
        pixels: Any = _PixelRowView(
            (store.get_pixels(preprocessing), readable_indices),
            (originals.get_pixels(preprocessing), original_indices),
        )
        result = find_duplicates(pixels, None)
        readable_count = len(readable_indices)
        pairs = result.pairs
        is_internal = pairs[:, 1] < readable_count
        has_original = np.isin(result.groups, result.groups[readable_count:])
        has_original[pairs[~is_internal, 0]] = True
        duplicate_mask[readable_indices] = has_original[:readable_count]
        internal_duplicates = Duplicates(
            pairs[is_internal], result.similarity[is_internal], result.groups[:readable_count]
        )
        self._results_by_method.setdefault("pixels", self._to_store_indices(internal_duplicates))
        return duplicate_mask

    def _get_readable_indices(self) -> np.ndarray:
        return np.setdiff1d(np.arange(len(self._store)), list(self._store.decode_errors))

    def _run_search(self, method: str) -> Duplicates:
        store = self._store
        pixels: Any
        if self._precomputed and self.uses_features(method):
            pixels = _PixelRowView((self._precomputed[0], np.arange(len(store))))
            return find_duplicates(pixels, self._precomputed[1])
        indices = self._get_readable_indices()
        pixels = store.get_pixels(store.audit_preprocessing)
        if method == "exact" or len(indices) < 2:
            digests = [hashlib.sha256(pixels[index].tobytes()).hexdigest() for index in indices.tolist()]
            _, first_indices, groups = np.unique(digests, return_index=True, return_inverse=True)
            repeat_indices = np.flatnonzero(first_indices[groups] != np.arange(len(indices)))
            pairs = np.column_stack([first_indices[groups[repeat_indices]], repeat_indices])
            return self._to_store_indices(Duplicates(pairs, np.ones(len(pairs)), groups))
        is_displayable = store.channels in (1, 3)
        pixels = _PixelRowView((pixels, indices)) if store.decode_errors or not is_displayable else pixels
        features = self.get_features(method)
        return self._to_store_indices(
            find_duplicates(pixels, None if features is None else features[indices])
        )

    def _to_store_indices(self, result: Duplicates) -> Duplicates:
        """Map indices among the readable images to store indices. Unreadable files get singleton groups."""
        readable_indices = self._get_readable_indices()
        groups = -1 - np.arange(len(self._store))
        groups[readable_indices] = result.groups
        return dataclasses.replace(result, pairs=readable_indices[result.pairs], groups=merge_groups(groups))

    @cached_property
    def backbone(self) -> nn.Module:
        try:
            with torch.random.fork_rng(devices=[]):  # the audit must not change the global RNG state
                model: Any = build("model", FEATURE_MODEL, num_classes=2)
        except ModelError as error:
            raise ModelError(
                f"The search for near-duplicate images needs the {FEATURE_MODEL} weights, which cannot be "
                "downloaded. Check the connection, or search without them: `audit --duplicates pixels`, "
                "`train --set split.duplicates=pixels`, or `data.resplit(duplicates='pixels')` in Python."
            ) from error
        return model.backbone

    def uses_features(self, method: str) -> bool:
        """Return whether `method` compares features; always False for small or multi-band images."""
        return method == "near" and self._store.channels in (1, 3) and not self._store.has_small_images

    def cache_features(self, method: str, processes: ProcessGroup, superset: nn.Module | None = None) -> None:
        """Compute the features of `method` in shards, before the search. Every rank must call this.

        `superset` is a network whose outputs begin with these features, and which shares their forward pass.
        """
        if processes.count == 1 and superset is None:
            return
        try:
            has_backbone = self.uses_features(method) and self.backbone is not None
        except ModelError:  # the search raises it again, or falls back to pixels
            has_backbone = False
        if all(processes.gather_objects(has_backbone)):
            self.get_features(method, processes, superset)

    def get_features(
        self, method: str, processes: ProcessGroup | None = None, superset: nn.Module | None = None
    ) -> np.ndarray | None:
        """Return backbone features of shape (num_images, num_features), or None if the search uses none."""
        store = self._store
        if not self.uses_features(method):
            return None
        if self._features is not None and processes is None:  # a cache lookup copies and runs the backbone
            return self._features
        # Always computed on the CPU, so that the split does not depend on the training device.
        device = torch.device("cpu")
        self._features = get_frozen_features(
            store, self.backbone, store.audit_preprocessing, device, processes=processes, superset=superset
        )
        return self._features
