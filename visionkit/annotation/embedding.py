"""Cached per-image records (pixels and a subset of the feature cache), and their projection to embeddings."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from visionkit.datasets.cache.array_cache import compute_cache_key
from visionkit.datasets.cache.features import get_frozen_features
from visionkit.datasets.cache.row_cache import DIGEST_BYTES, load_records
from visionkit.datasets.duplicates.neighbors import normalize_rows
from visionkit.datasets.image_store import ImageStore
from visionkit.datasets.threads import map_in_threads
from visionkit.errors import ImageError
from visionkit.images import Preprocessing, prepare
from visionkit.images.decoding import decode_image
from visionkit.images.windows import Scaling
from visionkit.models.runtime.devices import select_device
from visionkit.registry import build

# Increment the version number in `_CACHE_KEY` when the backbones or their preprocessing change.
_CACHE_KEY = compute_cache_key("dinov2_patches", 1)
_PREPROCESSING = Preprocessing()
TOKEN_COUNT = 6  # DINOv2's class token and mean patch token, each at three depths
TOKEN_WIDTH = 384
POOLED_WIDTH = 1280  # MobileNetV3's pooled features
# `pixels` is cached so that the duplicate search does not decode all files again when an image is added.
RECORD_DTYPE = np.dtype(
    [
        ("tokens", "<f2", (TOKEN_COUNT, TOKEN_WIDTH)),
        ("pooled", "<f2", POOLED_WIDTH),
        ("pixels", "u1", _PREPROCESSING.shape),
    ]
)
EMBEDDING_DIM = 384
# The weights of the `TOKEN_COUNT` DINOv2 tokens, followed by the weight of MobileNetV3's pooled features.
# The deepest class token is the best feature for objects; the other tokens mainly encode textures.
_FEATURE_WEIGHTS = np.array([1, 1, 2, 1, 1, 1, 1.5], np.float32)
_FEATURE_WIDTHS = [*[TOKEN_WIDTH] * TOKEN_COUNT, POOLED_WIDTH]
_SAMPLE_SIZE = 2048


def compute_record_keys(store: ImageStore, window: Scaling) -> list[bytes]:
    """Return each image's cache key: its content digest, hashed with `window` if it is high-bit-depth."""
    return [
        hashlib.sha256(digest + repr(window).encode()).digest() if is_high_bit_depth else digest
        for digest, is_high_bit_depth in zip(store.digests, store.high_bit_depth_mask, strict=True)
    ]


def load_embedding_records(
    paths: Sequence[Path], digests: Sequence[bytes], device: str, window: Scaling = "each"
) -> tuple[dict[int, np.ndarray], dict[int, str]]:
    """Return the 0-d `RECORD_DTYPE` records and the read errors, both keyed by index in `paths`.

    If `window` is specified, `digests` must come from `compute_record_keys`.
    """
    embedder = ImageEmbedder(paths, select_device(device), window)
    # Unreadable files share a placeholder digest. Use `index` as their key to record one error per file.
    keys = {
        index: digest if len(digest) == DIGEST_BYTES else index.to_bytes(DIGEST_BYTES)
        for index, digest in enumerate(digests)
    }
    records = load_records("Embedding images", _CACHE_KEY, keys, RECORD_DTYPE, embedder.compute_records)
    errors_by_key = {keys[index]: error for index, error in embedder.read_errors.items()}
    return records, {index: errors_by_key[key] for index, key in keys.items() if index not in records}


class ImageEmbedder:
    """Feature extractor with the default recipe's backbones, which are loaded on the first cache miss."""

    def __init__(self, paths: Sequence[Path], device: torch.device, window: Scaling) -> None:
        self._paths = paths
        self.device = device
        self._window = window
        self.read_errors: dict[int, str] = {}

    @cached_property
    def _backbones(self) -> list[nn.Module]:
        with torch.random.fork_rng(devices=[]):
            model: Any = build("model", "dinov2_patches", num_classes=2)
        return list(model.branches)

    def compute_records(self, indices: list[int]) -> dict[int, np.ndarray]:
        indexed_pixels = zip(indices, map_in_threads(self._load_pixels, indices), strict=True)
        if not (pixels_by_index := {index: pixels for index, pixels in indexed_pixels if pixels is not None}):
            return {}
        records = np.zeros(len(pixels_by_index), RECORD_DTYPE)
        records["pixels"] = batch = np.stack([*pixels_by_index.values()])
        store = ImageStore(batch, [str(self._paths[index]) for index in pixels_by_index])
        # Use the same `get_frozen_features` arguments as cross-fitting, so that `train` gets cache hits.
        tokens, pooled_features = (
            get_frozen_features(store, backbone, _PREPROCESSING, self.device, reduced_precision=True)
            for backbone in self._backbones
        )
        assert tokens is not None
        records["tokens"] = tokens[:, -TOKEN_COUNT * TOKEN_WIDTH :].reshape(-1, TOKEN_COUNT, TOKEN_WIDTH)
        records["pooled"] = pooled_features
        return dict(zip(pixels_by_index, records, strict=True))

    def _load_pixels(self, index: int) -> np.ndarray | None:
        try:
            with decode_image(self._paths[index], 2 * _PREPROCESSING.size, self._window) as (image, _):
                return prepare(image, _PREPROCESSING)
        except ImageError as error:
            self.read_errors[index] = error.reason
            return None


class PcaProjection:
    """Projection onto the principal components, which speeds up the linear probe without loss of accuracy."""

    def __init__(self, records: Sequence[np.ndarray]) -> None:
        sample_features = _stack_features(records[:_SAMPLE_SIZE])
        self._mean = sample_features.mean(axis=0)
        stds = np.add.reduceat(sample_features.var(axis=0), np.cumsum([0, *_FEATURE_WIDTHS[:-1]])) ** 0.5
        feature_scales = np.repeat(_FEATURE_WEIGHTS / (stds + 1e-6), _FEATURE_WIDTHS)
        features = torch.from_numpy((sample_features - self._mean) * feature_scales)
        eigenvalues, eigenvectors = torch.linalg.eigh(features @ features.T)
        singular_values = eigenvalues[-EMBEDDING_DIM:].clamp_min(1e-3).sqrt()
        components = features.T @ eigenvectors[:, -EMBEDDING_DIM:] / singular_values
        self._basis = components * torch.from_numpy(feature_scales)[:, None]

    def project_records(self, records: Sequence[np.ndarray]) -> np.ndarray:
        block_starts = range(0, len(records), _SAMPLE_SIZE)
        blocks = (
            _stack_features(records[start : start + _SAMPLE_SIZE]) - self._mean for start in block_starts
        )
        return normalize_rows(torch.cat([torch.from_numpy(block) @ self._basis for block in blocks]).numpy())


def _stack_features(records: Sequence[np.ndarray]) -> np.ndarray:
    tokens = np.array([record["tokens"] for record in records], np.float32)
    pooled_features = np.array([record["pooled"] for record in records], np.float32)
    signed_roots = np.sign(pooled_features) * np.abs(pooled_features) ** 0.5
    return np.hstack([tokens.reshape(len(tokens), -1), signed_roots])
