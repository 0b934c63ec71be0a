"""The job that trains a student, and its comparison with the teacher."""

import dataclasses
import os
from typing import Any, Literal

import numpy as np

from visionkit.datasets import open_data
from visionkit.datasets.formats.listing import UnlabelledRow
from visionkit.datasets.loader import run_duplicate_search
from visionkit.datasets.unlabelled import load_unlabelled_images
from visionkit.errors import OptionError, VisionkitError
from visionkit.model_card import ModelCard
from visionkit.models import Classifier
from visionkit.pipeline.crossfit.fitting import crossfit_head
from visionkit.pipeline.crossfit.pseudo_labels import refit_with_pseudo_labels
from visionkit.pipeline.distillation import UNLABELLED_STAGE_NAME
from visionkit.pipeline.job import RunOrigin, TrainingJob
from visionkit.pipeline.leaderboard import measure_latency_ms, measure_size_mb
from visionkit.pipeline.scorer import DatasetScorer
from visionkit.provenance.parent_run import ParentRun
from visionkit.recipes import components, tracking
from visionkit.recipes.overrides import drop_none_values
from visionkit.recipes.schema import NestedDict, Recipe
from visionkit.search.continuation.comparison import compare_with_parent
from visionkit.search.continuation.jobs import compute_repeat_counts, ensure_validation_split
from visionkit.search.cost import CostModel
from visionkit.search.distillation.input_size import reduce_input_size
from visionkit.search.distillation.recipes import plan_student
from visionkit.search.distillation.teacher import compute_teacher_outputs
from visionkit.search.export_limits import SMALL_MODELS, apply_export_limits
from visionkit.search.recipe_builder import RecipeBuilder
from visionkit.utils import progress

# Bounds the cache of the student's features, at 2 GB.
_MAX_UNLABELLED_COUNT = 20_000


def build_student_job(
    teacher: ParentRun, recipe: Recipe, old_data: Any, cost_model: CostModel
) -> tuple[TrainingJob, RunOrigin]:
    """Return the job of `recipe`, which is planned first unless it is a stored recipe."""
    start = recipe.start
    assert start is not None
    device = cost_model.device
    data_source = teacher.get_data_source(old_data)
    dataset, search_result = teacher.load_dataset(old_data)
    dataset = run_duplicate_search(dataset)
    dataset.require_trainable()
    corrections = teacher.collect_correction_hashes(search_result)
    teacher_model = teacher.load_model().to(device)
    # This refits a cross-fitted teacher's head, so that no validation label reaches the student's targets.
    dataset = ensure_validation_split(teacher, dataset, teacher_model, device, corrections)
    builder = None
    recipe, trackers = tracking.extract_trackers(recipe) if recipe.is_unplanned else (recipe, [])
    if recipe.is_unplanned:  # before the teacher's outputs are computed, because it may fail
        builder = apply_export_limits(RecipeBuilder(recipe, dataset, cost_model), SMALL_MODELS)
    dataset.unlabelled_rows = (
        [] if recipe.unlabelled is False else _read_unlabelled_rows(teacher, data_source)
    )
    dataset.uses_patient_ids = not teacher.recipe.data.get("group")
    unlabelled = load_unlabelled_images(dataset, recipe.unlabelled or None, max_count=_MAX_UNLABELLED_COUNT)
    progress.log_message("Computing the teacher's outputs")
    teacher_job = TrainingJob(teacher.recipe, dataset, teacher_model, teacher.preprocessing, device)
    if unlabelled and teacher.recipe.pseudo_labels and not teacher.recipe.has_validation_split:
        _restore_pseudo_labels(teacher_job, recipe.unlabelled)
    outputs, unlabelled = compute_teacher_outputs(teacher_job, teacher.model_card, unlabelled)
    if builder:
        reasons = [*builder.recipe.reasons, *([unlabelled.format_summary()] if unlabelled else [])]
        members = teacher_model.list_members() if isinstance(teacher_model, Classifier) else []
        uses_views = any(member.uses_augmented_views for member in members)
        recipe = plan_student(builder.copy(), len(outputs.unlabelled_indices), uses_views=uses_views)
        recipe = reduce_input_size(builder, recipe, teacher)
        start = start.replace_fields(corrections=corrections)
        recipe = recipe.replace_fields(start=start, reasons=[*reasons, *recipe.reasons])
        recipe = tracking.restore_trackers(recipe, trackers)
    elif len(outputs.unlabelled_indices) and not recipe.crossfit:
        _require_unlabelled_stage(recipe)
    components.validate_recipe(recipe)
    job = TrainingJob(
        recipe,
        dataset,
        *components.build_model(recipe, dataset.num_classes),
        device,
        repeat_counts=compute_repeat_counts(dataset, corrections),
        parent_run_images=search_result.image_index.train_val_images,
        teacher=outputs,
    )

    def compute_metrics(model_card: ModelCard) -> NestedDict:
        metrics, lines = _compare_with_teacher(teacher, job, model_card)
        if unlabelled:
            metrics["unlabelled"] = {"used": len(unlabelled.indices), "excluded": unlabelled.excluded_counts}
        return {"distill": metrics, "changes": [*outputs.messages, *lines]}

    title = f"{teacher.directory.path.name}, distilled"
    return job, RunOrigin(title, data_source, metrics_callback=compute_metrics)


