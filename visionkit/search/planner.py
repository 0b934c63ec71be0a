"""Entry point of the search: chooses between a search over candidates and training one model in stages."""

import pkgutil
from pathlib import Path

from visionkit.datasets import ImageDataset
from visionkit.errors import OptionError
from visionkit.pipeline.job import TrainingJob
from visionkit.recipes.schema import Recipe
from visionkit.recipes.training_settings import SettingEffect, list_settings
from visionkit.search import from_scratch, plans, selection, single_model
from visionkit.search.cost import CostModel
from visionkit.search.export_limits import SMALL_MODELS, apply_export_limits
from visionkit.search.pseudo_labels import require_pseudo_label_support
from visionkit.search.recipe_builder import RecipeBuilder
from visionkit.tasks import Task

ANOMALY_MODEL = "patch_memory"


class Planner:
    """The selection of a model and its training settings. A task's `planner` names this or a subclass."""

    def validate_recipe(self, recipe: Recipe, task: Task) -> None:
        """Raise `OptionError`, before any image is read, for a setting that `task` would ignore."""
        if recipe.anomaly or ANOMALY_MODEL in (recipe.model.name, *(recipe.candidates or ())):
            raise OptionError(
                f"The recipe's `anomaly` and the model {ANOMALY_MODEL} require --task anomaly; got the task "
                f"{task.name!r}."
            )

    def is_default_search(self, recipe: Recipe) -> bool:
        """Return whether `plan_job` would search the built-in candidates of `recipe.plan`."""
        return recipe.is_unplanned and not (recipe.candidates or list_stage_settings(recipe))

    def plan_job(self, builder: RecipeBuilder, run_path: Path) -> TrainingJob:
        """Return the job of `builder`. Fine-tuned candidates save their checkpoints under `run_path`."""
        user_recipe = builder.user_recipe
        is_searched = bool(
            user_recipe.candidates
            or plans.is_frozen_patch_recipe(user_recipe)
            or user_recipe.crossfit
            or not (list_stage_settings(user_recipe) or from_scratch.get_reason(builder))
        )
        require_pseudo_label_support(builder, is_searched=is_searched)
        model_names = SMALL_MODELS if user_recipe.plan == "small" else ("ensemble", *SMALL_MODELS)
        builder = apply_export_limits(builder, model_names)
        if is_searched:
            return selection.select_candidate(builder, run_path)
        return single_model.plan_stages(builder)


def create_planner(task: Task) -> Planner:
    return pkgutil.resolve_name(task.planner)()


def plan_job(recipe: Recipe, dataset: ImageDataset, cost_model: CostModel, run_path: Path) -> TrainingJob:
    """Return the job for a user's `recipe` that has a `plan`, preserving every setting in it."""
    return create_planner(dataset.task).plan_job(RecipeBuilder(recipe, dataset, cost_model), run_path)


def validate_candidates(recipe: Recipe) -> None:
    """Raise, before any image is read, if `recipe.candidates` has an unknown name or would be ignored."""
    if recipe.candidate and recipe.is_unplanned:
        raise OptionError(
            f"In the recipe, candidate={recipe.candidate} is a result of the search. To evaluate that "
            f"candidate, pass --candidates {recipe.candidate}."
        )
    if not recipe.candidates or (recipe.plan and recipe.stages):  # a stored recipe lists what was searched
        return
    if conflicting_keys := list_stage_settings(recipe):
        raise OptionError(
            f"`candidates` selects the model and how it is trained, so it excludes {conflicting_keys[0]}; "
            f"got candidates={','.join(recipe.candidates)}. Remove one of the two."
        )
    for name in recipe.candidates:
        if name not in plans.CANDIDATES_BY_PLAN:
            plans.resolve_candidate(name)


def list_stage_settings(recipe: Recipe) -> list[str]:
    """Return the user's settings that require training one model in stages."""
    settings = recipe.dump_specified()
    keys = [key for key in list_settings(SettingEffect.STAGES) if settings.get(key, False) not in ({}, False)]
    return [*keys, "crossfit=false"] if settings.get("crossfit") is False else keys
