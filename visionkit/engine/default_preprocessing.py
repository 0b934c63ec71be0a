"""Preprocessing for models that do not specify their own."""

import numpy as np
from torch import Tensor, nn

from visionkit.datasets import ImageDataset
from visionkit.engine.inputs import is_in_unit_range
from visionkit.images import Preprocessing
from visionkit.registry.pretrained_cfg import read_pretrained_cfg


def infer_model_preprocessing(data: ImageDataset, model: nn.Module) -> Preprocessing:
    """Return the preprocessing for a module that was not built by a registry.

    A timm model uses its `pretrained_cfg`. For other modules, arrays and small images keep their size and
    are scaled to [0, 1], and larger images get ImageNet preprocessing.
    """
    if timm_fields := read_pretrained_cfg(model):
        return Preprocessing(**timm_fields)
    first_convolution = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    channels = getattr(first_convolution, "in_channels", 0) or data.store.channels
    if not data.store.has_small_images and not isinstance(data.store.images[0], np.ndarray):
        return Preprocessing(channels=channels)
    width, height = data.store.typical_size
    return create_unit_range_preprocessing(channels, height, width)


def create_unit_range_preprocessing(channels: int, height: int, width: int) -> Preprocessing:
    return Preprocessing(
        size=height, width=None if width == height else width, channels=channels, mean=(0.0,), std=(1.0,)
    )


def infer_tensor_preprocessing(sample: Tensor) -> Preprocessing | None:
    """Return unit-range preprocessing if `sample` has shape (N, C, H, W) and values in [0, 1], else None."""
    is_unit_range = sample.ndim == 4 and is_in_unit_range(sample)
    return create_unit_range_preprocessing(*sample.shape[1:]) if is_unit_range else None
