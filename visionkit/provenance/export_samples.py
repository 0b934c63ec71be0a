"""Sample inputs for quantization calibration and for verifying an export."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from visionkit.datasets import ImageDataset
from visionkit.datasets.loader import open_data_for_model
from visionkit.datasets.splitting import draw_stratified_indices
from visionkit.errors import DataError, OptionError
from visionkit.evaluation.arrays import validate_label_matrix
from visionkit.images import Preprocessing
from visionkit.model_card import ModelCard
from visionkit.prediction import is_model_input
from visionkit.provenance import compute_leakage_levels, find_run_images, open_with_run_grouping
from visionkit.runs import ImageIndex, RunDirectory, RunFile
from visionkit.runs.training_hashes import TrainingHashes
from visionkit.tasks import ClassificationTask

_MAX_CALIBRATION_COUNT = 128
_MAX_CHECK_COUNT = 2000
_MAX_TRAIN_CHECK_COUNT = 256
# Limits the check sample count for large images, but never below `_MAX_CALIBRATION_COUNT`.
_MAX_CHECK_BYTES = 150_000_000
_MIN_PROBABILITY = 1e-9
SYNTHETIC_CHECK_NOTE = "The run's images were not found. Pass --data to check the export on real images."


@dataclass(frozen=True)
class ExportSamples:
    """Preprocessed inputs, shape (num_samples, ...). `labels` and `check_source` describe `check_inputs`.

    Attributes:
        holdout_logits: For a cross-fitted run, whose head was fitted on `check_inputs`, their out-of-fold
            logits (num_samples, num_classes). A row is NaN if its image was in no fold.
    """

    calibration_inputs: np.ndarray
    check_inputs: np.ndarray
    labels: np.ndarray | None
    check_source: str
    holdout_logits: np.ndarray | None = None


def find_samples(
    run: RunDirectory, model_card: ModelCard, data: Any, root: str | os.PathLike[str] | None
) -> tuple[ImageIndex, ExportSamples | None]:
    """Return the run's image index, with training samples for calibration and validation samples to check."""
    if model_card.preprocessing is None:
        return ImageIndex([]), _sample_tensors(data)
    user_data = None if data is None else open_data_for_model(model_card, data, root=root)
    search_result = find_run_images(run, root if user_data is None else user_data)
    overlap_count = 0 if search_result.data is None else len(search_result.data)
    if search_result.data is not None and user_data is not None:
        overlap_count = int(
            np.isin(search_result.data.store.content_hashes, user_data.store.content_hashes).sum()
        )
    image_index = search_result.image_index
    if user_data is None or overlap_count > len(user_data) / 2:
        if not search_result.data:
            return image_index, None
        logits = _read_holdout_logits(run, model_card, [image.path for image in search_result.images])
        return image_index, _read_samples(search_result.data, model_card.preprocessing, "validation", logits)
    external_data = open_with_run_grouping(data, model_card, image_index.grouping, root=root)
    external_data = external_data.with_classes(model_card.classes)
    training_hashes = TrainingHashes.from_index(image_index)
    splits = _assign_external_splits(external_data.resplit(duplicates="exact"), training_hashes)
    samples = _read_samples(external_data.resplit(splits), model_card.preprocessing, "given")
    if samples is None:
        raise DataError(f"`data` has no readable images outside its test split; got {len(splits):,} in all.")
    return image_index, samples


