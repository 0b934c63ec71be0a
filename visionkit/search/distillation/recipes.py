"""The recipe of a student."""

import math
import os

from visionkit.errors import OptionError
from visionkit.losses.objective import create_objective
from visionkit.models.architectures.covariance import MAX_CHANNELS, compute_feature_width
from visionkit.pipeline.distillation import UNLABELLED_STAGE_NAME
from visionkit.provenance.parent_run import ParentRun
from visionkit.recipes import components
from visionkit.recipes.loader import read_recipe
from visionkit.recipes.schema import ExportConfig, NestedDict, Recipe, StageConfig, create_config
from visionkit.recipes.training_settings import SettingEffect, list_settings
from visionkit.runs import RunDirectory, RunFile
from visionkit.runs.resume import require_same_settings
from visionkit.search import from_scratch
from visionkit.search.candidate import SearchCandidate
from visionkit.search.export_limits import create_covariance_config
from visionkit.search.finetuning_candidates import COVARIANCE_MODEL, StagedCandidate
from visionkit.search.from_scratch import COMPACT_MODEL_NAME
from visionkit.search.recipe_builder import RecipeBuilder
from visionkit.tasks import ClassificationTask

INHERITED_KEYS = {"seed", "by", "data", "split", "operating_point", "review"}
_FIXED_KEYS = ("split", "data", "folds", "plan", "start", "candidates", "stages", "backbone")
_DEFAULT_MAX_SIZE_MB = 10.0
# With a larger head, which exports keep in float32, the default student needs int8 to fit in that size.
_MAX_FP16_HEAD_MB = 1.0
_HEAD_EPOCHS = 5
_HEAD_STEPS = 300


def resolve_student_recipe(teacher: ParentRun, overrides: NestedDict, run_directory: RunDirectory) -> Recipe:
    """Return the recipe to plan, or the stored recipe if the run in `run_directory` is resumed."""
    recipe = read_user_recipe(teacher, overrides)
    components.validate_recipe(recipe)
    if mixing_names := {"mixup", "cutmix"} & {str(config.name) for config in recipe.augmentations}:
        raise OptionError(
            f"`augmentations` of a student cannot include {min(mixing_names)}, because the teacher's outputs "
            "are computed for unmixed images. Remove it."
        )
    if not run_directory.has_file(RunFile.RECIPE):
        return recipe
    stored_recipe = read_recipe(run_directory / RunFile.RECIPE)
    settings = components.to_stored_dict(recipe)
    settings.pop("callbacks", None)  # the plan has added a schedule to them
    require_same_settings(run_directory, stored_recipe.dump_specified(), settings | {"plan": None})
    return stored_recipe


def read_user_recipe(teacher: ParentRun, overrides: NestedDict) -> Recipe:
    """Return the settings that a student inherits from `teacher`, with the user's `overrides` applied."""
    if fixed_keys := [key for key in overrides if key.split(".")[0] in _FIXED_KEYS]:
        raise OptionError(
            f"{fixed_keys[0]} cannot be set for a student; got {overrides[fixed_keys[0]]!r:.80}. Remove it."
        )
    settings = teacher.recipe.model_dump(include=INHERITED_KEYS, exclude_none=True)
    unlabelled = teacher.recipe.unlabelled
    if unlabelled is False or (unlabelled and os.path.isdir(unlabelled)):
        settings["unlabelled"] = unlabelled
    settings["preprocessing"] = teacher.recipe.preprocessing.model_dump(
        include={"clahe", "mask_blend", "window"}, exclude_defaults=True
    )
    settings["start"] = {
        "run": str(teacher.directory),
        "checksum": teacher.directory.compute_weights_checksum(),
    }
    # Test-time augmentation would double the student's latency.
    return read_recipe(settings | {"plan": "small", "mirror_average": False, "distillation": {}}, overrides)


