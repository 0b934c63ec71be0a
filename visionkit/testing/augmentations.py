"""Conformance checks for per-image and per-batch augmentations."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from visionkit.augmentations import Augmentation, BatchAugmentation, ImageAugmentation
from visionkit.testing.contract import ComponentUnderTest, describe_value, require_condition, use_fixed_seed

# Enough seeds to trigger an augmentation that has a low probability.
_SEEDS = range(24)
_IMAGE_SHAPE = (40, 32)
_DETERMINISM_CLAUSE = "use only the `rng` argument for randomness, so that resuming is exact"
_DETERMINISM_ERROR = "The same seed produced different results."
_NO_MUTATION_CLAUSE = "leave its input unchanged"


@use_fixed_seed()
def check_augmentation(augmentation: Any, /, **options: Any) -> None:
    """Check that an augmentation preserves shapes and dtypes, does not modify its input and is reproducible.

    It is tested on non-square color and grayscale images, and on batch sizes 1 and 5.

    Args:
        augmentation: A registered name, a factory or an instance.
        **options: The factory's options.
    """
    subject = ComponentUnderTest("augmentation", augmentation, options)
    instance = subject.create_typed_instance(Augmentation, "an ImageAugmentation or a BatchAugmentation")
    for channels in (3, 1):
        if isinstance(instance, ImageAugmentation):
            _check_image_augmentation(subject, instance, channels)
        else:
            for batch_size in (5, 1):
                _check_batch_augmentation(subject, instance, batch_size, channels)


def _check_image_augmentation(
    subject: ComponentUnderTest, augmentation: ImageAugmentation, channels: int
) -> None:
    image = np.random.default_rng(0).integers(0, 256, (*_IMAGE_SHAPE, channels), np.uint8)

    def augment_with_seed(seed: int) -> np.ndarray:
        input_image = image.copy()
        augmented_image = augmentation(input_image, np.random.default_rng(seed))
        with subject.check_clause(_NO_MUTATION_CLAUSE):
            require_condition(np.array_equal(input_image, image), "Modify a copy instead.")
        return augmented_image

    with subject.check_clause(f"return {describe_value(image)}, matching its input"):
        results = [*map(augment_with_seed, _SEEDS)]
        for description in map(describe_value, results):
            require_condition(description == describe_value(image), f"Got {description}.")
    with subject.check_clause(_DETERMINISM_CLAUSE):
        require_condition(np.array_equal(results, [*map(augment_with_seed, _SEEDS)]), _DETERMINISM_ERROR)
    with subject.check_clause("be thread-safe"), ThreadPoolExecutor(4) as pool:
        threaded_results = list(pool.map(augment_with_seed, _SEEDS))
        require_condition(np.array_equal(results, threaded_results), "Do not store random values on `self`.")


def _check_batch_augmentation(
    subject: ComponentUnderTest, augmentation: BatchAugmentation, batch_size: int, channels: int
) -> None:
    images = torch.randn(batch_size, channels, *_IMAGE_SHAPE)
    targets = torch.eye(3)[torch.arange(batch_size) % 3]

    def augment_with_seed(seed: int) -> tuple[Tensor, Tensor]:
        inputs = images.clone(), targets.clone()
        result = augmentation(*inputs, np.random.default_rng(seed))
        with subject.check_clause(_NO_MUTATION_CLAUSE):
            require_condition(inputs[0].equal(images) and inputs[1].equal(targets), "Modify a copy instead.")
        return result

    with subject.check_clause(f"preserve the shapes and dtypes of its inputs, for {describe_value(images)}"):
        augmented_batches = [*map(augment_with_seed, _SEEDS)]
        for result in augmented_batches:
            require_condition(isinstance(result, tuple | list), f"Got {describe_value(result)}, not a pair.")
            for output, original_tensor in zip(result, (images, targets), strict=True):
                description = describe_value(output)
                require_condition(description == describe_value(original_tensor), f"Got {description}.")
                require_condition(output.isfinite().all(), "Some values are NaN or infinite.")
    with subject.check_clause("return targets that are probabilities"):
        for _, new_targets in augmented_batches:
            is_normalized = torch.allclose(new_targets.sum(1), torch.ones(batch_size), atol=1e-4)
            require_condition(is_normalized and (new_targets >= 0).all(), f"Got {new_targets.tolist()}.")
    with subject.check_clause(_DETERMINISM_CLAUSE):
        for seed, result in zip(_SEEDS, augmented_batches, strict=True):
            is_equal = all(map(torch.equal, result, augment_with_seed(seed), strict=True))
            require_condition(is_equal, _DETERMINISM_ERROR)
