"""The head that `train --model RUN --finetune` starts from."""

import dataclasses
from pathlib import Path

from visionkit.datasets import ImageDataset
from visionkit.datasets.intensity_windows import resolve_auto_window
from visionkit.errors import OptionError
from visionkit.pipeline.crossfit.fitting import crossfit_head
from visionkit.pipeline.job import TrainingJob
from visionkit.recipes.loader import read_recipe
from visionkit.recipes.schema import BackboneConfig, Recipe
from visionkit.runs import RunDirectory, RunFile
from visionkit.utils import progress
from visionkit.utils.formatting import format_list


def match_parent_head(recipe: Recipe, dataset: ImageDataset) -> Recipe:
    """Return `recipe` with `backbone.classes` set if fine-tuning can start from the parent run's head."""
    if not (recipe.finetune and recipe.backbone):
        return recipe
    run_directory = RunDirectory(Path(recipe.backbone.run).expanduser())
    model_card = run_directory.read_model_card()
    if set(model_card.classes) != set(dataset.classes) or model_card.task.name != dataset.task.name:
        mismatch = (
            f"{run_directory} has the classes {format_list(model_card.classes)} (task "
            f"{model_card.task.name}), and the data has {format_list(dataset.classes)} (task "
            f"{dataset.task.name})"
        )
        if recipe.backbone.classes:
            raise OptionError(
                f"In the recipe, backbone.classes keeps the parent run's head, but {mismatch}. "
                "Pass --model RUN --finetune instead of this recipe."
            )
        progress.log_message(f"A new head is fitted: {mismatch}.")
        return recipe
    model_config = recipe.model
    head_kind = model_card.architecture and model_card.architecture.options.get("head")
    if head_kind and "head" not in model_config.options:
        model_config = model_config.replace_fields(head=head_kind)
    return recipe.replace_fields(
        model=model_config, backbone=recipe.backbone.replace_fields(classes=[*dataset.classes])
    )


def match_label_scale(recipe: Recipe, dataset: ImageDataset) -> ImageDataset:
    """Return `dataset` with the label scale of its training split, or of the parent run's kept head."""
    if not (recipe.backbone and recipe.keeps_parent_head):
        return dataset.fit_label_scale()
    model_card = RunDirectory(Path(recipe.backbone.run).expanduser()).read_model_card()
    return dataset.with_classes(dataset.classes, model_card.task)


def read_refit_recipe(recipe: Recipe) -> Recipe | None:
    """Return the parent run's recipe if `recipe` keeps its head and that head was cross-fitted."""
    return _read_crossfit_recipe(recipe.backbone) if recipe.backbone and recipe.keeps_parent_head else None


def prevent_leaky_crossfit(recipe: Recipe) -> Recipe:
    """Return `recipe`, whose data has images of its parent run, with `crossfit` off if that would leak.

    Cross-fitting would score and calibrate on images whose labels have trained the parent run's backbone.
    """
    if recipe.backbone is None:
        return recipe
    if (parent_recipe := _read_crossfit_recipe(recipe.backbone)) and has_untrained_backbone(parent_recipe):
        return recipe
    if recipe.crossfit:
        progress.log_message(
            f"Warning: the backbone of {recipe.backbone.run} may have been trained on some of these images, "
            "so with crossfit=true the cross-validated scores and confidences may be too high."
        )
        return recipe
    return recipe.replace_fields(crossfit=False)


def _read_crossfit_recipe(backbone: BackboneConfig) -> Recipe | None:
    run_directory = RunDirectory(Path(backbone.run).expanduser())
    if not run_directory.has_file(RunFile.RECIPE):
        return None
    parent_recipe = read_recipe(run_directory / RunFile.RECIPE)
    return parent_recipe if parent_recipe.crossfit else None


def has_untrained_backbone(parent_recipe: Recipe) -> bool:
    """Return whether the frozen backbone of a cross-fitted run is independent of the user's labels."""
    is_initialized = parent_recipe.backbone is not None or "weights" in parent_recipe.model.options
    return not (is_initialized or parent_recipe.finetuned_members)


def refit_parent_head(job: TrainingJob, parent_recipe: Recipe) -> None:
    """Cross-fit the head of `job.model` again, on the training split only."""
    job.data.require_trainable()
    progress.log_message("The parent run's head was fitted on validation images: refitting it without them.")
    preprocessing = resolve_auto_window(job.preprocessing, job.data)
    with progress.enable_output(False):
        crossfit_head(dataclasses.replace(job, recipe=parent_recipe, preprocessing=preprocessing))
