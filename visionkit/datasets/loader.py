"""Conversion of any supported DATA argument to an `ImageDataset`."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from visionkit.cases.columns import CaseColumns
from visionkit.datasets.anomaly_labels import label_anomalies
from visionkit.datasets.dataset import ImageDataset
from visionkit.datasets.formats.archives import is_archive
from visionkit.datasets.formats.files import open_path_dataset
from visionkit.datasets.formats.in_memory import open_in_memory_dataset
from visionkit.datasets.formats.table_objects import open_data_frame, open_hugging_face_dataset
from visionkit.datasets.options import CASE_OPTIONS, DatasetOptions
from visionkit.errors import DataError, ModelError, OptionError, format_suggestion
from visionkit.model_card import ModelCard
from visionkit.registry import build, names
from visionkit.tasks import AnomalyTask, Task, create_task
from visionkit.tasks.class_order import resolve_order
from visionkit.utils.csv_files import read_csv

_TABLE_OPTIONS = ("label", "group", "split", "task")
_ANOMALY_DEFAULTS = DatasetOptions(task="single", allow_one_class=True)
_REGISTERED_MANIFEST_PATTERN = re.compile(r"path,labels?,group,split\b.*\s+([\w.-]+)#\d+,")


def open_data(data: Any, *, model_classes: Sequence[str] | None = None, **options: Any) -> ImageDataset:
    """Open a directory, an archive, a table, a registered dataset, or in-memory data.

    Args:
        data: A path, a registered name, `(images, labels)`, a DataFrame, or a torch or Hugging Face dataset.
        model_classes: A trained model's classes, which are matched to the file names of a flat directory.
        **options: Dataset options, such as `root`, `label` and `group`. None selects the default.
    """
    order = options.pop("order", None)
    normal = options.pop("normal", None)
    task_name = options.get("task") or (None if order is None else "ordinal")
    if order is None and (task_name == "anomaly" or (task_name is None and normal is not None)):
        return label_anomalies(_open_dataset(data, _ANOMALY_DEFAULTS, options | {"task": None}), normal)
    _reject_normal_option(normal, task_name)
    if not (task_name in names("task") and (task := create_task(task_name)).is_ordered):
        if order is not None:
            raise OptionError(f"`order` applies to the task 'ordinal'; got the task {task_name!r}.")
        return _open_dataset(data, DatasetOptions(classes=model_classes), options)
    defaults = DatasetOptions(task=_get_reader_task(task), classes=model_classes)
    dataset = _open_dataset(data, defaults, options | {"task": None})
    return dataset.with_classes(resolve_order(dataset.classes, order), task)


def _reject_normal_option(normal: object, task_name: str | None) -> None:
    if normal is not None:
        raise OptionError(f"`normal` applies to the task 'anomaly'; got the task {task_name!r}.")


def _get_reader_task(task: Task) -> str:
    """Return the name of the task with which the labels are read. The classes are ordered afterwards."""
    return "single" if task.is_ordered else task.name


def open_data_for_model(model_card: ModelCard, data: Any, **options: Any) -> ImageDataset:
    """Open `data` with the task, classes and default label column of `model_card`."""
    normal = options.pop("normal", None)
    if isinstance(task := model_card.task, AnomalyTask):
        defaults = dataclasses.replace(_ANOMALY_DEFAULTS, default_label=model_card.label_column)
        dataset = _open_dataset(data, defaults, options).apply_decoding_options(model_card.preprocessing)
        return label_anomalies(dataset, normal, task)
    _reject_normal_option(normal, task.name)
    defaults = DatasetOptions(
        task=_get_reader_task(model_card.task),
        classes=model_card.classes,
        default_label=model_card.label_column,
        case_columns=model_card.case_model.columns if model_card.case_model else None,
    )
    dataset = _open_dataset(data, defaults, options).apply_decoding_options(model_card.preprocessing)
    return dataset.with_classes(dataset.classes, model_card.task)


def _open_dataset(data: Any, defaults: DatasetOptions, options: dict[str, Any]) -> ImageDataset:
    options = {name: value for name, value in options.items() if value is not None}
    is_path = isinstance(data, str | os.PathLike)
    is_registered = is_path and data in names("dataset") and not Path(data).is_file()
    # A registered dataset may have its own option named `images`.
    case_options = {name: options.pop(name) for name in CASE_OPTIONS if name in options and not is_registered}
    if not (columns := _resolve_case_columns(defaults.case_columns, case_options)):
        return _read_dataset(data, defaults, options)
    if not (is_path and Path(data).expanduser().is_dir()):
        dataset = _read_dataset(data, dataclasses.replace(defaults, case_columns=columns), options)
        if dataset.case_columns:
            return dataset
    raise DataError(
        "Cases (--images, --case, --features) require a table that names image files, such as a CSV file or "
        f"a DataFrame; got {data if is_path else type(data).__name__}."
    )


def _resolve_case_columns(model_columns: CaseColumns | None, options: dict[str, Any]) -> CaseColumns | None:
    """Return the columns of `options`. A model's features apply even if its images are listed otherwise."""
    columns = CaseColumns.from_options(*map(options.get, CASE_OPTIONS))
    if columns and model_columns:
        return dataclasses.replace(model_columns, images=columns.images, case=columns.case)
    return columns or model_columns


