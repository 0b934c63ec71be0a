"""Report content loaded from the files of a finished run or evaluation."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from visionkit import report
from visionkit.deploy import load
from visionkit.errors import DataError, ModelError, OptionError
from visionkit.images import image_size, prepare
from visionkit.images.hashing import compute_content_hash
from visionkit.model_card import ReviewPolicy
from visionkit.pipeline.report_images import compute_report_heatmaps, list_heatmap_methods, read_display_image
from visionkit.pipeline.run import CROSS_VALIDATION_CAVEAT
from visionkit.prediction import predict_from_logits
from visionkit.provenance import find_run_images
from visionkit.provenance.prediction_tables import get_table_classes, parse_prediction_table
from visionkit.runs import RunDirectory, RunFile
from visionkit.runs.findings_table import parse_duplicate_sets
from visionkit.runs.migration import read_image_index
from visionkit.tasks import infer_stored_task
from visionkit.utils import progress

# Maximum difference between recomputed and stored probabilities. It allows for rounding in the CSV file,
# but a different model or image typically exceeds it.
_PROBABILITY_TOLERANCE = 0.05


def load_report_content(run_directory: RunDirectory, relocated_data: Any = None) -> report.ReportContent:
    """Load the scores, predictions, history and images of `run_directory`, without the audit."""
    metrics = run_directory.read_metrics()
    is_run = (
        any(map(run_directory.has_file, (RunFile.MODEL_CARD, RunFile.RECIPE, RunFile.RESUME)))
        or "test" not in metrics
    )
    model_card = run_directory.read_model_card() if is_run else None
    test_metrics = metrics.get("test") or {}
    task_name = metrics.get("task")
    try:
        history = [
            {key: value if key == "stage" else float(value) for key, value in row.items() if value}
            for row in run_directory.read_rows(RunFile.HISTORY)
        ]
        results = None
        if test_metrics:
            results = _load_results(run_directory, RunFile.PREDICTIONS, test_metrics, metrics, task_name)
        fold_metrics = metrics.get("cross_validation", {})
        cross_validation = _load_cross_validation(run_directory, fold_metrics, results, task_name)
    except (KeyError, ValueError, TypeError) as error:
        raise DataError(
            f"A CSV file or {RunFile.METRICS} in {run_directory} is corrupt or missing ({error}). "
            "Restore it from a backup."
        ) from error
    locate_images = _locate_run_images if is_run else _locate_evaluation_images
    images, label_by_path = locate_images(run_directory, relocated_data)
    if missing_count := len(set(results.paths if results else ()) - images.keys()):
        hint = " Pass their new location with --data." if is_run else ""
        progress.log_message(f"Warning: the grids omit {missing_count:,} missing scored images.{hint}")
    # An evaluation stores no model path. By default, its directory is two levels below the run directory.
    model_directory = run_directory if is_run else RunDirectory(run_directory.path.resolve().parent.parent)
    if (
        results
        and images
        and model_directory.has_file(RunFile.MODEL_CARD)
        and CROSS_VALIDATION_CAVEAT not in test_metrics.get("caveat", "")
    ):
        results = _add_explainer(model_directory, results, images, is_run)
    channels = model_card.preprocessing.channels if model_card and model_card.preprocessing else 3
    return report.ReportContent(
        title=run_directory.path.name,
        picture=lambda path: read_display_image(images[path], channels) if path in images else None,
        label_of=label_by_path,
        results=results,
        history=history,
        best_epoch=metrics.get("best_epoch"),
        cross_validation=cross_validation,
        score_caveat=test_metrics.get("caveat"),
        duplicates=parse_duplicate_sets(run_directory.read_rows(RunFile.FINDINGS)),
    )


def _load_results(
    run_directory: RunDirectory,
    csv_file: RunFile,
    stored_scores: Mapping[str, Any],
    metrics: Mapping[str, Any],
    task_name: str | None,
) -> report.Results:
    """Load results with the scores in `stored_scores`, because the CSV's probabilities are rounded.

    `metrics` contains the per-group and subgroup scores.
    """
    decode_scores = infer_stored_task(stored_scores, task_name).scores_type.from_dict
    scores = decode_scores(stored_scores)
    rows = run_directory.read_rows(csv_file)
    if len(rows) != scores.n:
        raise ValueError(f"{csv_file} has {len(rows):,} rows for {scores.n:,} images")
    subgroups = {
        column: {value: report.Subgroup(decode_scores(subgroup)) for value, subgroup in values.items()}
        for column, values in metrics.get("by", {}).items()
    }
    overall_scores = {
        column: report.Subgroup(
            decode_scores(stored_subgroup), averaged_over=stored_subgroup["averaged_over"]
        )
        for column, stored_subgroup in metrics.get("by_overall", {}).items()
    }
    group_scores = report.PerGroup(decode_scores(metrics["per_group"])) if "per_group" in metrics else None
    stored_policy = stored_scores.get("review")
    review_policy = stored_policy and ReviewPolicy(stored_policy["target"], stored_policy["threshold"])
    return report.Results(
        scores,
        *parse_prediction_table(rows, scores.classes),
        per_group=group_scores,
        groups_are_duplicates=metrics.get("per_group", {}).get("duplicates_only", False),
        by=subgroups,
        by_overall=overall_scores,
        review_rule=review_policy,
        unit=run_directory.read_metrics().get("unit", "image"),
        task_name=task_name,
    )


def _load_cross_validation(
    run_directory: RunDirectory,
    metrics: Mapping[str, Any],
    results: report.Results | None,
    task_name: str | None,
) -> report.CrossValidation | None:
    rows = run_directory.read_rows(RunFile.OUT_OF_FOLD)
    if not rows or not (classes := get_table_classes(rows)):  # a very large run stores no probabilities
        return None
    pooled_results = None
    if "pooled" in metrics:
        pooled_results = _load_results(
            run_directory, RunFile.OUT_OF_FOLD, metrics["pooled"], metrics, task_name
        )
    if results and {row["path"] for row in rows}.isdisjoint(results.paths):
        rows += run_directory.read_rows(RunFile.PREDICTIONS)
    return report.CrossValidation((), *parse_prediction_table(rows, classes)[:3], classes, pooled_results)


def _locate_run_images(run: RunDirectory, new_location: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the source and the label of each locatable image of a run, keyed by its stored path."""
    search_result = find_run_images(run, new_location)
    sources = search_result.data.store.images if search_result.data is not None else ()
    images = {image.path: source for image, source in zip(search_result.images, sources, strict=True)}
    return images, {image.path: image.label for image in search_result.images}


