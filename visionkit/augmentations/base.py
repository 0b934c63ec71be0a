"""Augmentation base classes. All randomness comes from the `rng` argument, so that resuming is exact."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from visionkit.errors import OptionError


class ImageAugmentation(ABC):
    """The base class of per-image augmentations, which may be called from multiple threads concurrently.

    Attributes:
        classes: The names of the classes to augment, or None for all classes.
        draws_globally: Whether it seeds and uses the global RNGs, and so must not run during a training step.
    """

    classes: Sequence[str] | None = None
    draws_globally: bool = False

    @abstractmethod
    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return an augmented uint8 image of shape (height, width, channels) without modifying `image`."""


class BatchAugmentation(ABC):
    """The base class of per-batch augmentations, which run on the device."""

    @abstractmethod
    def __call__(self, images: Tensor, targets: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Return augmented `images` and `targets` with unchanged shapes.

        `images` are normalized, of shape (batch_size, channels, height, width). `targets` are probabilities
        of shape (batch_size, num_classes); multi-label targets need not sum to 1, and are NaN if unknown.
        """


Augmentation = ImageAugmentation | BatchAugmentation


def validate_probability(p: float) -> float:
    if not 0 <= p <= 1:
        raise OptionError(f"`p` must be a probability in [0, 1]; got {p}.")
    return p
