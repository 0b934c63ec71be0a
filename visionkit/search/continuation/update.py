"""The job that trains a parent run's model on new or corrected examples."""

import contextlib
import dataclasses
import math
from typing import Any

import numpy as np
import torch
from torch import nn

from visionkit.datasets import ImageDataset
from visionkit.datasets.audit import findings
from visionkit.errors import DataError, ModelError, OptionError
from visionkit.model_card import ModelCard
from visionkit.models import Classifier
from visionkit.models.architectures.patch_units import PatchUnits
from visionkit.pipeline.job import RunOrigin, TrainingJob
from visionkit.pipeline.scorer import DatasetScorer
from visionkit.provenance import open_with_run_grouping
from visionkit.provenance.leakage import assign_inferred_groups
from visionkit.provenance.locations import find_run_format
from visionkit.provenance.merging import MergeResult, merge_datasets
from visionkit.provenance.parent_run import ParentRun
from visionkit.recipes.schema import NestedDict, Recipe, StageConfig, create_config
from visionkit.registry import get_spec
from visionkit.runs.training_hashes import TrainingHashes
from visionkit.search.continuation.comparison import compare_with_parent
from visionkit.search.continuation.jobs import build_child_job, compute_repeat_counts, ensure_validation_split
from visionkit.search.continuation.recipes import build_child_recipe, build_finetuning_recipe, should_crossfit
from visionkit.tasks import Predictions, require_classification
from visionkit.utils.formatting import format_count, format_list, quote_name

_HEAD_STEPS = 400
_HEAD_BATCH_SIZE = 128


