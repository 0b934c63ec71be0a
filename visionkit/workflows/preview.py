"""The `preview` workflow: figures of dataset samples and their augmentations."""

import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from visionkit import plots
from visionkit.augmentations import Augmentation, BatchAugmentation, ImageAugmentation
from visionkit.datasets import open_data
from visionkit.datasets.intensity_windows import resolve_auto_window
from visionkit.errors import DataError, OptionError
from visionkit.images import visible
from visionkit.recipes import components, loader
from visionkit.recipes.loader import RecipeLike
from visionkit.recipes.overrides import drop_none_values
from visionkit.report.selection import select_sample_paths
from visionkit.tasks.label_parsing import LABEL_SEPARATOR

_ROW_COUNT = 5
_VARIANT_COUNT = 5


def create_preview(
    data: Any,
    *,
    recipe: RecipeLike | None = None,
    settings: Mapping[str, Any] | None = None,
    root: str | os.PathLike[str] | None = None,
) -> Figure:
    """Draw a labelled grid of samples or, with a recipe, images next to their augmented versions."""
    config = loader.read_recipe(recipe or {}, settings)
    dataset = open_data(data, **config.data | drop_none_values(root=root))
    overrides = config.preprocessing.model_dump(exclude_defaults=True)
    label_by_key = {str(index): text for index, text in enumerate(dataset.label_texts)}
    decode_errors: dict[str, str] = {}
    sample_keys = select_sample_paths(label_by_key)
    indices = np.array(sample_keys, int)
    preprocessing = resolve_auto_window(
        dataclasses.replace(dataset.store.audit_preprocessing, **overrides), dataset, indices
    )
    images = dataset.store.decode_images(indices, preprocessing, decode_errors)
    images = images[[key not in decode_errors for key in sample_keys]]
    labels = [label_by_key[key] for key in sample_keys if key not in decode_errors]
    if not labels:
        raise DataError(
            f"The {len(sample_keys)} sampled images of `data` cannot be read: {decode_errors[sample_keys[0]]}"
        )
    if recipe is None and not config.augmentations:
        return plots.sample_grid(visible(images), labels)
    augmentation_configs = config.get_stage_setting(config.allocate_epochs()[-1][0], "augmentations")
    augmentations = [components.build_component("augmentation", entry) for entry in augmentation_configs]
    if not augmentations:
        raise OptionError(
            f"`recipe` has no augmentations; got {recipe!r:.80}. For `auto`, pass the recipe.toml of a run."
        )
    step = math.ceil(len(images) / _ROW_COUNT)
    rng = np.random.default_rng(config.seed)
    images = images[::step]
    labels = labels[::step]
    variants = [_apply_augmentations(images, labels, augmentations, rng) for _ in range(_VARIANT_COUNT)]
    return plots.augmentation_preview(visible(images), visible(np.stack(variants, axis=1)))


def _apply_augmentations(
    images: np.ndarray, labels: list[str], augmentations: list[Augmentation], rng: np.random.Generator
) -> np.ndarray:
    """Return an augmented copy of the (num_images, height, width, channels) `images`."""
    for transform in (item for item in augmentations if isinstance(item, ImageAugmentation)):
        classes = transform.classes
        augmented_images = []
        for image, label in zip(images, labels, strict=True):
            is_applicable = classes is None or not {label, *label.split(LABEL_SEPARATOR)}.isdisjoint(classes)
            augmented_images.append(transform(image, rng) if is_applicable else image)
        images = np.stack(augmented_images)
    # Batch augmentations require normalised images.
    batch = (torch.from_numpy(images).permute(0, 3, 1, 2) - 115.0) / 58
    targets = torch.eye(len(images))
    for batch_transform in (item for item in augmentations if isinstance(item, BatchAugmentation)):
        batch, targets = batch_transform(batch, targets, rng)
    return (batch * 58 + 115).round().clamp(0, 255).byte().permute(0, 2, 3, 1).numpy()
