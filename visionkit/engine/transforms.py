"""An adapter from torchvision transforms (v1 and v2) to a per-image augmentation."""

import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from visionkit.augmentations import ImageAugmentation
from visionkit.engine.seeding import seed_globals
from visionkit.errors import OptionError, VisionkitWarning
from visionkit.images import Preprocessing

# Matched by name, because v1 and v2 define separate classes and importing torchvision takes a second.
_PIL_INPUT_TRANSFORMS = ("ToTensor", "PILToTensor", "Lambda")
_DETERMINISTIC_TRANSFORMS = {"CenterCrop": "crop_from", "Grayscale": "channels=1"}
_global_rng_lock = threading.Lock()


def is_transform(component: object) -> bool:
    return isinstance(component, nn.Sequential) or _is_torchvision(component)


def _is_torchvision(component: object) -> bool:
    return any(base.__module__.startswith("torchvision.") for base in type(component).__mro__)


def _get_type_name(value: object) -> str:
    return type(value).__name__


class TorchvisionTransforms(ImageAugmentation):
    """An augmentation that applies torchvision transforms and converts their output back to uint8 pixels.

    The Engine normalizes training and validation images itself, so any `Normalize` is inverted at the end.
    """

    draws_globally = True

    def __init__(self, transforms: Sequence[Any]) -> None:
        self._transforms = [*_flatten_transforms(transforms)]
        self._normalizations = [
            transform for transform in self._transforms if _get_type_name(transform) == "Normalize"
        ]
        has_pil_conversion = bool(self._transforms) and _get_type_name(self._transforms[0]) == "ToPILImage"
        self._requires_pil = not has_pil_conversion and any(
            _get_type_name(transform) in _PIL_INPUT_TRANSFORMS or not _is_torchvision(transform)
            for transform in _walk_transforms(self._transforms)
        )
        self.resume_description = re.sub(r" at 0x\w+", "", repr(self._transforms))
        for name in map(_get_type_name, _walk_transforms(self._transforms)):
            if name in ("MixUp", "CutMix"):
                raise OptionError(
                    f"`augmentations`: {name} requires batches and labels; use the name "
                    f"{name.lower()!r} instead."
                )
            if name == "ImageClassification":
                raise OptionError(
                    f"The transforms of torchvision weights duplicate the Engine's preprocessing; got {name} "
                    "in `augmentations`. Remove them, or pass their size, mean and std to "
                    "Engine(preprocessing=...)."
                )
        for name in _DETERMINISTIC_TRANSFORMS.keys() & {*map(_get_type_name, self._transforms)}:
            warnings.warn(
                f"{name} is applied only in training, not in validation or prediction. For all images, use "
                f"Engine(preprocessing=Preprocessing(..., {_DETERMINISTIC_TRANSFORMS[name]})).",
                VisionkitWarning,
                stacklevel=4,
            )

    def validate_normalization(self, preprocessing: Preprocessing) -> None:
        expected_stats = np.array(preprocessing.statistics())
        for normalization in self._normalizations:
            actual_stats = _get_mean_and_std(normalization).numpy()[..., 0, 0]
            if actual_stats.shape[1] not in (1, expected_stats.shape[1]) or not np.allclose(
                actual_stats, expected_stats, atol=1e-3
            ):
                mean, std = (tuple(row) for row in actual_stats.astype(float).round(4).tolist())
                raise OptionError(
                    f"Normalize has mean {mean} and std {std}, but the model's preprocessing uses "
                    f"{preprocessing.mean} and {preprocessing.std}, also in validation and prediction. "
                    f"Remove it, or pass preprocessing=Preprocessing({preprocessing.size}, "
                    f"{preprocessing.channels}, mean={mean}, std={std})."
                )

    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        channels = image.shape[2]
        transformed_image: Any
        if self._requires_pil and channels in (1, 3):
            transformed_image = Image.fromarray(image[..., 0] if channels == 1 else image)
        else:
            transformed_image = _to_tensor(image)
        with _global_rng_lock:
            seed_globals(int(rng.integers(2**32)))
            for transform in self._transforms:
                transformed_image = _apply_transform(transform, transformed_image)
        pixels = self._to_pixels(_to_tensor(transformed_image))
        if pixels.shape != image.shape:
            raise OptionError(
                f"The transforms must return the model's input shape {image.shape}; got {pixels.shape}. "
                "Crop to that size, or build the model with another `image_size`."
            )
        return pixels

    def _to_pixels(self, values: Tensor) -> np.ndarray:
        if values.dtype != torch.uint8:
            for mean, std in map(_get_mean_and_std, self._normalizations):
                values = values * std + mean
            if ((values - 0.5).abs() > 0.55).float().mean() > 0.5:
                raise OptionError(
                    f"The transforms return values outside [0, 1]; got [{values.min():.3g}, "
                    f"{values.max():.3g}]. Scale only with Normalize or the Engine's preprocessing, and pass "
                    "scale=True to ToDtype."
                )
            values = values.mul(255).round().clamp(0, 255).byte()
        return values.permute(1, 2, 0).numpy()


def _apply_transform(transform: Any, image: Any) -> Any:
    name = _get_type_name(transform)
    if name in ("ToTensor", "Normalize"):  # also accept an `image` that is already a uint8 tensor
        image = _to_tensor(image)
        image = image if image.is_floating_point() else image / 255
        if name == "ToTensor":
            return image
    try:
        return transform(image)
    except (TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise OptionError(f"The transform {name} failed on a {_get_type_name(image)}: {error}") from error


def _to_tensor(value: Any) -> Tensor:
    """Convert an image to a tensor of shape (channels, height, width)."""
    if isinstance(value, Image.Image | np.ndarray):
        return torch.from_numpy(np.atleast_3d(np.array(value))).permute(2, 0, 1)
    if not isinstance(value, Tensor) or value.ndim != 3:
        raise OptionError(f"A transform must return a single image; got a {_get_type_name(value)}.")
    return value.as_subclass(Tensor)


def _get_mean_and_std(norm: Any) -> Tensor:
    """Return the mean and std of a `Normalize`, with shape (2, channels, 1, 1)."""
    rows = (torch.as_tensor(values, dtype=torch.float32).view(-1, 1, 1) for values in (norm.mean, norm.std))
    return torch.stack(torch.broadcast_tensors(*rows))


def _flatten_transforms(transforms: Any) -> Iterator[Any]:
    for transform in transforms:
        if isinstance(transform, nn.Sequential) or _get_type_name(transform) == "Compose":
            yield from _flatten_transforms(getattr(transform, "transforms", transform))
        else:
            yield transform


def _walk_transforms(transforms: Any) -> Iterator[Any]:
    """Yield all transforms, including those nested in containers such as `RandomApply`."""
    for transform in _flatten_transforms(transforms):
        yield transform
        yield from _walk_transforms(getattr(transform, "transforms", ()))