def _require_unlabelled_stage(recipe: Recipe) -> None:
    if not any(stage.name == UNLABELLED_STAGE_NAME for stage in recipe.stages):
        raise OptionError(
            f"This recipe has no stage named {UNLABELLED_STAGE_NAME!r}, so it would ignore the unlabelled "
            "images. Pass them to `visionkit distill`, or pass --set unlabelled=false."
        )


def _restore_pseudo_labels(job: TrainingJob, directory: str | Literal[False] | None) -> None:
    """Repeat the teacher's pseudo-labelling, with the validation images held out like test images."""
    split_names = job.data.partition.split_names
    dataset = job.data.resplit(np.where(split_names == "val", "test", split_names), val=0.0)
    job = dataclasses.replace(job, recipe=job.recipe.replace_fields(unlabelled=directory), data=dataset)
    with progress.enable_output(False):
        refit_with_pseudo_labels(job, crossfit_head(job))


def _read_unlabelled_rows(teacher: ParentRun, data_source: NestedDict) -> list[UnlabelledRow]:
    """Return the rows without a label in the teacher's table. The run's own index omits them."""
    if not os.path.isfile(source := data_source.get("source", "")):
        return []
    try:
        with progress.enable_output(False):
            options = teacher.recipe.data | drop_none_values(root=data_source.get("root"))
            return open_data(source, **options).unlabelled_rows
    except VisionkitError as error:
        progress.log_message(f"Warning: any rows without a label in {source} are not used. {error}")
        return []


def _compare_with_teacher(
    teacher: ParentRun, job: TrainingJob, model_card: ModelCard
) -> tuple[NestedDict, list[str]]:
    """Compare the student with the teacher as it is stored, and not with its refitted head."""
    dataset = job.data
    test_indices = dataset.splits["test"]
    teacher_job = TrainingJob(
        teacher.recipe, dataset, teacher.load_model(), teacher.preprocessing, job.device
    )
    teacher_predictions, predictions = (
        DatasetScorer.from_model(model, card, dataset, job.device).predict(test_indices)
        for model, card in ((teacher_job.model, teacher.model_card), (job.model, model_card))
    )
    comparison, lines = compare_with_parent(
        dataset, test_indices, teacher_predictions, predictions, is_student=True
    )
    jobs = {"before": teacher_job, "after": job}
    sizes = {name: measure_size_mb(item.model) for name, item in jobs.items()}
    latencies = {name: round(measure_latency_ms(item), 3) for name, item in jobs.items()}
    lines.append(
        f"Float32 weights: {sizes['before']:.1f} MB for the teacher, {sizes['after']:.1f} MB for the "
        f"student. Latency in PyTorch: {latencies['before']:.1f} ms and {latencies['after']:.1f} ms."
    )
    metrics = {"from": str(teacher.directory), "size_mb": sizes, "latency_ms": latencies}
    return metrics | {"old_test": comparison}, lines
