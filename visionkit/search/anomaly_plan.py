"""The plans of the anomaly task. Without defects, models cannot be compared, so there is no search."""

from pathlib import Path
from typing import Any

from visionkit.errors import OptionError
from visionkit.pipeline.crossfit.patch_memory import assign_normal_folds, fit_patch_memory
from visionkit.pipeline.job import FitResult, TrainingJob
from visionkit.recipes import components
from visionkit.recipes.schema import AnomalyConfig, Recipe, create_config
from visionkit.recipes.training_settings import SettingEffect, list_settings
from visionkit.registry import register
from visionkit.search.candidate import SearchCandidate, configure_crossfit, set_input_size
from visionkit.search.planner import ANOMALY_MODEL, Planner
from visionkit.search.recipe_builder import RecipeBuilder
from visionkit.tasks import Task

# The input size and the model's options.
_SETTINGS_BY_PLAN: dict[str | None, tuple[int, dict[str, Any]]] = {
    "small": (320, {"network": "mobilenet", "memory_size": 1024}),
    "auto": (224, {}),
    "best": (336, {}),
}


class _PatchMemoryCandidate(SearchCandidate):
    def fit(self, job: TrainingJob) -> FitResult:
        return fit_patch_memory(job)


@register("candidate", ANOMALY_MODEL)
def create_patch_memory_candidate() -> SearchCandidate:
    """Fit a memory of normal patches and its threshold, for the anomaly task."""
    return _PatchMemoryCandidate(ANOMALY_MODEL)


class AnomalyPlanner(Planner):
    def validate_recipe(self, recipe: Recipe, task: Task) -> None:
        if recipe.candidate == ANOMALY_MODEL == recipe.model.name:  # a stored recipe
            return
        settings = recipe.dump_specified()
        keys = [*list_settings(SettingEffect.ENGINE), *list_settings(SettingEffect.STAGES)]
        keys += ["candidates", "unlabelled", "backbone", "stages"]
        conflicts = [key for key in keys if key != "model" and settings.get(key)]
        conflicts += ["crossfit=false"] if settings.get("crossfit") is False else []
        conflicts += [key for key in ("max_size", "max_latency") if getattr(recipe.export, key, None)]
        if recipe.model.name not in (None, ANOMALY_MODEL):
            conflicts.insert(0, f"the model {recipe.model.name}")
        if conflicts or not recipe.plan:
            raise OptionError(
                f"The task {task.name!r} fits the model {ANOMALY_MODEL} without gradient descent or a "
                f"search, so it excludes {conflicts[0] if conflicts else 'a recipe without a plan'}. Select "
                "its size with --recipe small, auto or best, and --image-size."
            )

    def is_default_search(self, recipe: Recipe) -> bool:
        return False

    def plan_job(self, builder: RecipeBuilder, run_path: Path) -> TrainingJob:
        image_size, options = _SETTINGS_BY_PLAN[builder.user_recipe.plan]
        set_input_size(builder, image_size // 2 if builder.data.store.has_small_images else image_size)
        builder.set_defaults(model=create_config(ANOMALY_MODEL, **options), candidate=ANOMALY_MODEL)
        dataset = builder.data.merge_train_and_val()
        recipe = configure_crossfit(builder).replace_fields(anomaly=builder.recipe.anomaly or AnomalyConfig())
        components.validate_recipe(recipe)
        model, preprocessing = components.build_model(recipe, dataset.num_classes)
        job = TrainingJob(recipe, dataset, model, preprocessing, builder.device)
        assign_normal_folds(job)  # fail before any feature is computed
        return job
