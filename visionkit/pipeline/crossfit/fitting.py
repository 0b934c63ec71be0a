"""Entry point of cross-fitting: extracts features, fits and blends the heads, and sets the model's head."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
import torch

from visionkit.datasets import ImageDataset
from visionkit.engine import History
from visionkit.errors import OptionError
from visionkit.models import Classifier
from visionkit.models.architectures.patch_units import PatchUnits
from visionkit.models.heads import FeatureStandardizer
from visionkit.models.linear_view import create_linear_view
from visionkit.pipeline.branch_outputs import extract_branch_outputs, gather_global_features
from visionkit.pipeline.crossfit.augmented_views import fit_augmented_heads
from visionkit.pipeline.crossfit.blending import blend_heads
from visionkit.pipeline.crossfit.fold_assignment import FoldAssignment
from visionkit.pipeline.crossfit.linear_heads import fit_linear_head
from visionkit.pipeline.crossfit.patch_heads import fit_patch_heads
from visionkit.pipeline.job import FitResult, LinearHeadFit, MemberFit, OutOfFoldLogits, TrainingJob

_CHUNK_SIZE = 512


def require_linear_view(job: TrainingJob) -> Classifier:
    """Return `job.model` as a backbone and a linear head, sharing its weights."""
    if (view := create_linear_view(job.model, job.preprocessing)) is None:
        raise OptionError(
            "In the recipe, crossfit: requires a model with a linear head; got a "
            f"{type(job.model).__name__} without one. Set crossfit=false."
        )
    return view


def extract_features(job: TrainingJob) -> np.ndarray:
    """Return the (num_train, num_features) inputs of the model's output layer, for `splits["train"]`.

    The backbone's outputs are cached, so only the first call for these images runs the network.
    """
    model = require_linear_view(job).to(job.device).eval()
    cached_outputs = extract_branch_outputs(job, model)
    indices = job.data.splits["train"]
    features = []
    for chunk in np.array_split(indices, -(-len(indices) // _CHUNK_SIZE)):
        outputs = [torch.from_numpy(array[chunk]).to(job.device).float() for array in cached_outputs]
        with torch.no_grad():
            features.append(model.head[:-1](model.compute_pooled_features(outputs)).cpu().numpy())
    return np.concatenate(features)


def set_output_layer(job: TrainingJob, weight: np.ndarray, bias: np.ndarray) -> None:
    """Set the (num_classes, num_features) `weight` and (num_classes,) `bias` of the model's output layer."""
    _copy_output_weights(require_linear_view(job), weight, bias)


@torch.no_grad()
def _copy_output_weights(model: Classifier, weight: np.ndarray, bias: np.ndarray) -> None:
    for (name, parameter), values in zip(model.head[-1].named_parameters(), (weight, bias), strict=True):
        if values.shape != parameter.shape:
            raise ValueError(f"`{name}` must have shape {tuple(parameter.shape)}; got {values.shape}.")
        parameter.copy_(torch.tensor(values))


def crossfit_head(
    job: TrainingJob,
    *,
    use_validation: bool = False,
    known_fits: Sequence[MemberFit | None] = (),
    validation_heads: Sequence[LinearHeadFit] = (),
) -> FitResult:
    """Fit the head of `job.model` on the training split of `job.data`.

    Args:
        use_validation: Also fit on the validation split. An ensemble's fine-tuned members have seen the
            training labels, so only validation images can determine their weight in the blend.
        known_fits: The earlier results of the leading members, on the same images.
        validation_heads: Further heads to blend in, which were trained without the validation images.
    """
    job.model.to(job.device).eval()
    model = require_linear_view(job)
    train_indices = job.data.splits["train"]
    if use_validation:
        job = dataclasses.replace(job, data=job.data.merge_train_and_val())
    assignment = FoldAssignment.from_job(job)
    validation_assignment = assignment.restrict_holdout(train_indices)
    members = model.list_members()
    frozen_count = len(members) - (len(job.recipe.finetuned_members or ()) if use_validation else 0)
    member_fits = [
        known_fit or _fit_member(job, member, assignment if index < frozen_count else validation_assignment)
        for index, (member, known_fit) in enumerate(itertools.zip_longest(members, known_fits))
    ]
    offsets = itertools.accumulate((member.feature_width for member in members), initial=0)
    heads = [_shift_columns(fit.heads, offset) for fit, offset in zip(member_fits, offsets, strict=False)]
    head_fit = blend_heads([*itertools.chain(*heads[:frozen_count])], assignment, model.feature_width)
    out_of_fold = assignment.select_holdout(head_fit.logits)
    validation = None
    if finetuned_heads := [*itertools.chain(*heads[frozen_count:], validation_heads)]:
        head_fit = _unmask_absent_classes(head_fit, job.data)
        head_fit = blend_heads([head_fit, *finetuned_heads], validation_assignment, model.feature_width)
        validation = validation_assignment.select_holdout(head_fit.logits)
    _set_head(model, head_fit)
    history = _concatenate_histories([fit.history for fit in member_fits if fit.history])
    return append_head_epoch(FitResult(history, 0, out_of_fold, validation, member_fits), job.data)


