"""The `predict` workflow: batch inference with optional CSV, grid, heatmap and sorted outputs."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from csv import DictReader
from csv import Error as CsvError
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from visionkit.deploy import Prediction, Predictor
from visionkit.deploy.sort_directory import SortedOutputDirectory
from visionkit.errors import OptionError
from visionkit.evaluation.anomaly_metrics import ANOMALY_CLASSES
from visionkit.images import prepare, visible
from visionkit.model_card import ModelCard
from visionkit.tasks import require_classification
from visionkit.tasks.label_parsing import LABEL_SEPARATOR
from visionkit.tasks.numeric_labels import format_estimate, format_number
from visionkit.utils.csv_files import open_csv_writer, unescape_cell
from visionkit.utils.output_files import FigureOutputFile, OutputFile
from visionkit.utils.storage import shorten_name

_MAX_GRID_IMAGES = 24
_VALUE_COLUMNS = ("value", "interval_low", "interval_high")


def predict_files(
    predictor: Predictor,
    paths: Sequence[str | os.PathLike[str]],
    *,
    csv_path: Path | None = None,
    grid_path: Path | None = None,
    heatmap_directory: Path | None = None,
    sort_path: Path | None = None,
    root: Path | None = None,
) -> Iterator[Prediction]:
    """Yield each file's or case's prediction. The CSV and grid are written once the iterator is exhausted."""
    if sort_path and "label" not in predictor.card.task.prediction_fields:
        require_classification(predictor.card.task, "--sort")
    if sort_path:
        predictor.card.reject_cases("--sort")
    if root and not predictor.card.case_model:
        raise OptionError(f"--root applies to a table of cases, but this model predicts images; got {root}.")
    header = _create_header(predictor.card)
    case_header = ["case"] if predictor.card.case_model else []
    table_options = {"root": root} if root else {}
    grid_predictions: list[Prediction] = []
    is_previous_table = partial(_is_unmodified_table, predictor.card)
    csv_file = OutputFile(csv_path, "table of predictions", is_previous_table) if csv_path else None
    grid_file = FigureOutputFile(grid_path, "prediction grid") if grid_path else None
    sort_directory = SortedOutputDirectory(sort_path, predictor.classes) if sort_path else None
    copy_errors: list[str] = []
    with contextlib.ExitStack() as stack:
        write_row = (
            stack.enter_context(open_csv_writer(csv_file.stage_write(), [*case_header, *header]))
            if csv_file
            else lambda row: None
        )
        for prediction in predictor.stream(paths, **table_options):
            key_cells = [prediction.case, prediction.path] if case_header else [prediction.path]
            reasons = LABEL_SEPARATOR.join(prediction.review_reasons)
            if prediction.error is not None:
                write_row([*key_cells, *[None] * (len(header) - 3), prediction.error, reasons])
            else:
                write_row([*key_cells, *_list_cells(prediction), None, reasons])
                if len(grid_predictions) < _MAX_GRID_IMAGES:
                    grid_predictions.append(prediction)
                if heatmap_directory:
                    for label in prediction.given if prediction.value is None else predictor.classes:
                        _write_overlay(predictor, prediction, label, heatmap_directory)
            if sort_directory and os.path.isfile(str(prediction.path)):
                try:
                    sort_directory.add_image(prediction)
                except OptionError as error:  # deferred, so that the other outputs are still written
                    copy_errors.append(str(error))
            yield prediction
    if grid_file and grid_predictions:
        _write_grid(predictor, grid_predictions, grid_file)
    if copy_errors:
        raise OptionError(f"--sort failed for {len(copy_errors):,} of the files. {copy_errors[0]}")


def format_prediction(prediction: Prediction) -> tuple[str, str]:
    """Return the labels and their probabilities, or the value and its interval, as text."""
    if prediction.anomaly_score is not None:
        return str(prediction.label), f"score {prediction.anomaly_score:.3f}"
    if prediction.value is None:
        percentages = (f"{prediction.probabilities[label]:.1%}" for label in prediction.given)
        return LABEL_SEPARATOR.join(prediction.given), LABEL_SEPARATOR.join(percentages)
    if prediction.interval is None:
        return format_number(prediction.value), "no interval"
    low, high = prediction.interval
    texts = [format_estimate(number, (high - low) / 10) for number in (prediction.value, low, high)]
    return texts[0], f"{texts[1]} to {texts[2]}"


def _create_header(model_card: ModelCard) -> list[str]:
    fields = model_card.task.prediction_fields
    if "value" in fields:
        return ["path", *_VALUE_COLUMNS, "unfamiliar", "needs_review", "error", "review_reasons"]
    class_columns = [
        name for name in model_card.task.list_output_columns(model_card.classes) if name not in fields
    ]
    return ["path", *fields, "unfamiliar", "needs_review", *class_columns, "error", "review_reasons"]


def _list_cells(prediction: Prediction) -> list[object]:
    """Return the cells of a readable image between the columns `path` and `error`."""
    cells: list[object] = [prediction.label, prediction.confidence]
    if prediction.labels is not None:
        cells = [LABEL_SEPARATOR.join(prediction.labels)]
    elif prediction.anomaly_score is not None:
        cells = [prediction.label, prediction.anomaly_score]
    elif prediction.value is not None:
        cells = [prediction.value, *(prediction.interval or (None, None))]
    return [*cells, prediction.unfamiliar, prediction.needs_review, *prediction.probabilities.values()]


def _is_unmodified_table(model_card: ModelCard, path: Path) -> bool:
    """Return whether `path` is a predictions table with no edited labels or added columns."""
    with (
        path.open(encoding="utf-8-sig", errors="replace", newline="") as file,
        contextlib.suppress(CsvError, KeyError, ValueError, TypeError),
    ):
        reader = DictReader(file)
        header = reader.fieldnames = [*map(unescape_cell, reader.fieldnames or [""])]
        columns = [name for name in header if not name.startswith(("p_", "needs_review", "review_reasons"))]
        columns = columns[1:] if model_card.case_model and header[0] == "case" else columns
        if columns == ["path", "label", "confidence", "unfamiliar", "error"]:
            return all(
                row["confidence"] == row.get(f"p_{unescape_cell(row['label'] or '')}", "") for row in reader
            )
        if columns == ["path", *_VALUE_COLUMNS, "unfamiliar", "error"]:  # an edited value is off-center
            rows = [[row[name] for name in _VALUE_COLUMNS] for row in reader if not row["error"]]
            values, low, high = np.array([[*map(unescape_cell, row)] for row in rows], float).reshape(-1, 3).T
            return bool((np.abs(values - (low + high) / 2) <= 1e-3 * (high - low)).all())
        if columns == ["path", "label", "anomaly_score", "unfamiliar", "error"]:
            return all(
                row["error"] or row["label"] == ANOMALY_CLASSES[float(row["anomaly_score"]) > 1]
                for row in reader
            )
        if columns == ["path", "labels", "unfamiliar", "error"]:
            return _is_consistent_with_thresholds([row for row in reader if not row["error"]], model_card)
    return False


def _is_consistent_with_thresholds(rows: list[dict[str, str]], model_card: ModelCard) -> bool:
    """Return whether `model_card` reproduces the labels. Another model's table is treated as edited."""
    classes = model_card.classes
    probabilities = np.array([[row[f"p_{name}"] for name in classes] for row in rows], float)
    predictions = model_card.task.apply_decision_rule(
        probabilities.reshape(-1, len(classes)), model_card.calibration
    )
    return all(
        set(unescape_cell(row["labels"]).split(LABEL_SEPARATOR))
        == set(expected_labels.split(LABEL_SEPARATOR))
        for row, expected_labels in zip(
            rows, model_card.task.format_labels(predictions, classes), strict=True
        )
    )