def build_update_job(
    parent: ParentRun, data: Any, old_data: Any, device: torch.device, **options: Any
) -> tuple[TrainingJob, RunOrigin]:
    require_classification(parent.model_card.task, "`update`")
    model = parent.load_model()
    parent_classes = parent.model_card.classes
    new_data = _open_examples(parent, data, **options)
    # Numeric labels may be indices into `parent_classes`. `with_classes` raises DataError for a new class.
    with contextlib.suppress(DataError):
        new_data = new_data.with_classes(parent_classes)
    if new_data.task.is_ordered and (new_grades := set(new_data.classes) - set(parent_classes)):
        raise DataError(
            f"`update` cannot add the class {min(new_grades)!r} to an ordinal model, because its rank is "
            "unknown. Train a new run with --order."
        )
    if not new_data.store.sizes.any():
        raise DataError(f"No new example is readable: {findings.describe_unreadable_images(new_data)[0]}")
    parent_data, search_result = parent.load_dataset(old_data, new_data)
    if new_data.user_groups is not None and not any(
        image.group for image in search_result.image_index.images
    ):
        warning = f"{parent.directory} has no group ids, so new images of held-out groups may cause leakage."
        new_data.warnings = [*new_data.warnings, warning]
    elif (
        new_data.user_groups is None and parent_data.user_groups is not None and parent_data.grouping is None
    ):
        warning = "the new examples have no group ids, so images of held-out groups may cause leakage."
        new_data.warnings = [*new_data.warnings, warning]
    new_data = _add_inferred_group_column(
        new_data, search_result.image_index.inferred_group_names, parent.recipe
    )
    merge_result = merge_datasets(parent_data, new_data, TrainingHashes.from_index(search_result.image_index))
    merged_data = merge_result.data
    test_indices = merge_result.parent_test_indices
    new_indices = merge_result.new_train_indices

    def evaluate_model(model_card: ModelCard) -> tuple[Predictions, np.ndarray]:
        """Return the parent test split's predictions, and the (num_errors,) misclassified new indices."""
        scorer = DatasetScorer.from_model(model, model_card, merged_data, device)
        test_predictions = scorer.predict(test_indices)
        _, new_predictions = scorer.predict(new_indices)
        errors = merged_data.task.measure_errors(merged_data.labels[new_indices], new_predictions)
        return test_predictions, new_indices[errors > 0]

    parent_predictions, old_error_indices = evaluate_model(parent.model_card)
    error_hashes = (merged_data.store.content_hashes[index] for index in old_error_indices)
    corrections = parent.collect_correction_hashes(search_result, error_hashes)
    merged_data.report_findings()
    new_classes = merged_data.classes[len(parent_classes) :]
    image_count = int(compute_repeat_counts(merged_data, corrections)[merged_data.splits["train"]].sum())
    _add_class_outputs(model, len(parent_classes), len(new_classes))
    parent_options = {name: options.get(name) for name in ("label", "group", "format")} | {
        "old_data": old_data
    }
    # A patch head is trained with the Engine, so cross-fitting can apply the overrides.
    if should_crossfit(
        parent, ignore_overrides=any(isinstance(layer, PatchUnits) for layer in model.modules())
    ):
        base_recipe = parent.recipe
    else:
        new_hashes = [merged_data.store.content_hashes[index] for index in new_indices]
        merged_data = ensure_validation_split(parent, merged_data, model, device, [*corrections, *new_hashes])
        base_recipe = _build_update_recipe(parent, model, image_count, bool(new_classes))
    recipe = build_child_recipe(parent, base_recipe, corrections, **parent_options)

    def compute_metrics(model_card: ModelCard) -> NestedDict:
        child_predictions, child_error_indices = evaluate_model(model_card)
        error_paths = [merged_data.paths[index] for index in child_error_indices]
        comparison, lines = compare_with_parent(
            merged_data, test_indices, parent_predictions, child_predictions
        )
        metrics: NestedDict = {
            "from": str(parent.directory),
            "new_classes": new_classes,
            "old_test": comparison,
            "examples": merge_result.counts
            | {"wrong_before": len(old_error_indices), "wrong_after": error_paths},
        }
        prediction_counts = merged_data.task.count_labels(
            child_predictions[1], merged_data.num_classes
        ).tolist()
        # With per-class thresholds, `comparison` omits false positives of `new_classes`; report counts.
        if model_card.task.list_fitted_thresholds() and len(test_indices):
            lines += [
                f"{quote_name(name)} is predicted for {count:,} of the parent run's {len(test_indices):,} "
                "test images. If that is too many, add negative examples."
                for name, count in zip(new_classes, prediction_counts[len(parent_classes) :], strict=True)
            ]
        return {"update": metrics, "changes": [*lines, *_describe_update(merge_result, metrics)]}

    title = f"{parent.directory.path.name}, updated"
    origin = RunOrigin(title, parent.get_data_source(old_data), metrics_callback=compute_metrics)
    return build_child_job(parent, recipe, merged_data, model, search_result, device), origin


def _open_examples(parent: ParentRun, data: Any, group: str | None = None, **options: Any) -> ImageDataset:
    """Open the new examples. Raise if `group` conflicts with the parent run's grouping."""
    image_index = parent.directory.read_index()
    model_card = parent.model_card
    grouping = image_index.grouping if image_index else parent.recipe.data.get("group")
    options["format"] = options.get("format") or find_run_format(parent.directory, data)
    default_data = open_with_run_grouping(data, model_card, grouping, **options)
    if group is None:
        return default_data.resplit()
    grouped_data = open_with_run_grouping(data, model_card, grouping, group=group, **options)
    has_groups = image_index is None or any(image.group for image in image_index.images)
    if (
        has_groups
        and default_data.grouping == grouping
        and default_data.user_groups not in (None, grouped_data.user_groups)
    ):
        raise OptionError(
            f"{parent.directory} was split by {grouping or 'its group column'}, which the new examples have, "
            f"so they cannot be grouped by {group}. Omit --group, or train a new run."
        )
    return grouped_data.resplit()


