"""Construction of a training job from a resolved recipe and the user's data."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np

from visionkit.datasets import open_data
from visionkit.datasets.loader import open_data_for_model, run_duplicate_search
from visionkit.errors import OptionError
from visionkit.losses.objective import create_objective
from visionkit.pipeline.job import RunOrigin, TrainingJob
from visionkit.pipeline.subgroup_scores import assign_subgroups
from visionkit.provenance.parent_run import ParentRun
from visionkit.recipes import components, tracking
from visionkit.recipes.backbone import validate_intensity_window
from visionkit.recipes.overrides import drop_none_values
from visionkit.recipes.schema import Recipe
from visionkit.runs import RunDirectory, RunFile
from visionkit.runs.image_index import INFERRED_GROUP_COLUMN
from visionkit.search.continuation.finetune import (
    has_untrained_backbone,
    match_label_scale,
    match_parent_head,
    prevent_leaky_crossfit,
    read_refit_recipe,
    refit_parent_head,
)
from visionkit.search.continuation.leakage import exclude_leaked_images, require_no_leakage
from visionkit.search.continuation.prune import build_prune_job
from visionkit.search.continuation.update import build_update_job
from visionkit.search.cost import CostModel
from visionkit.search.distillation.job import build_student_job
from visionkit.search.planner import create_planner, plan_job
from visionkit.search.shared_features import cache_audit_features
from visionkit.tasks.class_order import suggest_task
from visionkit.tasks.classification import require_classification, require_supervision
from visionkit.utils import progress
from visionkit.utils.schema import encode_record


def build_job(
    recipe: Recipe,
    data: Any,
    root: str | os.PathLike[str] | None,
    cost_model: CostModel,
    run_directory: RunDirectory,
) -> TrainingJob:
    device = cost_model.device
    dataset = open_data(data, **recipe.data | drop_none_values(root=root))
    if dataset.num_classes < dataset.task.min_class_count:
        dataset.require_trainable()
    if (
        dataset.task.name == "single"
        and "task" not in recipe.data
        and (hint := suggest_task(dataset.classes))
    ):
        progress.log_message(hint)
    planner = create_planner(dataset.task)
    planner.validate_recipe(recipe, dataset.task)
    if dataset.case_columns:
        require_supervision(dataset.task, "A model of cases (--images, --case or --features)")
    if recipe.operating_point or recipe.review:
        require_classification(dataset.task, "`operating_point`" if recipe.operating_point else "`review`")
    for column in recipe.subgroup_columns:  # validate the column names before training
        assign_subgroups([*map(dataset.cells_of, range(len(dataset)))], column)
    cost_model.require_minimum(dataset)
    # A dataset that was split in Python keeps the split settings that the recipe does not specify.
    dataset = dataset.resplit(**recipe.split.dump_specified())
    cache_audit_features(dataset, cost_model, is_default_search=planner.is_default_search(recipe))
    dataset = dataset if "duplicates" in recipe.split.dump_specified() else run_duplicate_search(dataset)
    if _is_legacy_split(run_directory) and any(dataset.inferred_groups.names):
        dataset.should_infer_groups = False  # a resumed run must keep its split
        dataset = dataset.resplit()
    if recipe.backbone:
        validate_intensity_window(recipe, dataset)
    split_settings = dataset.settings
    recipe = match_parent_head(recipe, dataset)
    refit_recipe = read_refit_recipe(recipe)
    dataset, parent_images, is_leaked = exclude_leaked_images(
        dataset, recipe, is_refit_sufficient=bool(refit_recipe and has_untrained_backbone(refit_recipe))
    )
    dataset = match_label_scale(recipe, dataset)
    if is_leaked.any():
        recipe = prevent_leaky_crossfit(recipe)
    if recipe.is_unplanned:
        untracked_recipe, trackers = tracking.extract_trackers(recipe)
        job = plan_job(untracked_recipe, dataset, cost_model, run_directory.path)
        job = dataclasses.replace(job, recipe=tracking.restore_trackers(job.recipe, trackers))
    else:
        job = TrainingJob(recipe, dataset, *components.build_model(recipe, dataset.num_classes), device)
    if refit_recipe and is_leaked[job.data.splits["val"]].any():
        refit_parent_head(job, refit_recipe)
    if job.recipe.crossfit:
        job.data.report_findings()  # log findings before the train and val splits are merged
        if not len(job.data.splits["test"]):
            require_no_leakage(is_leaked, "cross-validation", " Add images, or --set crossfit=false.")
    split_config = recipe.split.replace_fields(
        **encode_record(split_settings if parent_images else job.data.settings)
    )
    loss_name = job.recipe.loss.name or create_objective(dataset.task).default_loss
    final_recipe = job.recipe.replace_fields(
        split=split_config, loss=job.recipe.loss.replace_fields(name=loss_name)
    )
    return dataclasses.replace(job, recipe=final_recipe, parent_run_images=parent_images)


def _is_legacy_split(run_directory: RunDirectory) -> bool:
    """Return whether the run has a stored split with no inferred group, as in formats 1 and 2."""
    rows = run_directory.read_rows(RunFile.SPLIT)
    return bool(rows) and INFERRED_GROUP_COLUMN not in rows[0]


def build_continuation_job(
    recipe: Recipe, parent: ParentRun, data: Any, root: str | os.PathLike[str] | None, cost_model: CostModel
) -> tuple[TrainingJob, RunOrigin]:
    """Build the job that repeats an update, a pruning or a distillation of `parent`."""
    assert recipe.start is not None
    device = cost_model.device
    progress.log_message(
        f"This recipe continues from {parent.directory}. Delete its [start] table to train a new model."
    )
    if recipe.start.keep is None and not recipe.distillation:
        # A run's split file already contains the labels and groups.
        is_split_file = isinstance(data, str | os.PathLike) and Path(data).name == RunFile.SPLIT
        options = {} if is_split_file else recipe.start.model_dump(include={"label", "group", "format"})
        return build_update_job(parent, data, recipe.start.old_data, device, root=root, **options)
    dataset = open_data_for_model(parent.model_card, data, root=root)
    if recipe.start.keep is None:
        job, origin = build_student_job(parent, recipe, dataset, cost_model)
    else:
        job, origin = build_prune_job(parent, recipe.start.keep, dataset, device)
    if np.isin(dataset.store.content_hashes, job.data.store.content_hashes).mean() < 0.5:
        raise OptionError(
            f"This recipe derives from {parent.directory}, so `data` must be that run's images; "
            f"got {len(dataset):,} images, of which fewer than half are."
        )
    return job, origin
