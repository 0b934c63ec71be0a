"""The `evaluate` workflow: scoring of a saved model on a labelled dataset."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from visionkit import report
from visionkit.datasets import ImageDataset
from visionkit.datasets.audit import findings
from visionkit.datasets.audit.summary import audit_dataset
from visionkit.datasets.index_builder import build_image_index
from visionkit.datasets.loader import open_data_for_model
from visionkit.datasets.options import DatasetKeywords, check_keywords
from visionkit.deploy import load
from visionkit.errors import DataError
from visionkit.model_card import ModelCard
from visionkit.pipeline.report_images import create_image_fields
from visionkit.pipeline.result_files import MASK_CAVEAT, write_result_files
from visionkit.pipeline.run import Run
from visionkit.pipeline.scorer import DatasetScorer
from visionkit.pipeline.subgroup_scores import add_subgroup_scores, assign_subgroups
from visionkit.provenance import LeakageLevel, find_run_images, leakage
from visionkit.provenance.locations import find_run_format
from visionkit.runs import RunDirectory
from visionkit.runs.evaluation_directory import check_output_directory, record_results
from visionkit.runs.training_hashes import PRIMARY_GROUP_KEY, TrainingHashes
from visionkit.utils import progress
from visionkit.utils.display_names import get_dataset_title
from visionkit.utils.formatting import format_count, format_list
from visionkit.utils.storage import shorten_name


def evaluate(
    model: str | os.PathLike[str],
    data: Any,
    *,
    out: str | os.PathLike[str] | None = None,
    by: str | Sequence[str] = (),
    keep_seen: bool = False,
    device: str = "auto",
    provider: str | None = None,
    **options: Unpack[DatasetKeywords],
) -> Run:
    """Evaluate a model, and write `metrics.json`, `predictions.csv` and `report.html`.

    If `data` has a held-out split, only that split is scored. To prevent data leakage, the model's training
    and validation images, their duplicates and images of the same groups are excluded and counted. An export
    stores no group ids, so matching groups by id requires the run directory.

    Args:
        model: A run directory or an export.
        data: Any dataset that `train` accepts, or a flat directory whose file names begin with the class.
        out: The output directory. Defaults to a new directory under `evaluations` in the run. Existing
            results are replaced only if they are unmodified and have the same model and data.
        by: Columns, such as a site, for whose values subgroup metrics are computed.
        keep_seen: Also score the leaked images.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
        provider: For an `.onnx` file, an ONNX Runtime execution provider.
        **options: The dataset options in `DatasetKeywords`, except `level`, `task`, `order` and `features`.
            `label`, `group`, `images` and `case` default to those of the model's run, and `split="none"`
            scores every image.
    """
    keywords = check_keywords("evaluate", options, unsupported={"level", "task", "order", "features"})
    model_path = Path(model).expanduser()
    predictor = load(model_path, device=device, provider=provider)
    output_directory = RunDirectory(
        _get_default_output_directory(model_path, get_dataset_title(data))
        if out is None
        else Path(out).expanduser()
    )
    check_output_directory(output_directory)
    dataset, leakage_levels, warnings = _open_and_check_leakage(model_path, predictor.card, data, **keywords)
    by = [by] if isinstance(by, str) else by
    for column in by:
        assign_subgroups([*map(dataset.cells_of, range(len(dataset)))], column)
    indices, leakage_warnings, caveat = _select_images(dataset, leakage_levels, keep_seen)
    evaluation_id = _compute_evaluation_id(predictor.card, dataset, indices)
    check_output_directory(output_directory, evaluation_id)
    warnings = [*leakage_warnings, *warnings]
    for message in dataset.info_messages:
        progress.log_message(message)
    for warning in (
        *dataset.warnings,
        *findings.describe_unreadable_images(dataset),
        *findings.describe_merged_groups(dataset),
        *warnings,
    ):
        progress.log_message(f"Warning: {warning}")
    scorer = DatasetScorer(predictor.backend, predictor.card, dataset, model_source=predictor.origin)
    data_hash = dataset.store.combined_hash[:32]
    content = report.ReportContent(
        title=get_dataset_title(data),
        facts={"Model": model_path.resolve().name},
        audit=audit_dataset(dataset, split=False),
        score_caveat=MASK_CAVEAT if predictor.preprocessing.mask_blend else caveat,
        results=add_subgroup_scores(scorer.compute_results(indices), predictor.card, by, dataset),
        cautions=warnings,
        provenance=report.Provenance(data_hash=data_hash),
        **create_image_fields(dataset, predictor.preprocessing),
    )
    data_metadata = {"hash": data_hash, "unreadable": len(dataset.store.decode_errors)}
    split_names = np.where(np.isin(np.arange(len(dataset)), indices), "test", "")
    with record_results(output_directory, evaluation_id):
        output_directory.write_index(build_image_index(dataset, split_names))
        return write_result_files(output_directory, content, {"notes": warnings, "data": data_metadata})


def _compute_evaluation_id(model_card: ModelCard, dataset: ImageDataset, indices: np.ndarray) -> str:
    """Hash `model_card`, and the content and labels of `dataset` at the (num_samples,) `indices`."""
    content_hashes = dataset.store.content_hashes
    labels = dataset.label_texts
    scored_images = sorted((content_hashes[index], labels[index]) for index in indices)
    return hashlib.sha256(json.dumps([model_card.to_json(), scored_images]).encode()).hexdigest()


def _open_and_check_leakage(
    model_path: Path, model_card: ModelCard, data: Any, **options: Any
) -> tuple[ImageDataset, np.ndarray, list[str]]:
    """Return the dataset, its leakage levels (num_images,), and warnings about undetectable leakage."""
    if model_path.is_dir() and "format" not in options:
        options["format"] = find_run_format(RunDirectory(model_path), data)
    dataset = open_data_for_model(model_card, data, **options)
    run_images = hashes = None
    if model_path.is_dir():
        run_images = find_run_images(RunDirectory(model_path), fallback_data=dataset, allow_download=False)
        hashes = TrainingHashes.from_index(run_images.image_index)
    elif model_card.seen:
        hashes = TrainingHashes.from_table(model_card.seen)
    run_groups = None
    if hashes and (hashes.grouping or options.get("group")):
        regrouped_dataset = leakage.open_with_run_grouping(
            data, model_card, hashes.grouping, **options | {"group": None}
        )
        regrouped_dataset.store = dataset.store
        regrouped_dataset.duplicate_index = dataset.duplicate_index
        run_groups = regrouped_dataset.user_groups
        dataset = dataset if options.get("group") else regrouped_dataset
    # Match duplicates by pixels, so that evaluation requires no additional pretrained weights.
    dataset = dataset.with_classes(model_card.classes).resplit(duplicates="pixels")
    inferred_group_names = (
        run_images.image_index.inferred_group_names if run_images and not options.get("group") else set()
    )
    dataset = leakage.assign_inferred_groups(dataset, inferred_group_names)
    dataset.should_infer_groups &= bool(inferred_group_names)  # only if the run inferred groups
    training_images = run_images.image_index.train_val_images if run_images else []
    if hashes is None or (run_images and not training_images):
        hint = " Evaluate its run directory, or export the run again." if model_path.is_file() else ""
        warning = f"{model_path.name} has no record of its training images, so leakage may inflate the scores"
        return dataset, np.zeros(len(dataset), int), [f"{warning}.{hint}"]
    if run_images and options.get("group") and dataset.grouping:
        group_names = set(filter(None, leakage.extract_run_groups(training_images, dataset.grouping)))
        if group_names:
            hashes = dataclasses.replace(hashes, groups={**hashes.groups, dataset.grouping: group_names})
    missing_count = sum(not image.content_hash for image in training_images)
    if run_images and missing_count:  # `parent_run_images` hashes may match the missing images
        parent_hashes = {image.content_hash for image in run_images.image_index.parent_run_images}
        missing_count -= min(missing_count, len(parent_hashes.intersection(dataset.store.content_hashes)))
    warnings = []
    if missing_count:
        warnings.append(
            f"Cannot find {missing_count:,} of the run's images, so re-encoded duplicates may be scored."
        )
    leakage_levels = leakage.compute_leakage_levels(
        dataset, hashes, run_images.data if run_images else None, run_groups
    )
    scored_keys = np.array(leakage.get_image_keys(dataset, hashes))[(leakage_levels == 0) & dataset.readable]
    if not hashes.holdout_hashes.issuperset(scored_keys):
        if hashes.unhashed_count:
            warnings.append(
                f"The export has no hash for {format_count(hashes.unhashed_count, 'training image')} (blank, "
                "or missing at export time), which may therefore be scored. Evaluate the run directory."
            )
        warnings += _get_group_leakage_warnings(dataset, hashes, run_groups)
    return dataset, leakage_levels, warnings


def _get_group_leakage_warnings(
    dataset: ImageDataset, hashes: TrainingHashes, run_groups: list[str | None] | None
) -> list[str]:
    """Return a warning if `dataset` cannot be checked for group leakage against `hashes`."""
    consequence = "so new images from its training groups are also scored."
    if hashes.omits_group_ids:
        grouping = f" ({hashes.grouping})" if hashes.grouping else ""
        return [
            f"An export stores no group ids{grouping} and cannot check for group leakage, "
            f"{consequence} Evaluate the run directory to exclude them."
        ]
    if dataset.user_groups is not None and not leakage.find_comparable_columns(dataset, hashes, run_groups):
        return [
            f"The model has no record of this data's groups ({dataset.grouping or 'group'}), {consequence}"
        ]
    # If `hashes.grouping` is set, the equivalent warning was already issued when `dataset` was opened.
    if dataset.user_groups is None and hashes.grouping is None and hashes.groups.get(PRIMARY_GROUP_KEY):
        return [f"The model was trained with groups but this dataset has none, {consequence} Pass --group."]
    return []


def _select_images(
    dataset: ImageDataset, levels: np.ndarray, keep_seen: bool
) -> tuple[np.ndarray, list[str], str | None]:
    """Return the 1-D indices to score, warnings and a score caveat, given (num_images,) leakage `levels`."""
    candidate_mask = dataset.readable.copy()
    if dataset.user_splits is not None:
        split_name = next((name for name in ("test", "val") if name in dataset.user_splits), "train")
        candidate_mask &= dataset.user_splits == split_name
    if not candidate_mask.any():
        raise DataError(f"`data` has no readable images to score; got {len(dataset):,} images in all splits.")
    if not levels[candidate_mask].any():
        return np.flatnonzero(candidate_mask), [], None
    level_counts = np.bincount(levels[candidate_mask], minlength=len(LeakageLevel))
    grouping = f" ({dataset.grouping})" if dataset.grouping and dataset.grouping != "group" else ""
    reason_by_level = {
        LeakageLevel.IDENTICAL: "trained or validated the model",
        LeakageLevel.DUPLICATE: "are duplicates of training or validation images",
        LeakageLevel.GROUP: f"share their group{grouping} with training or validation images",
    }
    warning = format_list(
        [
            f"{level_counts[level]:,} {reason}"
            for level, reason in reason_by_level.items()
            if level_counts[level]
        ]
    )
    warning = f"Of {format_count(int(candidate_mask.sum()), 'image')}, {warning}."
    if level_counts[LeakageLevel.NONE] and not keep_seen:
        return (
            np.flatnonzero(candidate_mask & (levels == 0)),
            [f"{warning} They are excluded from the scores."],
            None,
        )
    is_leaked = candidate_mask & (levels > LeakageLevel.GROUP)
    if level_counts[LeakageLevel.GROUP] and not (keep_seen and is_leaked.any()):
        if not keep_seen:
            warning += " No other images remain, so those that only share a group are scored."
        caveat = "inflated by groups that the model was trained on"
        return np.flatnonzero(candidate_mask & ~is_leaked), [warning], caveat
    return np.flatnonzero(candidate_mask), [warning], "inflated by images that the model was trained on"


def _get_default_output_directory(model_path: Path, dataset_title: str) -> Path:
    if model_path.is_dir():
        parent_directory = model_path / "evaluations"
    else:
        parent_directory = model_path.with_name(shorten_name(model_path.stem, "-evaluations"))
    stem = Path(dataset_title).stem.replace(" ", "-")
    number = 1
    while (directory := parent_directory / shorten_name(stem, "" if number == 1 else f"-{number}")).exists():
        number += 1
    return directory
