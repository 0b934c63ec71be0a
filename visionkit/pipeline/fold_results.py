"""Aggregation across folds: pooled scores, out-of-fold predictions and suspected label errors."""

from typing import Any

import numpy as np

from visionkit import report
from visionkit.model_card import ModelCard
from visionkit.pipeline.job import TrainingJob
from visionkit.pipeline.subgroup_scores import add_subgroup_scores, encode_subgroup_metrics, extract_column
from visionkit.provenance.prediction_tables import write_prediction_table
from visionkit.report.selection import summarize_fold_metric
from visionkit.runs import RunDirectory, RunFile
from visionkit.utils.csv_files import write_csv

_MAX_DEFAULT_PROBABILITY_COUNT = 2_000_000


def write_fold_results(
    run_directory: RunDirectory,
    job: TrainingJob,
    model_card: ModelCard,
    fold_results: list[report.Results],
    test_results: report.Results | None,
) -> report.CrossValidation:
    fold_setting = job.recipe.folds
    task = model_card.task
    classes = model_card.classes
    pooled_results = add_subgroup_scores(
        _concatenate_results(fold_results, model_card), model_card, job.recipe.subgroup_columns, job.data
    )
    fold_names = []
    if isinstance(fold_setting, str):
        fold_names = [extract_column(fold.cells, fold_setting)[1][0] for fold in fold_results]
    fold_ids = fold_names or range(1, len(fold_results) + 1)
    fold_column = [fold_id for fold_id, fold in zip(fold_ids, fold_results, strict=True) for _ in fold.paths]
    has_probabilities = (
        bool(fold_setting) or pooled_results.probabilities.size <= _MAX_DEFAULT_PROBABILITY_COUNT
    )
    table_path = run_directory / RunFile.OUT_OF_FOLD
    write_prediction_table(
        table_path, pooled_results, include_probabilities=has_probabilities, fold=fold_column
    )
    all_results = [pooled_results]
    if test_results is not None and set(pooled_results.paths).isdisjoint(test_results.paths):
        all_results.append(test_results)  # a user-specified test split is out-of-sample too
    paths = [path for result in all_results for path in result.paths]
    labels, probabilities = (
        np.concatenate([getattr(result, name) for result in all_results])
        for name in ("labels", "probabilities")
    )
    ranked_indices, suspicion_scores = task.rank_label_errors(labels, probabilities)
    true_names, predicted_names = (
        task.format_labels(values[ranked_indices], classes)
        for values in (labels, task.apply_decision_rule(probabilities))
    )
    rows = zip(
        (paths[i] for i in ranked_indices),
        true_names,
        predicted_names,
        suspicion_scores.round(6).tolist(),
        strict=True,
    )
    write_csv(
        run_directory / RunFile.SUSPECT_LABELS, ["path", task.label_column, "likeliest", "suspicion"], rows
    )
    fold_scores = [fold.scores for fold in fold_results]
    return report.CrossValidation(
        fold_scores, paths, labels, probabilities, pooled=pooled_results, names=fold_names
    )


def encode_fold_metrics(cross_validation: report.CrossValidation) -> dict[str, Any]:
    assert cross_validation.pooled is not None
    metric_names = cross_validation.pooled.task.metric_names
    folds = cross_validation.folds
    summaries = {name: summarize_fold_metric(folds, name) for name in metric_names}
    fold_labels = [{"held_out": str(name)} for name in cross_validation.names] or [{}] * len(folds)
    return {
        "mean": {name: mean for name, (mean, _) in summaries.items()},
        "std": {name: std for name, (_, std) in summaries.items()},
        "folds": [
            fold_label | {name: getattr(fold, name) for name in ("n", *metric_names, "loss")}
            for fold_label, fold in zip(fold_labels, folds, strict=True)
        ],
        **({"sets_threshold": True} if cross_validation.sets_threshold else {}),
        "pooled": cross_validation.pooled.scores.to_dict(),
        **encode_subgroup_metrics(cross_validation.pooled),
    }


def _concatenate_results(results: list[report.Results], model_card: ModelCard) -> report.Results:
    labels, probabilities, predictions, clusters = (
        np.concatenate([getattr(result, name) for result in results])
        for name in ("labels", "probabilities", "predicted", "clusters")
    )
    scores = model_card.task.compute_scores(
        labels, probabilities, model_card.classes, predicted=predictions, groups=clusters
    )
    paths, column_values = (
        [item for result in results for item in getattr(result, name)] for name in ("paths", "cells")
    )
    return report.Results(
        scores,
        paths,
        labels,
        probabilities,
        predictions,
        "cross-validated",
        clusters=clusters,
        cells=column_values,
        groups_are_duplicates=results[0].groups_are_duplicates,
        task_name=model_card.task.name,
        unit=results[0].unit,
    )