def _read_dataset(data: Any, defaults: DatasetOptions, options: dict[str, Any]) -> ImageDataset:
    def resolve_options(data_kind: str, *allowed_options: str) -> DatasetOptions:
        if unsupported_options := [option for option in options if option not in allowed_options]:
            raise OptionError(f"The option {unsupported_options[0]!r} does not apply to {data_kind}.")
        return dataclasses.replace(defaults, **options)

    if isinstance(data, ImageDataset):
        resolve_options("an open ImageDataset")
        return data
    if hasattr(data, "itertuples"):
        return open_data_frame(data, resolve_options("a DataFrame", "root", *_TABLE_OPTIONS))
    if hasattr(data, "column_names"):
        return open_hugging_face_dataset(data, resolve_options("a Hugging Face dataset", *_TABLE_OPTIONS))
    if not isinstance(data, str | os.PathLike):
        return open_in_memory_dataset(data, resolve_options("in-memory data", "label", "group", "task"))
    path = Path(data).expanduser()
    if data in names("dataset") and ("root" in options or not path.exists()):
        return build("dataset", str(data), **options)
    if path.is_dir() or is_archive(path):
        return open_path_dataset(path, resolve_options("a directory", "format", "level", *_TABLE_OPTIONS))
    if path.is_file():
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            if match := _REGISTERED_MANIFEST_PATTERN.match(file.read(500)):
                return _open_registered_subset(path, match[1], options)
        return open_path_dataset(path, resolve_options("a table", "format", "root", *_TABLE_OPTIONS))
    suggestion = format_suggestion(str(data), names("dataset"))
    raise DataError(f"{data} is not a directory, an archive, a table or a registered dataset.{suggestion}")


def _open_registered_subset(path: Path, name: str, options: dict[str, Any]) -> ImageDataset:
    """Open a `split.csv` whose paths have the form `NAME#INDEX` and refer to a registered dataset."""
    if name not in names("dataset"):
        raise DataError(f"{path} lists in-memory images, not files. Pass the original data instead.")
    full_dataset = build("dataset", name, **options)
    index_by_path = {path: index for index, path in enumerate(full_dataset.paths)}
    rows = read_csv(path)
    if missing_paths := [row["path"] for row in rows if row["path"] not in index_by_path]:
        raise DataError(f"{path} lists {missing_paths[0]}, which is not in the dataset {name}.")
    indices = [index_by_path[row["path"]] for row in rows]
    images = full_dataset.store.images
    labels = [row.get("labels", row.get("label", "")) for row in rows]
    dataset = ImageDataset(
        images[indices] if isinstance(images, np.ndarray) else [images[index] for index in indices],
        labels,
        classes=full_dataset.classes
        if set(labels) <= {*full_dataset.classes, *full_dataset.label_texts}
        else None,
        task=full_dataset.task.name,
        groups=[row["group"] for row in rows],
        splits=[row["split"] for row in rows],
    )
    dataset.store.names = [row["path"] for row in rows]
    return dataset


def run_duplicate_search(dataset: ImageDataset) -> ImageDataset:
    """Run the duplicate search, falling back to `pixels` so that training also works offline."""
    try:
        dataset.duplicate_index.find_duplicates(dataset.settings.duplicates)
    except ModelError:
        dataset = dataset.resplit(duplicates="pixels")
        cause = "the weights of the near-duplicate search cannot be downloaded, so it compared pixels only."
        dataset.warnings = [*dataset.warnings, f"{cause} Some cropped duplicates may be missed."]
    return dataset
