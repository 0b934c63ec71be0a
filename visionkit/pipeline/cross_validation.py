"""Grouped, stratified cross-validation."""

import dataclasses
import functools

import numpy as np

from visionkit import report
from visionkit.datasets import ImageDataset
from visionkit.datasets.intensity_windows import resolve_auto_window
from visionkit.datasets.partition import EXCLUDED_SPLIT
from visionkit.datasets.splitting import MIN_GROUPS_PER_CLASS, assign_splits, find_rare_class_groups
from visionkit.engine.distributed import DistributedContext
from visionkit.errors import DataError
from visionkit.images import natural_key
from visionkit.pipeline.calibration import calibrate_model
from visionkit.pipeline.fit import fit_model
from visionkit.pipeline.job import FitResult, TrainingJob
from visionkit.pipeline.subgroup_scores import MISSING_VALUE, extract_column
from visionkit.recipes import components
from visionkit.recipes.schema import MAX_FOLD_COUNT
from visionkit.runs import RunDirectory
from visionkit.utils import progress


def create_fold_datasets(job: TrainingJob) -> list[ImageDataset]:
    """Return a dataset for each fold of `job.recipe.folds`, excluding a user-specified test split."""
    if not (fold_setting := job.recipe.folds):
        return []
    dataset = job.data
    split_names = dataset.partition.split_names
    test_only_mask = dataset.readable & ~dataset.task.find_trainable_labels(dataset.labels)
    eligible_mask = (split_names != EXCLUDED_SPLIT) | test_only_mask
    if dataset.user_splits is not None:
        eligible_mask &= (split_names != "test") | (dataset.user_splits == "train")
        eligible_mask &= ~test_only_mask | (dataset.user_splits != "test")
    if isinstance(fold_setting, str):
        folds, fold_count = _assign_folds_by_column(dataset, eligible_mask, fold_setting)
    else:
        fold_count = fold_setting
        folds = _assign_stratified_folds(dataset, eligible_mask, fold_count)
    datasets = [
        dataset.resplit(np.select([folds == fold, eligible_mask], ["test", "train"], EXCLUDED_SPLIT))
        for fold in range(fold_count)
    ]
    return datasets if job.recipe.has_validation_split else [data.merge_train_and_val() for data in datasets]


def _assign_stratified_folds(dataset: ImageDataset, mask: np.ndarray, fold_count: int) -> np.ndarray:
    """Return the (num_images,) fold indices; -1 for rare classes and outside the (num_images,) `mask`."""
    labels = dataset.labels[mask]
    groups = dataset.groups[mask]
    fractions = [1 / fold_count] * fold_count
    folds = np.full(len(dataset), -1)
    folds[mask] = assign_splits(labels, groups, fractions, dataset.settings.seed, first_is_training=False)
    rare_mask = find_rare_class_groups(labels, groups, dataset.num_classes, MIN_GROUPS_PER_CLASS)
    folds[np.flatnonzero(mask)[rare_mask]] = -1  # fold -1 keeps rare classes in every training split
    if len(np.unique(folds[folds >= 0])) < fold_count:
        raise DataError(
            f"Too few independent images for {fold_count} folds; got {len(np.unique(groups)):,} groups. "
            "Reduce `folds`."
        )
    return folds


def _assign_folds_by_column(dataset: ImageDataset, mask: np.ndarray, column: str) -> tuple[np.ndarray, int]:
    """Return the (num_images,) fold indices (one per value of `column`; -1 if missing) and the fold count."""
    name, values = extract_column([*map(dataset.cells_of, range(len(dataset)))], column)
    fold_values = sorted(set(values[mask].tolist()) - {MISSING_VALUE}, key=natural_key)
    if not 2 <= len(fold_values) <= MAX_FOLD_COUNT:
        raise DataError(
            f"The `folds` column {name!r} must have 2 to {MAX_FOLD_COUNT} distinct values outside the test "
            f"split; got {len(fold_values):,}."
        )
    fold_masks = [mask & (values == value) for value in fold_values]
    return np.select(fold_masks, range(len(fold_values)), -1), len(fold_values)


def run_folds(
    job: TrainingJob, run_directory: RunDirectory, distributed: DistributedContext, *, resume: bool
) -> list[report.Results]:
    """Train a new model for each fold, and return its results on that fold's held-out images."""
    results = []
    for fold_number, dataset in enumerate(datasets := create_fold_datasets(job), 1):
        progress.log_message(f"Fold {fold_number} of {len(datasets)}")
        with progress.enable_output(False):  # the dataset's warnings were already logged
            dataset.require_trainable()
        if not job.recipe.keeps_parent_head:
            dataset = dataset.fit_label_scale()
        model, model_preprocessing = components.build_model(job.recipe, dataset.num_classes)
        preprocessing = job.preprocessing
        if not isinstance(preprocessing.window, str):  # refit `window` without this fold's test images
            preprocessing = resolve_auto_window(model_preprocessing, dataset)
        fold_job = dataclasses.replace(
            job, data=dataset, model=model, preprocessing=preprocessing, fit_result=None, deadline=None
        )
        fold_directory = RunDirectory(run_directory.path / f"folds/{fold_number}")
        fit_result = fit_model(fold_job, fold_directory, resume=resume)
        evaluate_fold = functools.partial(_evaluate_fold, fold_job, fold_directory, fit_result)
        results.append(distributed.run_on_rank_zero(evaluate_fold))
    return [result for result in results if result]


def _evaluate_fold(
    fold_job: TrainingJob, fold_directory: RunDirectory, fit_result: FitResult
) -> report.Results | None:
    with progress.enable_output(False):
        results = calibrate_model(fold_job, fold_directory, fit_result).score_test_split()
    return results and dataclasses.replace(results, explain=None)  # `explain` keeps the model in memory
