"""Selection of a smaller input for the default student, if that keeps it close to its teacher."""

import math

from visionkit.pipeline.crossfit.fitting import crossfit_head
from visionkit.pipeline.job import TrainingJob
from visionkit.provenance.parent_run import ParentRun
from visionkit.recipes import components
from visionkit.recipes.schema import Recipe
from visionkit.search.candidate import DEFAULT_IMAGE_SIZE, set_input_size
from visionkit.search.finetuning_candidates import COVARIANCE_MODEL
from visionkit.search.recipe_builder import RecipeBuilder
from visionkit.utils import progress

_REDUCED_SIZES = (160, 192)
_MAX_SCORE_LOSS = 0.015
# With fewer images, the difference between two scores is mostly noise.
_MIN_IMAGE_COUNT = 200


def reduce_input_size(builder: RecipeBuilder, recipe: Recipe, teacher: ParentRun) -> Recipe:
    """Return `recipe` with the smallest input whose out-of-fold score is near the teacher's.

    It is unchanged if the user has chosen the model or its size, or if the teacher has no comparable score.
    """
    dataset = builder.data.merge_train_and_val()
    if (
        not (recipe.crossfit and recipe.model.name == COVARIANCE_MODEL)
        or builder.is_user_specified(
            "model.name", "model.image_size", "preprocessing.size", "preprocessing.crop_from"
        )
        or dataset.store.has_small_images
        # With so few images of each class, cross-validation understates the loss on new images.
        or recipe.model.options.get("augmented_views")
        or len(dataset.splits["train"]) < _MIN_IMAGE_COUNT
        or (teacher_score := _read_out_of_fold_score(teacher)) is None
    ):
        return recipe
    task = dataset.task
    format_score = task.get_metric_scale(task.selection_metric).format_value
    for size in _REDUCED_SIZES:
        progress.log_message(f"Trying an input of {size} px")
        size_builder = builder.copy()
        set_input_size(size_builder, size)
        shape = size_builder.recipe.preprocessing.model_dump(include={"size", "width"}, exclude_none=True)
        reduced_recipe = recipe.replace_fields(preprocessing=recipe.preprocessing.replace_fields(**shape))
        score = _measure_out_of_fold_score(
            TrainingJob(
                reduced_recipe,
                dataset,
                *components.build_model(reduced_recipe, dataset.num_classes),
                builder.device,
            )
        )
        is_sufficient = score >= teacher_score - _MAX_SCORE_LOSS
        reason = (
            f"An input of {size} px {'replaces' if is_sufficient else 'does not replace'} "
            f"{DEFAULT_IMAGE_SIZE} px: its out-of-fold {task.metric_names[task.selection_metric]} is "
            f"{format_score(score)}, and the teacher's is {format_score(teacher_score)}."
        )
        recipe = (reduced_recipe if is_sufficient else recipe).replace_fields(
            reasons=[*recipe.reasons, reason]
        )
        if is_sufficient:
            break
    return recipe


def _read_out_of_fold_score(teacher: ParentRun) -> float | None:
    """Return the teacher's score on all images outside its test split, or None if it was not cross-fitted."""
    recipe = teacher.recipe
    if not recipe.crossfit or recipe.has_validation_split or recipe.folds:
        return None
    return teacher.directory.read_metrics().get("val", {}).get(teacher.model_card.task.selection_metric)


def _measure_out_of_fold_score(job: TrainingJob) -> float:
    return crossfit_head(job).history[-1].get(f"val_{job.data.task.selection_metric}", math.nan)