def _add_inferred_group_column(new_data: ImageDataset, group_names: set[str], recipe: Recipe) -> ImageDataset:
    """Store in `columns` each example's inferred group: one of the run's `group_names`, or a new one."""
    # `duplicates="pixels"` avoids downloading the feature model's weights for a few examples.
    grouped_data = assign_inferred_groups(new_data, group_names).resplit(duplicates="pixels")
    grouped_data.should_infer_groups &= not recipe.data.get("group")
    new_data = new_data.resplit()
    new_data.columns = [
        {**row, **grouped_data.get_inferred_group_column(index)} for index, row in enumerate(new_data.columns)
    ]
    return new_data


def _add_class_outputs(model: nn.Module, num_classes: int, added_count: int) -> None:
    """Extend the last linear layer. New rows are the mean of the existing rows, so no prediction changes."""
    if not added_count:
        return
    last_layer = next((layer for layer in reversed([*model.modules()]) if isinstance(layer, nn.Linear)), None)
    if last_layer is None or last_layer.out_features != num_classes:
        raise ModelError(
            f"Adding classes requires a model that ends in a linear layer with {num_classes} outputs; "
            f"got {last_layer} in {type(model).__name__}. Train a new run."
        )
    for parameter in last_layer.parameters():
        values = parameter.data
        parameter.data = torch.cat([values, *[values.mean(0, keepdim=True)] * added_count])
    last_layer.out_features = num_classes + added_count
    spec = get_spec(model)
    assert spec is not None
    options = {**spec.options, "num_classes": num_classes + added_count}
    vars(model)["spec"] = dataclasses.replace(spec, options=options)


def _build_update_recipe(
    parent: ParentRun, model: nn.Module, image_count: int, has_new_classes: bool
) -> Recipe:
    """Return a recipe that keeps frozen stages frozen, and fits new outputs before fine-tuning."""
    recipe = build_finetuning_recipe(parent, model, image_count, freeze=getattr(model, "frozen_stages", 0))
    if not isinstance(model, Classifier) or not (
        has_new_classes or model.backbone_frozen or parent.recipe.crossfit
    ):
        return recipe
    if parent.recipe.crossfit:
        model.freeze()
    frozen_stage = next((stage for stage in parent.recipe.stages if stage.freeze is True), None)
    optimizer = (
        parent.recipe.get_stage_setting(frozen_stage, "optimizer")
        if frozen_stage
        else create_config("adam", lr=1e-3)
    )
    passes = math.ceil(_HEAD_STEPS * _HEAD_BATCH_SIZE / image_count)
    stage = StageConfig(
        name="head", freeze=True, batch_size=_HEAD_BATCH_SIZE, augmentations=[], passes=passes
    )
    if model.backbone_frozen:
        return parent.recipe.replace_fields(crossfit=False, epochs=1, optimizer=optimizer, stages=[stage])
    return recipe.replace_fields(
        epochs=recipe.epochs + 1, stages=[stage.replace_fields(epochs=1, optimizer=optimizer), *recipe.stages]
    )


def _describe_update(merge_result: MergeResult, metrics: NestedDict) -> list[str]:
    examples = metrics["examples"]
    example_count = len(merge_result.new_train_indices)
    lines = []
    if metrics["new_classes"]:
        lines.append(f"New classes: {format_list([*map(quote_name, metrics['new_classes'])])}.")
    if example_count:
        error_count = len(examples["wrong_after"])
        hint = " Check the labels of the rest, listed in metrics.json, or increase --epochs."
        lines.append(
            f"Correct predictions on {format_count(example_count, 'new training example')}: "
            f"{example_count - examples['wrong_before']:,} before, {example_count - error_count:,} after."
            + (hint if error_count else "")
        )
    if examples["like_held_out"]:
        lines.append(
            f"Excluded from training: {format_count(examples['like_held_out'], 'new example')} with a "
            "duplicate or group in the validation or test split."
        )
    if examples["relabelled_in_test"]:
        lines.append(
            "Both models are scored with the corrected label of "
            f"{format_count(examples['relabelled_in_test'], 'test image')}."
        )
    return lines