def append_head_epoch(fit_result: FitResult, dataset: ImageDataset) -> FitResult:
    """Return `fit_result` with a final history row, which has the scores of its held-out logits."""
    held_out = fit_result.held_out
    assert held_out is not None
    row = {"epoch": len(fit_result.history) + 1, "stage": "head"}
    history = History([*fit_result.history, row | _compute_validation_metrics(held_out, dataset)])
    return dataclasses.replace(fit_result, history=history, best_epoch=len(history))


def _fit_member(job: TrainingJob, member: Classifier, assignment: FoldAssignment) -> MemberFit:
    cached_outputs = extract_branch_outputs(job, member)
    units = getattr(member, "units", None)
    features = gather_global_features(member, cached_outputs, assignment.indices)
    if member.uses_augmented_views:
        heads = fit_augmented_heads(job, member, features, assignment)
    else:
        heads = [fit_linear_head(features, columns, assignment) for columns in member.feature_slices]
    if units is None:
        return MemberFit(heads, History(), cached_outputs)
    patch_head, history = fit_patch_heads(job, units, cached_outputs[0], features.shape[1], assignment)
    heads.append(patch_head)
    if units.layout_width:
        layout_head = _fit_layout_head(units, cached_outputs[0], assignment)
        heads += _shift_columns([layout_head], patch_head.columns.stop)
    return MemberFit(heads, history, cached_outputs)


def _fit_layout_head(
    units: PatchUnits, cached_outputs: np.ndarray, assignment: FoldAssignment
) -> LinearHeadFit:
    features = np.empty((len(assignment.indices), units.layout_width), np.float32)
    for row, index in enumerate(assignment.indices):
        patches = torch.tensor(cached_outputs[index][: units.patch_value_count], dtype=torch.float32)
        features[row] = units.compute_layout_features(patches.view(1, -1, units.layer.in_features)).numpy()
    return fit_linear_head(features, slice(0, units.layout_width), assignment)


def _concatenate_histories(histories: list[History]) -> History:
    """Return one history in which each member has its own stage name, so that plots separate them."""
    rows = (
        row | {"stage": f"{row['stage']} {number}"} if number > 1 else row
        for number, history in enumerate(histories, 1)
        for row in history
    )
    return History(row | {"epoch": epoch} for epoch, row in enumerate(rows, 1))


def _shift_columns(heads: list[LinearHeadFit], offset: int) -> list[LinearHeadFit]:
    return [
        dataclasses.replace(head, columns=slice(head.columns.start + offset, head.columns.stop + offset))
        for head in heads
    ]


def _unmask_absent_classes(head_fit: LinearHeadFit, dataset: ImageDataset) -> LinearHeadFit:
    """Zero the logits of classes without images, whose masking would distort a second blend."""
    is_present = dataset.counts(dataset.splits["train"]) > 0
    return dataclasses.replace(head_fit, logits=np.where(is_present, head_fit.logits, 0))


def _set_head(model: Classifier, head_fit: LinearHeadFit) -> None:
    if isinstance(model.head[0], FeatureStandardizer):
        model.standardize_features(torch.zeros(model.feature_width), torch.ones(model.feature_width))
    _copy_output_weights(model, head_fit.weight, head_fit.bias)


def _compute_validation_metrics(out_of_fold: OutOfFoldLogits, dataset: ImageDataset) -> dict[str, float]:
    if not len(out_of_fold.indices):
        return {}
    task = dataset.task
    targets = dataset.labels[out_of_fold.indices]
    probabilities, predictions = task.predict_uncalibrated(out_of_fold.logits)
    scores = {
        "loss": float(task.compute_losses(targets, probabilities).mean()),
        **task.compute_metrics(targets, probabilities, predictions),
    }
    return {f"val_{name}": value for name, value in scores.items()}
