"""Construction of a run's image index from a dataset."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from visionkit.datasets.partition import EXCLUDED_SPLIT
from visionkit.runs import ImageIndex, RunImage
from visionkit.runs.image_index import drop_generated_name

if TYPE_CHECKING:
    from visionkit.datasets.dataset import ImageDataset


def build_image_index(dataset: ImageDataset, split_names: np.ndarray | None = None) -> ImageIndex:
    """Index the images not excluded by the (num_images,) `split_names` (default: `dataset.partition`)."""
    image_fields = zip(
        dataset.paths,
        dataset.label_texts,
        (dataset.partition.split_names if split_names is None else split_names).tolist(),
        dataset.store.content_hashes,
        dataset.store.perceptual_hashes,
        map(drop_generated_name, dataset.user_groups or [None] * len(dataset)),
        dataset.groups.tolist(),
        ({**row, **dataset.get_inferred_group_column(index)} for index, row in enumerate(dataset.columns)),
        strict=True,
    )
    images = [image for image in map(RunImage._make, image_fields) if image.split != EXCLUDED_SPLIT]
    return ImageIndex(images, dataset.grouping, task=dataset.task.name)
