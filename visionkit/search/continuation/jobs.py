"""The job of a child run: its validation split and the oversampling of corrections."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import nn

from visionkit.datasets import ImageDataset
from visionkit.pipeline.crossfit.fitting import crossfit_head
from visionkit.pipeline.job import TrainingJob
from visionkit.provenance import ImageSearchResult
from visionkit.provenance.parent_run import ParentRun
from visionkit.recipes.schema import Recipe
from visionkit.utils import progress

# Target fraction of corrected images per pass. Without oversampling, a few corrections have no effect.
_CORRECTION_FRACTION = 0.15
_MAX_REPEAT_COUNT = 30


def compute_repeat_counts(dataset: ImageDataset, corrections: Iterable[str]) -> np.ndarray:
    """Return the (num_images,) oversampling counts per pass. `corrections` are content hashes."""
    correction_hashes = set(corrections)
    train_indices = dataset.splits["train"]
    indices = [i for i in train_indices.tolist() if dataset.store.content_hashes[i] in correction_hashes]
    repeat_counts = np.ones(len(dataset), np.int64)
    repeat_count = round(_CORRECTION_FRACTION * len(train_indices) / max(len(indices), 1))
    repeat_counts[indices] = np.clip(repeat_count, 1, _MAX_REPEAT_COUNT)
    return repeat_counts


def ensure_validation_split(
    parent: ParentRun,
    dataset: ImageDataset,
    model: nn.Module,
    device: torch.device,
    train_hashes: Iterable[str],
) -> ImageDataset:
    """If `parent` was cross-fitted, add a validation split and refit the head of `model` without it.

    The groups of the images whose content hashes are in `train_hashes` stay in the training split.
    """
    if not parent.recipe.crossfit:
        return dataset
    if parent.recipe.has_validation_split:  # fine-tuned members have seen the images of any other split
        with progress.enable_output(False):
            crossfit_head(TrainingJob(parent.recipe, dataset, model, parent.preprocessing, device))
        return dataset
    with progress.enable_output(False):
        splits = dataset.partition.split_names.copy()
        resplit_data = dataset.resplit(
            np.where(splits == "val", "train", splits), val=parent.recipe.split.val
        )
        train_mask = np.isin(
            dataset.groups, dataset.groups[np.isin(dataset.store.content_hashes, [*train_hashes])]
        )
        splits[(resplit_data.partition.split_names == "val") & ~train_mask] = "val"
        dataset = dataset.resplit(splits)
        dataset.require_trainable()
        crossfit_head(TrainingJob(parent.recipe, dataset, model, parent.preprocessing, device))
    return dataset


def build_child_job(
    parent: ParentRun,
    recipe: Recipe,
    dataset: ImageDataset,
    model: nn.Module,
    search_result: ImageSearchResult,
    device: torch.device,
) -> TrainingJob:
    assert recipe.start is not None
    return TrainingJob(
        recipe,
        dataset,
        model,
        parent.preprocessing,
        device,
        is_warm_start=True,
        repeat_counts=compute_repeat_counts(dataset, recipe.start.corrections),
        parent_run_images=search_result.image_index.train_val_images,
    )
