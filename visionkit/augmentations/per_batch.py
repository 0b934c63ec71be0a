"""Per-batch augmentations, which run on the device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from visionkit.augmentations.base import BatchAugmentation, validate_probability
from visionkit.errors import OptionError
from visionkit.registry import register


def _copy_to_device(images: Tensor, values: np.ndarray) -> Tensor:
    # `non_blocking` is safe only on CUDA, which buffers `values`; MPS may read `values` after it is freed.
    return torch.from_numpy(values).to(images.device, non_blocking=images.is_cuda)


@register("augmentation", "flip")
@dataclass
class RandomFlip(BatchAugmentation):
    """Flip each image of a batch with probability `p`: horizontally, or vertically if `vertical`."""

    p: float = 0.5
    vertical: bool = False

    def __post_init__(self) -> None:
        validate_probability(self.p)

    def __call__(self, images: Tensor, targets: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        flip_mask = _copy_to_device(images, rng.random((len(images), 1, 1, 1)) < self.p)
        return torch.where(flip_mask, images.flip(2 if self.vertical else 3), images), targets


@register("augmentation", "shift")
@dataclass
class RandomShift(BatchAugmentation):
    """Translate each image of a batch by up to `fraction` of its size, with edge padding."""

    fraction: float = 0.1

    def __post_init__(self) -> None:
        if not 0 <= self.fraction < 1:
            raise OptionError(f"`fraction` must be in [0, 1); got {self.fraction}.")

    def __call__(self, images: Tensor, targets: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        batch_size, channels, height, width = images.shape

        def sample_indices(size: int) -> Tensor:
            max_offset = round(self.fraction * size)
            offsets = rng.integers(-max_offset, max_offset + 1, (batch_size, 1))
            return _copy_to_device(images, np.clip(np.arange(size) + offsets, 0, size - 1))

        rows = sample_indices(height) + torch.arange(batch_size, device=images.device)[:, None] * height
        pixel_indices = rows[:, :, None] * width + sample_indices(width)[:, None, :]
        pixels = images.permute(0, 2, 3, 1).reshape(-1, channels).index_select(0, pixel_indices.flatten())
        return pixels.view(batch_size, height, width, channels).permute(0, 3, 1, 2), targets


@register("augmentation", "warp")
@dataclass
class RandomWarp(BatchAugmentation):
    """Rotate, zoom and translate each image of a batch in one resampling, with reflection padding.

    Each parameter is sampled uniformly within ± its limit: degrees for `rotate`, and a fraction of the
    image size for `zoom` and `shift`.
    """

    rotate: float = 10.0
    zoom: float = 0.15
    shift: float = 0.075

    def __post_init__(self) -> None:
        if not (0 <= self.zoom < 1 and 0 <= self.shift < 1):
            raise OptionError(f"`zoom` and `shift` must be in [0, 1); got {self.zoom} and {self.shift}.")

    def __call__(self, images: Tensor, targets: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        batch_size, _, height, width = images.shape
        rotation, zoom, shift_x, shift_y = rng.uniform(-1, 1, (4, batch_size))
        angle = np.radians(rotation * self.rotate)
        scale = 1 + zoom * self.zoom
        cos = scale * np.cos(angle)
        sin = scale * np.sin(angle)
        # `grid_sample` coordinates span [-1, 1] on both axes, regardless of the aspect ratio.
        x_coordinates, y_coordinates = (np.linspace(-1, 1, 2 * size + 1)[1::2] for size in (width, height))
        x_term = np.stack([cos, sin * width / height], 1)[:, None, None] * x_coordinates[:, None]
        y_term = np.stack([-sin * height / width, cos], 1)[:, None, None] * y_coordinates[:, None, None]
        y_term += 2 * self.shift * np.stack([shift_x, shift_y], 1)[:, None, None]
        x_grid, y_grid = (_copy_to_device(images, term.astype(np.float32)) for term in (x_term, y_term))
        grid = (x_grid + y_grid).to(images.dtype)
        return functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False), targets


@register("augmentation", "lighting")
@dataclass
class RandomLighting(BatchAugmentation):
    """Jitter the contrast and brightness of each image of a batch.

    Normalized values are scaled by up to 1 ± `contrast` and offset by up to ± `brightness`.
    """

    contrast: float = 0.2
    brightness: float = 0.3

    def __call__(self, images: Tensor, targets: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        noise = rng.uniform(-1, 1, (2, len(images), 1, 1, 1)).astype(np.float32)
        gain, offset = _copy_to_device(images, noise)
        return (images * (1 + gain * self.contrast)).add_(offset * self.brightness), targets


@register("augmentation", "erase")
@dataclass
class RandomErasing(BatchAugmentation):
    """Erase a random square in each image of a batch with probability `p`.

    The size of the square is `fraction` of the image size.
    """

    fraction: float = 0.3
    p: float = 0.5

    def __post_init__(self) -> None:
        validate_probability(self.p)

    def __call__(self, images: Tensor, targets: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        batch_size, _, height, width = images.shape
        erased_rows, erased_columns = (
            np.abs(np.arange(size) - rng.uniform(0, size, (batch_size, 1))) < self.fraction * size / 2
            for size in (height, width)
        )
        erased_rows &= rng.random((batch_size, 1)) < self.p
        row_mask = _copy_to_device(images, erased_rows)[:, None, :, None]
        column_mask = _copy_to_device(images, erased_columns)[:, None, None, :]
        return torch.where(row_mask & column_mask, 0.0, images), targets


@dataclass
class _MixAugmentation(BatchAugmentation):
    """The base class of MixUp and CutMix, which mix image `i` of a shuffled batch with image `i - 1`."""

    alpha: float
    p: float = 1.0

    def __post_init__(self) -> None:
        validate_probability(self.p)
        if self.alpha <= 0:
            raise OptionError(f"`alpha` must be > 0; got {self.alpha}.")

    def __call__(self, images: Tensor, targets: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        if rng.random() >= self.p:
            return images, targets
        fraction = float(rng.beta(self.alpha, self.alpha))
        mixed_images, actual_fraction = self._mix_images(images, fraction, rng)
        return mixed_images, targets.lerp(targets.roll(1, 0), actual_fraction)

    def _mix_images(self, images: Tensor, fraction: float, rng: np.random.Generator) -> tuple[Tensor, float]:
        """Return the (N, C, H, W) mixed images and the actual fraction taken from the previous image."""
        raise NotImplementedError


@register("augmentation", "mixup")
@dataclass
class MixUp(_MixAugmentation):
    """Linearly interpolate pairs of images and their labels.

    Args:
        alpha: The mixing weight is sampled from Beta(alpha, alpha). Larger values mix more evenly.
        p: The probability that a batch is mixed.
    """

    alpha: float = 0.2

    def _mix_images(self, images: Tensor, fraction: float, rng: np.random.Generator) -> tuple[Tensor, float]:
        return images.lerp(images.roll(1, 0), fraction), fraction


@register("augmentation", "cutmix")
@dataclass
class CutMix(_MixAugmentation):
    """Paste a patch of one image into another, and mix their labels by area.

    Args:
        alpha: The patch's fraction of the area is sampled from Beta(alpha, alpha).
        p: The probability that a batch is mixed.
    """

    alpha: float = 1.0

    def _mix_images(self, images: Tensor, fraction: float, rng: np.random.Generator) -> tuple[Tensor, float]:
        height, width = images.shape[2:]
        patch_height, patch_width = (round(size * fraction**0.5) for size in (height, width))
        top = int(rng.integers(height - patch_height + 1))
        left = int(rng.integers(width - patch_width + 1))
        patch = (..., slice(top, top + patch_height), slice(left, left + patch_width))
        mixed_images = images.clone()
        mixed_images[patch] = images[patch].roll(1, 0)
        return mixed_images, patch_height * patch_width / (height * width)
