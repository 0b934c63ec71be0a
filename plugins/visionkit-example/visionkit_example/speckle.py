"""An example per-image augmentation."""

from dataclasses import dataclass

import numpy as np
from visionkit.augmentations import ImageAugmentation
from visionkit.errors import OptionError


@dataclass
class Speckle(ImageAugmentation):
    """Apply multiplicative Gaussian noise, as in an ultrasound image.

    Args:
        strength: The standard deviation of the factor by which each pixel is multiplied.
        p: The probability of applying the augmentation to an image.
    """

    strength: float = 0.1
    p: float = 0.5

    def __post_init__(self) -> None:
        if self.strength < 0:
            raise OptionError(f"`strength` must be >= 0; got {self.strength}.")
        if not 0 <= self.p <= 1:
            raise OptionError(f"`p` must be between 0 and 1; got {self.p}.")

    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        # Use only `rng` for randomness, so that a resumed run is identical to an uninterrupted one.
        if rng.random() >= self.p:
            return image
        # All channels share one factor, so that a greyscale image stays greyscale.
        factors = rng.normal(1, self.strength, (*image.shape[:2], 1))
        return np.rint(image * factors).clip(0, 255).astype(np.uint8)
