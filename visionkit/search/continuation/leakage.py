"""Exclusion of a parent run's images from the held-out splits of a run that starts from its weights."""

from pathlib import Path

import numpy as np

from visionkit.datasets import ImageDataset
from visionkit.errors import OptionError
from visionkit.provenance import compute_leakage_levels, find_run_images
from visionkit.recipes.schema import Recipe
from visionkit.runs import RunDirectory, RunFile, RunImage
from visionkit.runs.training_hashes import TrainingHashes
from visionkit.utils import progress


def exclude_leaked_images(
    dataset: ImageDataset, recipe: Recipe, *, is_refit_sufficient: bool
) -> tuple[ImageDataset, list[RunImage], np.ndarray]:
    """Move a parent run's training and validation images out of the held-out splits.

    Return the dataset, the parent's training and validation images, and the (num_images,) leakage mask.
    `is_refit_sufficient` means that refitting the head removes all leakage into the validation split.
    """
    weights_path = Path(str(recipe.model.options.get("weights"))).expanduser()
    run = RunDirectory(Path(recipe.backbone.run).expanduser() if recipe.backbone else weights_path.parent)
    if not ((recipe.backbone or weights_path.name == RunFile.WEIGHTS) and run.has_file(RunFile.MODEL_CARD)):
        return dataset, [], np.zeros(len(dataset), bool)
    image_index = find_run_images(run, fallback_data=dataset, allow_download=False).image_index
    if not image_index.images:
        progress.log_message(f"Warning: {run} does not record its images, so leakage may inflate the scores.")
    is_leaked = compute_leakage_levels(dataset, TrainingHashes.from_index(image_index)) > 0
    split_names = dataset.partition.split_names.copy()
    if recipe.folds:
        require_no_leakage(is_leaked, "folds")
    warnings = []
    for split, name in (("test", "test"), ("val", "validation")):
        mask = is_leaked & (split_names == split)
        if not mask.any():
            continue
        # The test split may be emptied, but epoch selection and calibration need enough validation images.
        if split == "test" or 2 * mask.sum() <= (split_names == split).sum():
            split_names[mask] = "train"
            outcome = "they are moved to the training split"
        elif is_refit_sufficient:
            continue
        else:
            outcome = "the validation scores and confidences may be too high"
        warnings.append(f"{mask.sum():,} of the {name} images were used to fit {run}, so {outcome}.")
    if warnings:
        dataset = dataset.resplit(split_names, val=0.0, test=0.0)
        dataset.warnings = [*dataset.warnings, *warnings]
    return dataset, image_index.train_val_images, is_leaked


def require_no_leakage(is_leaked: np.ndarray, method: str, hint: str = "") -> None:
    if leaked_count := int(is_leaked.sum()):
        raise OptionError(
            f"{leaked_count:,} images were used to fit the parent run, so {method} cannot score them.{hint}"
        )
