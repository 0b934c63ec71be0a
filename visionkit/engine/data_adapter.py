"""Batch sources for a model, with the outputs of its frozen stages cached where possible."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from visionkit.datasets import ImageDataset
from visionkit.datasets.cache.features import get_frozen_features
from visionkit.engine.batch_sources import ArrayBatchSource, BatchSource, LoaderBatchSource
from visionkit.engine.inputs import EngineData, TensorData
from visionkit.images import Preprocessing
from visionkit.models import Classifier, for_inference
from visionkit.models.runtime.batching import Normalizer, to_device
from visionkit.tasks import Task


@dataclass
class DataAdapter:
    """A factory of batch sources for `data`. `network` is the module that consumes their batches.

    With `cache_frozen`, the output of a model's frozen stages is computed once and cached, and
    `network` is only the remaining stages. With `fuse_frozen`, the frozen stages run as a fused copy.
    """

    data: EngineData
    model: nn.Module
    preprocessing: Preprocessing | None
    device: torch.device
    task: Task
    cache_frozen: bool = False
    has_labels: bool = True
    fuse_frozen: bool = False

    def __post_init__(self) -> None:
        self.memory_format: torch.memory_format | None = None
        self.refresh_network()

    def refresh_network(self) -> None:
        """Rebuild `network` and the feature cache from the model's current weights."""
        self.network = self.model
        self._cached_features = None
        if not isinstance(self.model, Classifier) or not self.model.frozen_stages:
            return
        if (subnetworks := self.model.split_at(self.model.frozen_stages)) is None:
            return
        frozen_network, trainable_network = subnetworks
        if self.cache_frozen and isinstance(self.data, ImageDataset) and self.preprocessing is not None:
            self._cached_features = get_frozen_features(
                self.data.store, frozen_network, self.preprocessing, self.device
            )
        if self._cached_features is not None:
            self.network = trainable_network
        elif self.fuse_frozen:
            self.network = nn.Sequential(for_inference(frozen_network), trainable_network)

    def create_source(self, indices: np.ndarray | None, batch_size: int, **options: Any) -> BatchSource:
        """Return a source for the (num_samples,) `indices` of an `ImageDataset`, or else for all data."""
        data = self.data
        if isinstance(data, DataLoader):
            return LoaderBatchSource(data, self.device, self.has_labels, self.task)
        to_input: Callable[[Tensor], Tensor] = functools.partial(to_device, device=self.device)
        if isinstance(data, TensorData):
            array = data.inputs
            indices = np.arange(len(data.labels))
            options["dataset_indices"] = data.dataset_indices
        else:
            indices = np.flatnonzero(data.readable) if indices is None else indices
            assert self.preprocessing is not None
            array = self._cached_features
            if array is None:
                array = data.store.get_pixels(self.preprocessing)
                to_input = Normalizer(self.preprocessing, self.device)
            elif array.ndim == 4:
                to_input = self._load_feature_maps
        return ArrayBatchSource(
            array, indices, data.labels, data.task, to_input, self.device, batch_size, **options
        )

    def _load_feature_maps(self, feature_maps: Tensor) -> Tensor:
        return to_device(feature_maps, self.device).permute(0, 3, 1, 2)