def _locate_evaluation_images(
    directory: RunDirectory, new_location: Any
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the path and the label of each evaluated file that is unchanged at its stored path."""
    if new_location is not None:
        raise OptionError(f"--data requires a run; {directory} is an evaluation. Evaluate the moved data.")
    hash_by_path = {image.path: image.content_hash for image in read_image_index(directory).images}
    label_by_path = {
        path: row[infer_stored_task(row).label_column]
        for row in directory.read_rows(RunFile.PREDICTIONS)
        if os.path.isfile(path := row["path"])
        and (not hash_by_path or hash_by_path.get(path) == compute_content_hash(path))
    }
    return {path: path for path in label_by_path}, label_by_path


def _add_explainer(
    run: RunDirectory, results: report.Results, images: Mapping[str, Any], is_run: bool
) -> report.Results:
    try:
        predictor = load(run.path)
    except ModelError as error:
        progress.log_message(f"Warning: cannot compute heatmaps. {error}")
        return results
    model_card = predictor.card
    backend = predictor.backend

    def compute_heatmaps(paths: Sequence[str], classes: Sequence[int]) -> list[tuple[np.ndarray, np.ndarray]]:
        if not images.keys() >= set(paths):
            return []
        pixels = np.stack([prepare(images[path], predictor.preprocessing) for path in paths])
        rows = [results.paths.index(path) for path in paths]
        stored_predictions = results.probabilities[rows], results.answers[rows]
        predictions = predict_from_logits(backend(pixels).logits, model_card)
        task = model_card.task
        # One image cannot reproduce a case's prediction, but a run's results are those of its own model.
        if not (is_run and model_card.case_model) and (
            predictions[0].shape != stored_predictions[0].shape
            or task.measure_agreement(predictions, stored_predictions)[1].max() > _PROBABILITY_TOLERANCE
        ):
            progress.log_message(f"Warning: no heatmaps, as {run} does not reproduce the predictions.")
            return []
        original_sizes = np.array([image_size(images[path]) for path in paths])
        return compute_report_heatmaps(backend, model_card, pixels, original_sizes, classes)

    return dataclasses.replace(
        results, explain=compute_heatmaps, heatmap_methods=list_heatmap_methods(backend)
    )