def _write_overlay(predictor: Predictor, prediction: Prediction, label: str, directory: Path) -> None:
    from visionkit.datasets.formats.path_labels import escape_class_name
    from visionkit.plots import overlay_heatmap

    image_path = Path(str((prediction.deciding_images or {}).get(label, prediction.path)))
    overlay = overlay_heatmap(*predictor.explain(image_path, label))
    stem = image_path.stem if prediction.labels is None else f"{image_path.stem}-{escape_class_name(label)}"
    directory.mkdir(parents=True, exist_ok=True)
    suffixes = ("" if number == 1 else f"-{number}" for number in itertools.count(1))
    paths = (directory / shorten_name(stem, f"{suffix}-grad-cam.png") for suffix in suffixes)
    Image.fromarray(overlay).save(next(path for path in paths if not path.exists()))


def _format_grid_title(prediction: Prediction) -> str:
    if prediction.value is not None or prediction.anomaly_score is not None:
        return "{} ({})".format(*format_prediction(prediction))
    return ", ".join(prediction.given) or "no label"


def _write_grid(predictor: Predictor, predictions: list[Prediction], output_file: FigureOutputFile) -> None:
    from visionkit.datasets.formats.path_labels import infer_class_from_path
    from visionkit.plots import prediction_grid

    files = [Path(str(prediction.path)) for prediction in predictions]
    has_confidence = "confidence" in predictor.card.task.prediction_fields
    figure = prediction_grid(
        [visible(prepare(file, predictor.preprocessing)) for file in files],
        [*map(_format_grid_title, predictions)],
        [infer_class_from_path(file, predictor.classes) if has_confidence else None for file in files],
        [prediction.confidence for prediction in predictions] if has_confidence else None,
    )
    output_file.save_figure(figure)
