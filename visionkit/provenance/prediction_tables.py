"""Writing and parsing of `predictions.csv` and `out_of_fold.csv`, which have one row per scored image."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from visionkit import report
from visionkit.tasks import ClassificationTask, infer_stored_task
from visionkit.utils.csv_files import write_csv

_RESERVED_COLUMNS = (
    "path", "label", "labels", "predicted", "confidence", "fold", "interval_low", "interval_high",
    "anomaly_score",
)  # fmt: skip


class StoredPredictions(NamedTuple):
    paths: list[str]
    labels: np.ndarray
    probabilities: np.ndarray
    predicted: np.ndarray


def write_prediction_table(
    path: Path, results: report.Results, *, include_probabilities: bool = True, **columns: Sequence[object]
) -> None:
    task = results.task
    classes = results.scores.classes
    probabilities = results.probabilities
    if isinstance(task, ClassificationTask):
        probabilities = probabilities.round(9)
    metadata_names = dict.fromkeys(name for row in results.cells for name in row)
    confidence_column = {}
    if isinstance(task, ClassificationTask) and "confidence" in task.prediction_fields:
        confidence_column["confidence"] = task.compute_confidence(probabilities, results.answers)
    table = {
        "path": results.paths,
        task.label_column: task.format_labels(results.labels, classes),
        "predicted": task.format_labels(results.answers, classes),
        **confidence_column,
        **columns,
    }
    if include_probabilities:
        table |= zip(task.list_output_columns(classes), probabilities.T, strict=True)
    for name in metadata_names:
        is_reserved = name in _RESERVED_COLUMNS or name.startswith("p_")
        table[f"data_{name}" if is_reserved else name] = [row.get(name) for row in results.cells]
    write_csv(path, table, zip(*table.values(), strict=True))


def get_table_classes(rows: Sequence[Mapping[str, str]]) -> list[str]:
    if classes := infer_stored_task(rows[0]).default_classes:
        return list(classes)
    return [name[2:] for name in rows[0] if name and name.startswith("p_")]


def parse_prediction_table(rows: Sequence[Mapping[str, str]], classes: Sequence[str]) -> StoredPredictions:
    """Parse CSV `rows`. A class without a `p_` column gets probability 0."""
    task = infer_stored_task(rows[0])
    labels, predicted_labels = (
        task.encode_labels([row[key] for row in rows], classes)[1] for key in (task.label_column, "predicted")
    )
    columns = task.list_output_columns(classes)
    probabilities = np.array([[row.get(column, 0) for column in columns] for row in rows], float)
    paths = [row["path"] for row in rows]
    return StoredPredictions(paths, labels, probabilities, task.to_predictions(predicted_labels))
