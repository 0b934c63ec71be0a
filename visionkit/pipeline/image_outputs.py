"""A loaded run's outputs for all images of a dataset, with or without the feature cache.

Both functions return logits (num_images, num_classes) and features (num_images, num_features), and raise
`ImageError` for an unreadable image. Without `keep_features`, the features have shape (num_images, 0).
"""

import numpy as np

from visionkit.datasets import ImageDataset
from visionkit.datasets.cache.features import get_frozen_features
from visionkit.datasets.image_store import ImageStore
from visionkit.deploy import Predictor
from visionkit.deploy.backend import ModelOutputs, run_inference
from visionkit.deploy.torch_backend import TorchBackend
from visionkit.errors import ImageError
from visionkit.images import Preprocessing
from visionkit.models import Classifier
from visionkit.pipeline.scorer import DatasetScorer
from visionkit.prediction import require_finite_outputs


def compute_streamed_outputs(
    predictor: Predictor, dataset: ImageDataset, *, keep_features: bool
) -> ModelOutputs:
    """Decode and infer one batch at a time, and write nothing to the cache."""
    pixels = _DecodedPixels(dataset.store, predictor.preprocessing)
    outputs = run_inference(predictor.backend, pixels, keep_features=keep_features)
    require_finite_outputs(outputs.logits)
    return outputs


def compute_cached_outputs(
    predictor: Predictor, dataset: ImageDataset, *, keep_features: bool
) -> ModelOutputs:
    """Read the backbone's float32 outputs from the cache, and add the missing ones to it."""
    backend = predictor.backend
    if not (isinstance(backend, TorchBackend) and isinstance(backend.model, Classifier)):
        return compute_streamed_outputs(predictor, dataset, keep_features=keep_features)
    store = dataset.store
    for index, reason in store.decode_errors.items():
        raise ImageError(store.names[index], reason)
    branch_outputs = [
        get_frozen_features(store, branch, predictor.preprocessing, backend.device)
        for branch in backend.model.branches
    ]
    cached_outputs = [outputs for outputs in branch_outputs if outputs is not None]
    assert len(cached_outputs) == len(branch_outputs)
    scorer = DatasetScorer(backend, predictor.card, dataset, cached_outputs)
    return scorer.compute_outputs(np.arange(len(dataset)), keep_features=keep_features)


class _DecodedPixels:
    """A lazy (num_images, H, W, C) array. Unlike `StreamedPixels`, it tolerates no unreadable image."""

    def __init__(self, store: ImageStore, preprocessing: Preprocessing) -> None:
        self._store = store
        self._preprocessing = preprocessing

    def __len__(self) -> int:
        return len(self._store)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        failures: dict[str, str] = {}
        pixels = self._store.decode_images(indices, self._preprocessing, failures)
        for index, reason in failures.items():
            raise ImageError(self._store.names[int(index)], reason)
        return pixels