def create_fallback_samples(directory: RunDirectory, model_card: ModelCard, precision: str) -> ExportSamples:
    """Return random block patterns, which suffice only to verify that an fp32 graph matches the run."""
    if precision != "fp32" or model_card.preprocessing is None:
        raise DataError(
            f"An {precision} export must be checked on real images, and those of {directory} have moved or "
            "were in memory. Pass them with --data (data= in Python)."
        )
    height, width, channels = model_card.preprocessing.shape
    patterns = np.random.default_rng(0).integers(0, 256, (16, 8, 8, channels), np.uint8)
    pixels = patterns[:, np.arange(height) * 8 // height][:, :, np.arange(width) * 8 // width]
    return ExportSamples(pixels, pixels, None, "made-up")


def _assign_external_splits(dataset: ImageDataset, training_hashes: TrainingHashes) -> np.ndarray:
    """Return (num_images,) split names. `val` has only unleaked images: by default, every second one."""
    splits = (
        np.full(len(dataset), "train") if dataset.user_splits is None else dataset.user_splits.astype("U5")
    )
    splits[np.isin(dataset.store.content_hashes, list(training_hashes.holdout_hashes))] = "test"
    unleaked_mask = compute_leakage_levels(dataset, training_hashes) == 0
    splits[(splits == "val") & ~unleaked_mask] = "train"
    if "val" not in splits:
        splits[np.flatnonzero((splits == "train") & unleaked_mask)[1::2]] = "val"
    return splits


def _read_holdout_logits(run: RunDirectory, model_card: ModelCard, paths: list[str]) -> np.ndarray | None:
    """Return the (num_paths, num_classes) logits of the run's out-of-fold probabilities, or None."""
    task = model_card.task
    columns = task.list_output_columns(model_card.classes)
    rows = {row["path"]: row for row in run.read_rows(RunFile.OUT_OF_FOLD) if row.keys() >= set(columns)}
    if not rows or model_card.case_model or not isinstance(task, ClassificationTask):
        return None
    values = [[rows.get(path, {}).get(column, "nan") for column in columns] for path in paths]
    probabilities = np.array(values, float).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    calibrated_logits = np.log(probabilities / (1 - probabilities) if task.is_multilabel else probabilities)
    scale, shift = task.get_logit_transform(model_card.calibration)
    return (calibrated_logits - shift) / np.where(scale, scale, 1)  # a disabled label has the scale 0


def _read_samples(
    dataset: ImageDataset,
    preprocessing: Preprocessing,
    check_source: str,
    holdout_logits: np.ndarray | None = None,
) -> ExportSamples | None:
    def sample_split(split: str, max_count: int) -> tuple[np.ndarray, np.ndarray]:
        indices = draw_stratified_indices(
            np.flatnonzero(dataset.user_splits == split), dataset.labels, max_count
        )
        failures: dict[str, str] = {}
        pixels = dataset.store.decode_images(indices, preprocessing, failures)
        readable_mask = ~np.isin(indices, [int(index) for index in failures])
        return pixels[readable_mask], indices[readable_mask]

    count_limit = max(_MAX_CALIBRATION_COUNT, _MAX_CHECK_BYTES // math.prod(preprocessing.shape))
    train_pixels, _ = sample_split("train", _MAX_CALIBRATION_COUNT)
    check_pixels, check_indices = sample_split("val", min(_MAX_CHECK_COUNT, count_limit))
    if not len(check_pixels):
        check_pixels, check_indices = sample_split("train", min(_MAX_TRAIN_CHECK_COUNT, count_limit))
        check_source = "training"
    if not len(check_pixels):
        return None
    calibration_pixels = _repeat_single_input(train_pixels if len(train_pixels) else check_pixels)
    check_logits = None if holdout_logits is None else holdout_logits[check_indices]
    return ExportSamples(
        calibration_pixels, check_pixels, dataset.labels[check_indices], check_source, check_logits
    )


def _sample_tensors(data: Any) -> ExportSamples:
    inputs, labels = data if isinstance(data, Sequence) and len(data) == 2 else (None, [])
    if inputs is None or not is_model_input(inputs) or not 0 < len(inputs) == len(labels):
        raise OptionError(
            "This model was trained on tensors, so `data` must provide samples. Export it in Python: "
            f"export(run, out, data=(inputs, class_indices)); got {type(data).__name__}."
        )
    inputs = np.asarray(inputs, np.float32)
    labels = np.asarray(labels)
    labels = validate_label_matrix(labels) if labels.ndim == 2 else labels
    check_indices, calibration_indices = (
        draw_stratified_indices(np.arange(len(inputs)), labels, max_count)
        for max_count in (_MAX_CHECK_COUNT, _MAX_CALIBRATION_COUNT)
    )
    calibration_inputs = _repeat_single_input(inputs[calibration_indices])
    return ExportSamples(calibration_inputs, inputs[check_indices], labels[check_indices], "given")


def _repeat_single_input(inputs: np.ndarray) -> np.ndarray:
    return inputs.repeat(2, axis=0) if len(inputs) == 1 else inputs
