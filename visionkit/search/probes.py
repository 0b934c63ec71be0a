"""Inexpensive classifiers (probes) for selecting hyperparameters. They never use test images."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from visionkit.datasets import ImageDataset
from visionkit.datasets.cache.features import get_frozen_features
from visionkit.datasets.intensity_windows import resolve_auto_window
from visionkit.datasets.splitting import draw_stratified_indices
from visionkit.images import Preprocessing
from visionkit.models import for_inference
from visionkit.models.ridge import fit_ridge
from visionkit.models.runtime.runner import InferenceRunner, get_batch_size
from visionkit.tasks import Predictions, infer_task

_TRAIN_SAMPLE_SIZE = 3000
_FLIP_SAMPLE_SIZE = 64
_THUMBNAIL_SIZE = 16
_RIDGE_STRENGTH = 1.0


def _sample_split(dataset: ImageDataset, split: str, max_count: int) -> np.ndarray:
    return draw_stratified_indices(dataset.splits[split], dataset.labels, max_count)


def _fit_probe(
    dataset: ImageDataset, indices: np.ndarray, features: np.ndarray
) -> Callable[[np.ndarray], Predictions]:
    targets = dataset.task.to_ridge_targets(dataset.labels[indices], dataset.num_classes)
    weight, bias = fit_ridge(features, targets, strength=_RIDGE_STRENGTH)
    return lambda inputs: dataset.task.decode_ridge_outputs(inputs @ weight.T + bias)


@dataclass
class LinearProbe:
    """A linear classifier on a frozen backbone's features, which stay in the cache for training."""

    data: ImageDataset
    backbone: nn.Module
    preprocessing: Preprocessing
    device: torch.device

    def __post_init__(self) -> None:
        features = get_frozen_features(self.data.store, self.backbone, self.preprocessing, self.device)
        assert features is not None
        indices = _sample_split(self.data, "train", _TRAIN_SAMPLE_SIZE)
        self._features = features
        self._ridge_predictor = _fit_probe(self.data, indices, features[indices])

    def compute_score(self) -> float | None:
        indices = self.data.splits["val"]
        if not len(indices):
            return None
        return _compute_selection_metric(self.data, indices, self._ridge_predictor(self._features[indices]))

    def is_flip_sensitive(self) -> bool:
        indices = _sample_split(self.data, "val", _FLIP_SAMPLE_SIZE)
        pixels = np.flip(self.data.store.get_pixels(self.preprocessing)[indices], axis=2).copy()
        runner = InferenceRunner(for_inference(self.backbone, self.device), self.device, self.preprocessing)
        batch_size = get_batch_size(self.preprocessing, self.device)
        batches = np.split(pixels, range(batch_size, len(pixels), batch_size))
        flipped_features = torch.cat([runner.run_batch(batch)[0].cpu() for batch in batches])
        (_, predictions), (_, flipped_predictions) = map(
            self._ridge_predictor, (self._features[indices], flipped_features.numpy())
        )
        return _is_significantly_worse(self.data.labels[indices], predictions, flipped_predictions)


def _create_audit_probe(dataset: ImageDataset) -> LinearProbe | None:
    """Return a probe on the features that the audit has already cached, or None if it computes none."""
    if (
        dataset.store.has_small_images
        or dataset.settings.duplicates != "near"
        or dataset.store.audit_preprocessing.channels != 3
    ):
        return None
    return LinearProbe(
        dataset, dataset.duplicate_index.backbone, dataset.store.audit_preprocessing, torch.device("cpu")
    )


def score_pixel_probe(dataset: ImageDataset) -> float | None:
    """Return the validation score of a linear classifier on thumbnails, or None without validation images."""
    train_indices = _sample_split(dataset, "train", _TRAIN_SAMPLE_SIZE)
    val_indices = _sample_split(dataset, "val", 1000)
    if not len(val_indices):
        return None
    predict = _fit_probe(
        dataset, train_indices, _create_thumbnails(dataset, train_indices).flatten(1).numpy()
    )
    predictions = predict(_create_thumbnails(dataset, val_indices).flatten(1).numpy())
    return _compute_selection_metric(dataset, val_indices, predictions)


def has_flip_sensitive_labels(dataset: ImageDataset) -> bool:
    """Return whether a horizontal flip can change an image's class, as with the letters b and d."""
    indices = _sample_split(dataset, "train", _TRAIN_SAMPLE_SIZE // 3)
    thumbnails = _create_thumbnails(dataset, indices)
    labels = dataset.labels[indices]
    groups = torch.from_numpy(dataset.groups[indices])
    # Classify each training image by its nearest neighbor in another group, with and without flipped
    # neighbors. The validation split alone can be too small for the test.
    distances = torch.cdist(thumbnails.flatten(1), torch.cat([thumbnails, thumbnails.flip(3)]).flatten(1))
    distances[groups[:, None] == groups.repeat(2)] = torch.inf
    predictions = labels[distances[:, : len(indices)].argmin(1).numpy()]
    predictions_with_flips = labels[distances.argmin(1).numpy() % len(indices)]
    if _is_significantly_worse(labels, predictions, predictions_with_flips):
        return True
    probe = _create_audit_probe(dataset) if len(dataset.splits["val"]) else None
    return probe is not None and probe.is_flip_sensitive()


def _create_thumbnails(dataset: ImageDataset, indices: np.ndarray) -> Tensor:
    """Return the (num_samples, channels, size, size) thumbnails of the (num_samples,) `indices`."""
    pixels = dataset.store.get_pixels(resolve_auto_window(dataset.store.audit_preprocessing, dataset))
    size = min(_THUMBNAIL_SIZE, pixels.shape[1])
    chunks = (
        torch.from_numpy(pixels[indices[start : start + 64]]).permute(0, 3, 1, 2).float()
        for start in range(0, len(indices), 64)
    )
    return torch.cat([functional.adaptive_avg_pool2d(chunk, size) for chunk in chunks])


def _compute_selection_metric(dataset: ImageDataset, indices: np.ndarray, predictions: Predictions) -> float:
    return dataset.task.compute_metrics(dataset.labels[indices], *predictions)[dataset.task.selection_metric]


def _is_significantly_worse(
    labels: np.ndarray, baseline_predictions: np.ndarray, predictions: np.ndarray
) -> bool:
    """Return whether `predictions` is less accurate than `baseline_predictions`, by a sign test.

    All arrays have shape (num_samples,) or (num_samples, num_classes).
    """
    task = infer_task(labels)
    changes = task.measure_errors(labels, predictions) - task.measure_errors(labels, baseline_predictions)
    regression_count = int(np.sum(changes > 0))
    improvement_count = int(np.sum(changes < 0))
    min_difference = max(2 * math.sqrt(regression_count + improvement_count), 0.03 * len(labels))
    return regression_count - improvement_count >= min_difference