def plan_student(builder: RecipeBuilder, unlabelled_count: int, *, uses_views: bool) -> Recipe:
    """Return the complete recipe of a student that also trains on `unlabelled_count` unlabelled images.

    `uses_views` means that the search has found augmented views to help the teacher's covariance heads.
    """
    dataset = builder.data
    user_recipe = builder.user_recipe
    name = user_recipe.model.name or (
        COMPACT_MODEL_NAME if from_scratch.get_reason(builder) else COVARIANCE_MODEL
    )
    builder.set_defaults(model=create_config(name))
    if name == COVARIANCE_MODEL and not user_recipe.export:
        builder.set_defaults(model=create_covariance_config(dataset, _DEFAULT_MAX_SIZE_MB))
        feature_width = compute_feature_width(builder.recipe.model.options.get("max_channels", MAX_CHANNELS))
        head_mb = 4 * feature_width * dataset.num_classes / 1e6
        builder.set_defaults(
            export=ExportConfig(precision="fp16" if head_mb <= _MAX_FP16_HEAD_MB else "int8")
        )
    if uses_views:
        builder.set_defaults(model=create_config(COVARIANCE_MODEL, augmented_views=True))
    config = user_recipe.distillation
    assert config is not None
    if not isinstance(dataset.task, ClassificationTask) and "loss" not in config.model_fields_set:
        config = config.replace_fields(loss=create_config(create_objective(dataset.task).default_loss))
    builder = builder.copy(model=builder.recipe.model, export=builder.recipe.export, distillation=config)
    is_frozen = (
        name == COVARIANCE_MODEL
        and builder.recipe.model.options.get("freeze", True) is True
        and not any(getattr(user_recipe, key) for key in list_settings(SettingEffect.PATCH_STAGES))
    )
    plan_training = _plan_head if user_recipe.dump_specified().get("crossfit", is_frozen) else _plan_stages
    return plan_training(builder, unlabelled_count).replace_fields(plan=None)


def _plan_head(builder: RecipeBuilder, unlabelled_count: int) -> Recipe:
    builder.set_defaults(epochs=_HEAD_EPOCHS, batch_size=64, optimizer=create_config("adamw", lr=3e-3))
    builder.set_defaults(loss=builder.select_loss(smoothing=0.0, is_weighted=True))
    builder.configure_schedule(warmup=0.1)
    sample_count = _HEAD_EPOCHS * (builder.train_count + unlabelled_count)
    passes = math.ceil(_HEAD_STEPS * builder.recipe.batch_size / sample_count)
    builder.set_defaults(stages=[StageConfig(name="distill", passes=passes)])
    recipe = SearchCandidate(str(builder.recipe.model.name)).create_recipe(builder, [])
    assert recipe is not None
    return recipe


def _plan_stages(builder: RecipeBuilder, unlabelled_count: int) -> Recipe:
    """Return the stages that `train --model` would use. The last is repeated with the unlabelled images."""
    model = builder.recipe.model
    recipe = StagedCandidate(str(model.name), model.options).create_recipe(builder, [])
    assert recipe is not None
    *stages, last_stage = (stage.replace_fields(epochs=count) for stage, count in recipe.allocate_epochs())
    last_epochs = last_stage.epochs or 1
    last_stage = last_stage.replace_fields(name="distill", epochs=None)
    if unlabelled_count:
        if last_epochs < 2:
            raise OptionError(
                f"With unlabelled images, `epochs` must be >= {recipe.epochs + 1}; got {recipe.epochs}."
            )
        stages.append(last_stage.replace_fields(epochs=last_epochs // 2))
        last_stage = last_stage.replace_fields(name=UNLABELLED_STAGE_NAME)
    # The best epoch of all stages is kept, so a stage that does not lower the validation loss is undone.
    checkpoint = {"monitor": "val_loss"} | builder.user_recipe.checkpoint
    return recipe.replace_fields(stages=[*stages, last_stage], checkpoint=checkpoint)
