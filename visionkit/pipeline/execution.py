"""The steps that `train`, `update` and `prune` run on a job, in order."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator

import numpy as np

from visionkit.datasets import ImageDataset
from visionkit.datasets.intensity_windows import describe_windows, resolve_auto_window
from visionkit.engine.distributed import DistributedContext
from visionkit.errors import DivergedError
from visionkit.images import Preprocessing
from visionkit.pipeline.calibration import build_threshold_targets, calibrate_model
from visionkit.pipeline.cross_validation import create_fold_datasets, run_folds
from visionkit.pipeline.crossfit.fitting import require_linear_view
from visionkit.pipeline.crossfit.fold_assignment import FoldAssignment
from visionkit.pipeline.fit import fit_model
from visionkit.pipeline.job import RunOrigin, TrainingJob
from visionkit.pipeline.leaderboard import save_search_leaderboard
from visionkit.pipeline.results import write_results
from visionkit.pipeline.run import Run
from visionkit.pipeline.stages import validate_stages
from visionkit.recipes.components import to_toml
from visionkit.recipes.tracking import open_trackers
from visionkit.runs import RunDirectory, RunFile
from visionkit.utils import progress
from visionkit.utils.allocator import raise_malloc_thresholds
from visionkit.utils.storage import write_atomically

_MAX_LISTED_CLASSES = 12


@contextlib.contextmanager
def lock_run_directory(
    run_directory: RunDirectory, distributed: DistributedContext, *, resume: bool
) -> Iterator[None]:
    raise_malloc_thresholds()
    with contextlib.ExitStack() as exit_stack:
        distributed.run_on_rank_zero(
            lambda: exit_stack.enter_context(run_directory.reserve_for_recipe(resume=resume))
        )
        yield


def execute_job(
    job: TrainingJob, run_directory: RunDirectory, origin: RunOrigin, *, resume: bool, has_report: bool = True
) -> Run:
    """Train, cross-validate, calibrate, test and report. The caller must hold `lock_run_directory`."""
    distributed = DistributedContext(job.device)
    if not job.recipe.has_validation_split:
        job = dataclasses.replace(job, data=job.data.merge_train_and_val())
    _validate_job(job)
    job = dataclasses.replace(job, preprocessing=_resolve_intensity_window(job, run_directory))
    progress.log_message(
        "\n".join([*_format_split_table(job.data), *describe_windows(job.preprocessing), *job.recipe.reasons])
    )
    if distributed.writes and not run_directory.has_file(RunFile.RECIPE):
        write_atomically(run_directory / RunFile.RECIPE, to_toml(job.recipe, job.preprocessing))
        save_search_leaderboard(job, run_directory)
    with open_trackers(job.recipe, run_directory, resume=resume, is_writer=distributed.writes) as log_run:
        try:
            start_time = time.perf_counter()
            fit_result = fit_model(job, run_directory, resume=resume)
            fit_seconds = time.perf_counter() - start_time
            if fit_result.step_limit and not job.fit_result:
                job = _record_step_limit(job, run_directory, distributed, *fit_result.step_limit)
            fold_results = run_folds(job, run_directory, distributed, resume=resume)
        except DivergedError:  # finalize the best checkpoint, because a resumed run would diverge again
            distributed.run_on_rank_zero(lambda: _finalize_best_checkpoint(job, run_directory))
            raise

        def evaluate_model() -> Run:
            calibration = calibrate_model(job, run_directory, fit_result)
            return write_results(
                job, run_directory, origin, fit_result, calibration, fold_results, fit_seconds, has_report
            )

        return log_run(distributed.run_on_rank_zero(evaluate_model))


def _record_step_limit(
    job: TrainingJob, run_directory: RunDirectory, distributed: DistributedContext, stage_name: str, step: int
) -> TrainingJob:
    """Store where the time limit ended training, so that the recipe repeats the run."""
    reason = f"The time limit ends training after {step:,} steps of the stage {stage_name}."
    progress.log_message(reason)
    recipe = job.recipe.limit_steps(stage_name, step).replace_fields(reasons=[*job.recipe.reasons, reason])
    if distributed.writes:
        write_atomically(run_directory / RunFile.RECIPE, to_toml(recipe, job.preprocessing))
    return dataclasses.replace(job, recipe=recipe)


def _finalize_best_checkpoint(job: TrainingJob, run_directory: RunDirectory) -> None:
    if run_directory.has_file(RunFile.WEIGHTS):
        calibrate_model(job, run_directory, None)


def _resolve_intensity_window(job: TrainingJob, run_directory: RunDirectory) -> Preprocessing:
    """Resolve `job.preprocessing.window`. A resumed or warm-started model reuses its stored window."""
    stored_preprocessing = None
    if run_directory.has_file(RunFile.MODEL_CARD):
        stored_preprocessing = run_directory.read_model_card(allow_unfinished=True).preprocessing
    if stored_preprocessing is None and not job.is_warm_start:
        return resolve_auto_window(job.preprocessing, job.data)
    stored_preprocessing = stored_preprocessing or job.preprocessing
    window = (
        "each"
        if stored_preprocessing.window == "auto" and job.data.store.has_high_bit_depth
        else stored_preprocessing.window
    )
    return dataclasses.replace(job.preprocessing, window=window)


def _validate_job(job: TrainingJob) -> None:
    """Raise, before training starts, any validation error that a later step or a fold would raise."""
    validate_stages(job)
    if job.recipe.crossfit:
        require_linear_view(job)
    job.data.require_trainable()
    with progress.enable_output(False):
        for dataset in [job.data, *create_fold_datasets(job)]:
            dataset.require_trainable()
            if job.recipe.operating_point:
                indices = dataset.splits["val"]
                if not job.recipe.has_validation_split:
                    assignment = FoldAssignment.from_job(dataclasses.replace(job, data=dataset))
                    indices = dataset.splits["train"][assignment.holdout_mask]
                build_threshold_targets(job.recipe.operating_point, dataset, indices)


def _format_split_table(dataset: ImageDataset) -> list[str]:
    splits = {name: indices for name, indices in dataset.splits.items() if len(indices)}
    class_counts = np.array([dataset.counts(indices) for indices in splits.values()])
    rows = [
        *zip(dataset.classes[:_MAX_LISTED_CLASSES], class_counts.T, strict=False),
        ("all", np.array([*map(len, splits.values())])),
    ]
    width = min(max(len(name) for name, _ in rows), 40)
    lines = [f"{name[:width]:<{width}}" + "".join(f"{count:>8,}" for count in row) for name, row in rows]
    if dataset.num_classes > _MAX_LISTED_CLASSES:
        lines.insert(-1, f"and {dataset.num_classes - _MAX_LISTED_CLASSES} more classes")
    return [" " * width + "".join(f"{split:>8}" for split in splits), *lines]
