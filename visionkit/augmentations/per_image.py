"""Per-image augmentations, implemented with albumentations."""

import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from visionkit.augmentations.base import ImageAugmentation, validate_probability
from visionkit.errors import OptionError, format_suggestion
from visionkit.registry import build, register

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # disables the network version check at import

import albumentations
import cv2

BorderMode = Literal["black", "nearest", "reflect"]
_BORDER_MODES = {
    "black": cv2.BORDER_CONSTANT,
    "nearest": cv2.BORDER_REPLICATE,
    "reflect": cv2.BORDER_REFLECT_101,
}


class _AlbumentationsAdapter(ImageAugmentation):
    def __init__(self, transform: str, **options: Any) -> None:
        self._transform_name = transform
        self._options = options
        self._thread_local = threading.local()
        try:
            self._get_thread_transform()
        except (ValueError, TypeError) as error:
            raise OptionError(f"Invalid options for {transform}: {error}") from error

    def _get_thread_transform(self) -> Any:
        # Each transform has its own RNG, so threads cannot share an instance.
        if not hasattr(self._thread_local, "transform"):
            transform_class = getattr(albumentations, self._transform_name)
            self._thread_local.transform = transform_class(**self._options, strict=True)
        return self._thread_local.transform

    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        transform = self._get_thread_transform()
        transform.set_random_seed(int(rng.integers(2**63)))
        output_image = transform(image=image)["image"]
        return output_image.reshape(*output_image.shape[:2], -1)  # OpenCV drops a channel axis of size 1


def _get_border_mode(border: str) -> int:
    if border not in _BORDER_MODES:
        raise OptionError(f"`border` must be one of {', '.join(_BORDER_MODES)}; got {border!r}.")
    return _BORDER_MODES[border]


@register("augmentation", "horizontal_flip")
def create_horizontal_flip(p: float = 0.5) -> ImageAugmentation:
    """Flip an image horizontally."""
    return _AlbumentationsAdapter("HorizontalFlip", p=p)


@register("augmentation", "vertical_flip")
def create_vertical_flip(p: float = 0.5) -> ImageAugmentation:
    """Flip an image vertically."""
    return _AlbumentationsAdapter("VerticalFlip", p=p)


@register("augmentation", "rotate")
def create_rotation(degrees: float = 15.0, border: BorderMode = "black", p: float = 1.0) -> ImageAugmentation:
    """Rotate an image by up to `degrees` in either direction."""
    return create_affine_transform(rotate=degrees, shift=0.0, zoom=0.0, border=border, p=p)


@register("augmentation", "affine")
def create_affine_transform(
    rotate: float = 15.0,
    shift: float = 0.1,
    shear: float = 0.0,
    zoom: float = 0.1,
    border: BorderMode = "reflect",
    p: float = 1.0,
) -> ImageAugmentation:
    """Rotate, shift, shear and zoom in one resampling.

    Each parameter is sampled uniformly within ± its limit: degrees for `rotate` and `shear`, and a
    fraction of the image size for `shift` and `zoom`.
    """
    return _AlbumentationsAdapter(
        "Affine",
        rotate=(-rotate, rotate),
        translate_percent={"x": (-shift, shift), "y": (-shift, shift)},
        shear=(-shear, shear),
        scale=(1 - zoom, 1 + zoom),
        border_mode=_get_border_mode(border),
        p=p,
    )


@register("augmentation", "color_jitter")
def create_color_jitter(
    brightness: float = 0.2, contrast: float = 0.2, saturation: float = 0.2, hue: float = 0.1, p: float = 1.0
) -> ImageAugmentation:
    """Jitter brightness, contrast, saturation and hue.

    Args:
        brightness: The maximum deviation of the brightness factor from 1.
        contrast: The maximum deviation of the contrast factor from 1.
        saturation: The maximum deviation of the saturation factor from 1.
        hue: The maximum hue shift in either direction, as a fraction of the hue circle; at most 0.5.
    """
    return _AlbumentationsAdapter(
        "ColorJitter", brightness=brightness, contrast=contrast, saturation=saturation, hue=hue, p=p
    )


@register("augmentation", "elastic")
def create_elastic_transform(
    alpha: float = 120.0, sigma: float = 8.0, border: BorderMode = "reflect", p: float = 0.5
) -> ImageAugmentation:
    """Apply an elastic deformation, like that of soft tissue. The defaults suit 224 px images.

    Args:
        alpha: The scale factor of the random displacement field.
        sigma: The standard deviation of the Gaussian blur that smooths the field, in pixels.
    """
    return _AlbumentationsAdapter(
        "ElasticTransform", alpha=alpha, sigma=sigma, border_mode=_get_border_mode(border), p=p
    )


@register("augmentation", "albumentations/")
def create_albumentations_transform(transform: str, /, **options: Any) -> ImageAugmentation:
    """Create any albumentations transform that preserves the image size, with its `options`."""
    transform_names = [
        name
        for name, member in vars(albumentations).items()
        if isinstance(member, type) and issubclass(member, albumentations.BasicTransform)
    ]
    if transform not in transform_names:
        hint = format_suggestion(transform, transform_names)
        raise OptionError(f"Unknown albumentations transform {transform!r}.{hint}")
    return _AlbumentationsAdapter(transform, **options)


@register("augmentation", "sometimes")
class RandomApply(ImageAugmentation):
    """Apply a list of per-image augmentations with a probability, optionally only to some classes.

    Args:
        augmentations: Augmentation instances, or mappings with a `name` and options.
        p: The probability of applying the entire list to an image.
        classes: The names of the classes to augment, or None for all classes.
    """

    def __init__(
        self,
        augmentations: Sequence[Mapping[str, Any] | ImageAugmentation] = ({"name": "horizontal_flip"},),
        p: float = 0.5,
        classes: Sequence[str] | None = None,
    ) -> None:
        self.p = validate_probability(p)
        self.classes = classes
        self.augmentations = [_build_augmentation(spec) for spec in augmentations]

    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if rng.random() < self.p:
            for augmentation in self.augmentations:
                image = augmentation(image, rng)
        return image


def _build_augmentation(spec: Mapping[str, Any] | ImageAugmentation) -> ImageAugmentation:
    augmentation: object = spec
    if isinstance(spec, Mapping):
        options = {key: value for key, value in spec.items() if key != "name"}
        augmentation = build("augmentation", spec.get("name", ""), **options)
    if not isinstance(augmentation, ImageAugmentation) or augmentation.classes is not None:
        raise OptionError(f"'sometimes' requires per-image augmentations without `classes`; got {spec}.")
    return augmentation
