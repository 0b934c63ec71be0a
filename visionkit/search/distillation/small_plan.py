"""Distillation within the plan `small`, if its time limit also allows for training a teacher."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

from visionkit.datasets import open_data
from visionkit.pipeline.job import RunOrigin, TrainingJob
from visionkit.provenance.parent_run import ParentRun
from visionkit.recipes.schema import Recipe
from visionkit.runs import RunDirectory
from visionkit.search.cost import CostModel
from visionkit.search.distillation.job import build_student_job
from visionkit.search.distillation.recipes import INHERITED_KEYS, read_user_recipe
from visionkit.search.planner import create_planner
from visionkit.utils import progress

_TEACHER_DIRECTORY_NAME = "teacher"
# The cost of the teacher and the student together, which is about 100 CPU s plus 0.2 s an image,
# in multiply-adds of a large matrix product. It is doubled, because the student cannot be abandoned.
_FIXED_OPERATION_COUNT = 6e12
_OPERATIONS_PER_IMAGE = 1.2e10


def should_distill(recipe: Recipe, data: Any, root: Any, cost_model: CostModel) -> bool:
    """Return whether `recipe` is the plan `small` without settings for its own model, and has the time."""
    own_keys = recipe.model_fields_set - {*INHERITED_KEYS, "plan", "description"}
    if (
        recipe.plan != "small"
        or own_keys
        or not (cost_model.time_limit and isinstance(data, str | os.PathLike))
    ):
        return False
    with progress.enable_output(False):
        dataset = open_data(data, **recipe.data | ({"root": root} if root else {}))
    seconds = (
        _FIXED_OPERATION_COUNT + len(dataset) * _OPERATIONS_PER_IMAGE
    ) / cost_model.operations_per_second
    has_teacher = create_planner(dataset.task).is_default_search(recipe)
    is_distillable = has_teacher and not (dataset.case_columns or dataset.store.has_small_images)
    return seconds <= cost_model.remaining_seconds and is_distillable


def build_distilled_job(
    recipe: Recipe, train: Callable[..., os.PathLike[str]], cost_model: CostModel, run_directory: RunDirectory
) -> tuple[TrainingJob, RunOrigin]:
    """Train a frozen teacher in `run_directory`, and return its student's job. `train` has the data."""
    progress.log_message("The time limit allows distillation, so the plan auto trains a teacher first.")
    teacher_run = train(
        run_directory.path / _TEACHER_DIRECTORY_NAME,
        recipe=recipe.dump_specified() | {"plan": "auto", "description": "", "crossfit": True},
        time_limit=cost_model.remaining_seconds / 2,
        resume=True,
    )
    teacher = ParentRun(teacher_run, run_directory, {})
    job, origin = build_student_job(teacher, read_user_recipe(teacher, {}), None, cost_model)
    # `--resume` compares the stored plan with the requested one.
    return dataclasses.replace(job, recipe=job.recipe.replace_fields(plan="small")), origin
