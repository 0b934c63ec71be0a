"""The `compare` workflow: paired statistical comparison of runs."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from visionkit.cases.columns import CASE_COLUMN
from visionkit.errors import DataError, OptionError
from visionkit.evaluation import Difference
from visionkit.evaluation.arrays import encode_groups
from visionkit.evaluation.comparison import compare_estimates
from visionkit.evaluation.intervals import Estimate
from visionkit.evaluation.ranking import estimate_macro_roc_auc
from visionkit.provenance.pairing import RunPredictions, select_shared_images, select_shared_labels
from visionkit.provenance.prediction_tables import (
    StoredPredictions,
    get_table_classes,
    parse_prediction_table,
)
from visionkit.report.comparison import Comparison, ComparisonEntry
from visionkit.runs import RunDirectory, RunFile, RunImage
from visionkit.runs.migration import read_image_index
from visionkit.tasks import ClassificationTask, Task, create_task, infer_stored_task
from visionkit.utils.formatting import format_list
from visionkit.utils.schema import encode_record


def compare(
    *runs: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], test: bool = False
) -> Comparison:
    """Compare runs or evaluations on their common held-out images. The first is the reference.

    Args:
        runs: The run or evaluation directories.
        test: Use the test split even if every run was trained with `folds`.
    """
    paths = [path for run in runs for path in ([run] if isinstance(run, str | os.PathLike) else run)]
    if not paths:
        raise OptionError("`runs` is empty. Pass the run directories to compare.")
    directories = [RunDirectory(Path(path).expanduser()) for path in paths]
    should_use_folds = not test and all(map(_has_folds, directories))
    table_file = RunFile.OUT_OF_FOLD if should_use_folds else RunFile.PREDICTIONS
    full_runs = [_load_run_predictions(directory, table_file) for directory in directories]
    if len({infer_stored_task(run.prediction_rows[0]).name for run in full_runs}) > 1:
        run_tasks = [
            f"{run.directory} ({infer_stored_task(run.prediction_rows[0]).name})" for run in full_runs
        ]
        raise DataError(f"Cannot compare runs with different label formats; got {format_list(run_tasks)}.")
    units = [directory.read_metrics().get("unit", "image") for directory in directories]
    if len(set(units)) > 1:
        run_units = [f"{directory} ({unit}s)" for directory, unit in zip(directories, units, strict=True)]
        raise DataError(
            f"Cannot compare scores of cases with scores of images; got {format_list(run_units)}."
        )
    tasks = [*map(_load_task, full_runs)]
    # If one run has ordered classes, all are scored with its order.
    task, task_run = max(zip(tasks, full_runs, strict=True), key=lambda pair: pair[0].is_ordered)
    paired_runs = select_shared_images(select_shared_labels(full_runs, task))
    groups = _merge_run_groups(paired_runs)
    classes: set[str] = set()
    label_task = infer_stored_task(full_runs[0].prediction_rows[0])
    for run in paired_runs:
        label_texts = [row[key] for row in run.prediction_rows for key in (task.label_column, "predicted")]
        classes.update(get_table_classes(run.prediction_rows), label_task.encode_labels(label_texts, None)[0])
    class_names = get_table_classes(task_run.prediction_rows) if task.is_ordered else sorted(classes)
    tables = [parse_prediction_table(run.prediction_rows, class_names) for run in paired_runs]
    has_different_rules = len({run.decision_rule for run in paired_runs}) > 1
    entries: list[ComparisonEntry] = []
    for run, table in zip(paired_runs, tables, strict=True):
        estimates, differences = _compare_metrics(task, table, tables[0], groups)
        if _is_same_model(run, paired_runs[0]):  # identical models have no sampling variance between them
            differences = dict.fromkeys(differences, Difference(0.0, 0.0, 0.0))
        group_ids = encode_groups(groups, len(table.paths))
        entries.append(
            ComparisonEntry(
                name=str(run.directory),
                scores={name: estimate.value for name, estimate in estimates.items()},
                differences=differences if entries else {},
                caveat="; ".join([*run.caveats, run.decision_rule] if has_different_rules else run.caveats),
                intervals={name: value.compute_interval(group_ids) for name, value in estimates.items()},
                task=task,
            )
        )
    row_counts = [len(run.prediction_rows) for run in full_runs]
    return Comparison(len(tables[0].paths), entries, should_use_folds, row_counts, units[0])


def _load_task(run: RunPredictions) -> Task:
    if run.directory.has_file(RunFile.MODEL_CARD):  # a run that `Engine` wrote has no metrics
        return create_task(run.directory.read_model_card().task.name)
    return infer_stored_task(run.prediction_rows[0], run.directory.read_metrics().get("task"))


def _compare_metrics(
    task: Task, run: StoredPredictions, reference: StoredPredictions, groups: np.ndarray | None
) -> tuple[dict[str, Estimate], dict[str, Difference]]:
    labels = reference.labels
    estimates = task.estimate_metrics(labels, run.probabilities, run.predicted)
    differences = task.compare_metrics(labels, run[2:], reference[2:], groups)
    if not isinstance(task, ClassificationTask):
        return estimates, differences
    label_matrix = task.to_label_matrix(labels, run.probabilities.shape[1])
    auc, reference_auc = (
        estimate_macro_roc_auc(label_matrix, table.probabilities) for table in (run, reference)
    )
    if auc and reference_auc and run.probabilities.any() and reference.probabilities.any():
        is_correct = np.stack([task.is_correct(labels, table.predicted) for table in (run, reference)])
        estimates["roc_auc"] = auc
        differences["roc_auc"] = compare_estimates(auc, reference_auc, is_correct, groups)
    return estimates, differences


def _has_folds(directory: RunDirectory) -> bool:
    """Return whether the recipe sets `folds`. If not, model selection biases out-of-fold predictions."""
    if not (directory.has_file(RunFile.OUT_OF_FOLD) and directory.has_file(RunFile.RECIPE)):
        return False
    return bool(re.search(r"(?m)^folds = ", (directory / RunFile.RECIPE).read_text(encoding="utf-8")))


def _load_run_predictions(directory: RunDirectory, table_file: RunFile) -> RunPredictions:
    if not directory.path.is_dir():
        hint = "is a file. Run `evaluate` on the export, and compare its output directory"
        raise DataError(f"{directory} {hint if directory.path.exists() else 'does not exist'}.")
    has_model = directory.has_file(RunFile.MODEL_CARD) or directory.has_file(RunFile.RECIPE)
    model_card = directory.read_model_card() if has_model else None
    test_metrics = directory.read_metrics().get("test") or {}
    if directory.has_file(table_file):
        rows = directory.read_rows(table_file)
        if any(not {"path", infer_stored_task(row).label_column, "predicted"} <= row.keys() for row in rows):
            raise DataError(f"{directory / table_file} has no path, label or predicted column. Restore it.")
        # The deciding image of a case differs between runs, so its lowest content hash identifies it.
        key = CASE_COLUMN if directory.read_metrics().get("unit") == "case" else "path"
        run_images = sorted(read_image_index(directory).images, key=lambda image: image.content_hash)
        image_by_key = {{**image.columns, "path": image.path}[key]: image for image in reversed(run_images)}
        images = [image_by_key.get(row.get(key, ""), RunImage(row["path"])) for row in rows]
    elif model_card and directory.has_file(RunFile.SPLIT):
        images, rows = _predict_test_split(directory)
    else:
        raise DataError(f"{directory} has no {RunFile.PREDICTIONS}, so it is not a finished run.")
    if not rows:
        raise DataError(f"{directory} has no test images.")
    caveats = [test_metrics["caveat"]] if "caveat" in test_metrics else []
    if images[0].cluster < 0 and test_metrics.get("n_groups", 0) < test_metrics.get("n", 0):
        caveats.append("its groups were not stored: evaluate it again")
    operating_point = encode_record(model_card and model_card.operating_point) or test_metrics.get(
        "operating_point"
    )
    rule = (
        f"predicts {format_list(operating_point['positive'], 'or')} at >= {operating_point['threshold']:.3g}"
        if operating_point
        else ""
    )
    return RunPredictions(directory, images, rows, rule or "predicts the most probable class", caveats)


def _predict_test_split(directory: RunDirectory) -> tuple[list[RunImage], list[dict[str, str]]]:
    """Predict the test split of a run that `Engine` wrote without a predictions file."""
    from visionkit.deploy import load
    from visionkit.pipeline.scorer import DatasetScorer
    from visionkit.provenance import find_run_images

    run_images = find_run_images(directory)
    predictor = load(directory.path)
    if missing_paths := [image.path for image in run_images.missing_images if image.split == "test"]:
        raise DataError(
            f"Cannot find {len(missing_paths):,} of the test images of {directory}, such as "
            f"{missing_paths[0]}. Run `evaluate` for each run on the same dataset, and "
            "compare the evaluations."
        )
    indices = np.flatnonzero([image.split == "test" for image in run_images.images])
    if run_images.data is None or not len(indices):
        return [], []
    images = [run_images.images[index] for index in indices]
    task = predictor.card.task
    scorer = DatasetScorer(predictor.backend, predictor.card, run_images.data)
    probabilities, predictions = scorer.predict(indices)
    predicted_labels = task.format_labels(predictions, predictor.classes)
    columns = task.list_output_columns(predictor.classes)
    return images, [
        {"path": image.path, task.label_column: image.label, "predicted": label}
        | {column: str(round(value, 9)) for column, value in zip(columns, row, strict=True)}
        for image, label, row in zip(images, predicted_labels, probabilities.tolist(), strict=True)
    ]


def _merge_run_groups(runs: list[RunPredictions]) -> np.ndarray | None:
    """Return group ids (num_images,) that join the images grouped by any run, or None if there are none."""
    cluster_ids = [np.array([image.cluster for image in run.images]) for run in runs]
    groupings = [clusters for clusters in cluster_ids if clusters.min() >= 0]
    if all(len(np.unique(clusters)) == len(clusters) for clusters in groupings):
        return None
    from visionkit.datasets.splitting import merge_groups

    return merge_groups(*groupings)


def _is_same_model(run: RunPredictions, reference: RunPredictions) -> bool:
    """Return whether the directories are the same, or the probabilities are equal and not all 0 or 1."""
    run_values, reference_values = (
        [[value for column, value in row.items() if column.startswith("p_")] for row in rows]
        for rows in (run.prediction_rows, reference.prediction_rows)
    )
    is_informative = any(0 < float(value) < 1 for row in run_values for value in row)
    return run.directory.path.samefile(reference.directory.path) or (
        is_informative and run_values == reference_values and run.decision_rule == reference.decision_rule
    )
