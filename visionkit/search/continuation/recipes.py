"""The recipe of a child run, and the command that reproduces it."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from visionkit.models import Classifier
from visionkit.provenance.parent_run import ParentRun
from visionkit.recipes import components
from visionkit.recipes.loader import read_recipe
from visionkit.recipes.overrides import drop_none_values, has_only_trackers
from visionkit.recipes.schema import NestedDict, ParentRunConfig, Recipe, StageConfig, create_config
from visionkit.recipes.training_settings import SettingEffect, list_settings
from visionkit.runs import RunDirectory
from visionkit.search.transfer import get_finetuning_batch_size
from visionkit.utils.shell import format_shell_command

# Multiplier of the parent's learning rate, because trained weights need smaller updates.
_LEARNING_RATE_FACTOR = 0.3
_FINETUNING_LEARNING_RATE = 1e-4
_FROM_SCRATCH_LEARNING_RATE = 1e-3
_EPOCHS = 3
_MIN_STEPS = 100
FINETUNING_STAGE_NAME = "carry on"


def collect_overrides(epochs: int | None, lr: float | None, settings: Mapping[str, Any] | None) -> NestedDict:
    return drop_none_values(epochs=epochs, **{"optimizer.lr": lr}) | dict(settings or {})


def format_repeat_command(
    arguments: Sequence[object], output_directory: RunDirectory, overrides: NestedDict, **options: Any
) -> str:
    """Return the command that reproduces the run, omitting options that are None or in-memory data."""
    for name, value in options.items():
        if isinstance(value, str | float | os.PathLike):
            arguments = [*arguments, f"--{name.replace('_', '-')}", value]
    for key, value in overrides.items():
        arguments = [*arguments, "--set", f"{key}={json.dumps(value, default=str)}"]
    return format_shell_command(["visionkit", *arguments, "--out", f"{output_directory}-again"])


def build_finetuning_recipe(
    parent: ParentRun, model: nn.Module, image_count: int, freeze: bool | int
) -> Recipe:
    """Return a recipe for brief fine-tuning on `image_count` images at a reduced learning rate."""
    is_head_only = parent.recipe.crossfit or (isinstance(model, Classifier) and model.backbone_frozen)
    # Hyperparameters for a head on frozen features do not apply to the backbone.
    stage = StageConfig(name="") if is_head_only else parent.stage
    batch_size, augmentations, optimizer = (
        parent.recipe.get_stage_setting(stage, key) for key in ("batch_size", "augmentations", "optimizer")
    )
    batch_size = min(batch_size, get_finetuning_batch_size(image_count)) if is_head_only else batch_size
    if is_head_only or "lr" not in optimizer.options:
        is_pretrained = "pretrained" in parent.recipe.model.options
        optimizer = create_config(
            "adamw", lr=_FINETUNING_LEARNING_RATE if is_pretrained else _FROM_SCRATCH_LEARNING_RATE
        )
    elif stage.name != FINETUNING_STAGE_NAME:  # else each child run would reduce `lr` again
        optimizer = optimizer.replace_fields(lr=float(f"{optimizer.lr * _LEARNING_RATE_FACTOR:.3g}"))
    passes = math.ceil(_MIN_STEPS * batch_size / (image_count * _EPOCHS))
    stage = StageConfig(
        name=FINETUNING_STAGE_NAME, passes=passes, freeze=freeze if isinstance(model, Classifier) else None
    )
    return parent.recipe.replace_fields(
        crossfit=False,
        epochs=_EPOCHS,
        batch_size=batch_size,
        augmentations=augmentations,
        optimizer=optimizer,
        stages=[stage],
    )


def should_crossfit(parent: ParentRun, *, ignore_overrides: bool) -> bool:
    """Return whether to cross-fit the head again. Overrides of training settings require stages instead."""
    if parent.replay_recipe:
        return parent.replay_recipe.crossfit
    training_keys = {key.split(".")[0] for key in parent.overrides} - set(
        list_settings(SettingEffect.KEEP_CROSSFIT)
    )
    if has_only_trackers(parent.overrides.get("callbacks")):
        training_keys.remove("callbacks")
    return parent.recipe.crossfit and (ignore_overrides or not training_keys)


def build_child_recipe(
    parent: ParentRun,
    base_recipe: Recipe,
    corrections: list[str],
    old_data: Any = None,
    **parent_options: Any,
) -> Recipe:
    """Return `base_recipe` adapted to a child run of `parent`, with the user's overrides applied."""
    if parent.replay_recipe:
        return parent.replay_recipe
    path = os.path.abspath(Path(old_data).expanduser()) if isinstance(old_data, str | os.PathLike) else None
    clip_configs = [config for config in base_recipe.callbacks if config.name == "gradient_clipping"]
    recipe = base_recipe.replace_fields(
        loss=parent.recipe.get_stage_setting(parent.stage, "loss"),
        callbacks=[create_config("cosine_lr", warmup=0.1), *clip_configs],
        # Keep the last epoch: an early one can have the best validation score but underfit the new data.
        checkpoint={"monitor": f"val_{parent.model_card.task.selection_metric}", "tolerance": 1.0},
        start=ParentRunConfig(
            run=str(parent.directory),
            checksum=parent.directory.compute_weights_checksum(),
            corrections=corrections,
            old_data=path,
            **parent_options,
        ),
        reasons=_list_omitted_training(parent.recipe),
    )
    excluded_keys = {"plan", "folds", "description", "finetune", "distillation"}
    excluded_keys |= {"unlabelled", "pseudo_labels"}
    excluded_keys |= {"candidates"} if recipe.crossfit else {"candidates", "candidate", "finetuned_members"}
    recipe = read_recipe(recipe.model_dump(exclude_none=True, exclude=excluded_keys), parent.overrides)
    components.validate_recipe(recipe)
    return recipe


def _list_omitted_training(parent_recipe: Recipe) -> list[str]:
    """Return a warning for each training signal of `parent_recipe` that a child run does not repeat."""
    warnings = []
    if parent_recipe.distillation:
        warnings.append(
            "Warning: the parent run is a student, but this run trains on the labels alone, which discards a "
            "distilled head. To keep the teacher's contribution, update the teacher and distill it again."
        )
    if parent_recipe.pseudo_labels:
        warnings.append(
            "Warning: the parent run used pseudo-labels, but this run trains on the labels alone. To use "
            "the unlabelled images again, run `visionkit train` with --unlabelled."
        )
    return warnings
