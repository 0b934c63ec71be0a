"""Augmentations, applied either per image before batching or per batch on the device."""

from visionkit.augmentations.base import Augmentation, BatchAugmentation, ImageAugmentation

__all__ = ["Augmentation", "BatchAugmentation", "ImageAugmentation"]
