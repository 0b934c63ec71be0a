"""Fitting of a patch memory to normal images, and of its threshold to their out-of-fold scores."""

import math

import numpy as np
import torch

from visionkit.engine import History
from visionkit.errors import DataError
from visionkit.evaluation.anomaly_metrics import compute_conformal_threshold, count_required_images
from visionkit.models.architectures.patch_memory import (
    PatchMemory,
    PatchMemoryDetector,
    compare_with_prototypes,
)
from visionkit.pipeline.branch_outputs import extract_branch_outputs
from visionkit.pipeline.crossfit.fold_assignment import FoldAssignment
from visionkit.pipeline.job import FitResult, MemberFit, TrainingJob
from visionkit.recipes.schema import AnomalyConfig
from visionkit.utils.formatting import format_count

# The patches that a memory is fitted to are sampled, which bounds the time and the memory of a fit.
_MIN_SAMPLE_SIZE = 16384
_PATCHES_PER_PROTOTYPE = 16
_KMEANS_ITERATION_COUNT = 2
_CHUNK_PATCH_COUNT = 4096


def assign_normal_folds(job: TrainingJob) -> FoldAssignment:
    """Return the folds of the normal training images, or raise `DataError` if none can be held out."""
    assignment = FoldAssignment.from_job(job)
    if not assignment.holdout_mask.any():
        raise DataError(
            "The threshold requires at least 2 independent normal training images; got "
            f"{format_count(len(assignment.indices), 'image')} that are duplicates or in one group. If they "
            "show different parts, pass --group none --set split.duplicates=exact."
        )
    return assignment


@torch.no_grad()
def fit_patch_memory(job: TrainingJob) -> FitResult:
    """Fit `job.model` to the training split, and return the out-of-fold scores that set its threshold."""
    model = job.model.to(job.device).eval()
    assert isinstance(model, PatchMemoryDetector)
    assignment = assign_normal_folds(job)
    indices = assignment.indices
    [outputs] = extract_branch_outputs(job, model)
    rng = np.random.default_rng(job.recipe.seed)
    scores = np.zeros(len(indices), np.float32)
    for fold in np.unique(assignment.folds[assignment.holdout_mask]):
        _fit_memory(model.memory, outputs, indices[assignment.folds != fold], rng)
        for row in np.flatnonzero(assignment.folds == fold):
            patch_values = torch.from_numpy(outputs[indices[row : row + 1]]).to(job.device).float()
            scores[row] = float(model.memory(patch_values)[0, 0])
    _fit_memory(model.memory, outputs, indices, rng)
    rate = (job.recipe.anomaly or AnomalyConfig()).false_alarm_rate
    threshold = compute_conformal_threshold(scores[assignment.holdout_mask], rate)
    model.set_threshold(threshold)
    return FitResult(
        out_of_fold=assignment.select_holdout(np.column_stack([np.ones_like(scores), scores / threshold])),
        member_fits=[MemberFit([], History(), [outputs])],
        warnings=_check_sample_size(job.data.groups[indices[assignment.holdout_mask]], rate),
        sets_threshold=True,
    )


def _fit_memory(
    memory: PatchMemory, outputs: np.ndarray, indices: np.ndarray, rng: np.random.Generator
) -> None:
    """Fit `memory` by k-means to the (num_images, num_patches * width) `outputs` at the 1-D `indices`."""
    size, width = memory.prototypes.shape
    sample_size = max(_MIN_SAMPLE_SIZE, _PATCHES_PER_PROTOTYPE * size)
    samples = [
        rng.permutation(outputs[row].reshape(-1, width))[: math.ceil(sample_size / len(indices))].copy()
        for row in rng.permutation(indices)[:sample_size, None]
    ]
    # The fit runs on the CPU, because CUDA's `index_add_` is not deterministic.
    patches = torch.from_numpy(rng.permutation(np.concatenate(samples))).float()
    mean = patches.mean(0)
    patches -= mean
    centers = patches[torch.arange(size) % len(patches)]
    for _ in range(_KMEANS_ITERATION_COUNT):
        chunks = patches.split(_CHUNK_PATCH_COUNT)
        nearest = torch.cat([compare_with_prototypes(chunk, centers).argmin(1) for chunk in chunks])
        sums = torch.zeros_like(centers).index_add_(0, nearest, patches)
        counts = torch.bincount(nearest, minlength=size)[:, None]
        centers = torch.where(counts > 0, sums / counts, centers)
    memory.mean.copy_(mean)
    memory.prototypes.copy_(centers)


def _check_sample_size(groups: np.ndarray, false_alarm_rate: float) -> list[str]:
    """Return a warning if the (num_samples,) `groups` of the held-out images are too few for the rate."""
    group_count = len(np.unique(groups))
    if group_count >= (required_count := count_required_images(false_alarm_rate)):
        return []
    hint = " If near-duplicates show different parts, --set split.duplicates=exact counts each."
    return [
        f"Too few normal images for a false alarm rate of {100 * false_alarm_rate:g}%: it requires "
        f"{required_count:,} independent ones, and the threshold was set on {group_count:,}. The rate on new "
        f"images may be about {1 / (group_count + 1):.1%}.{hint if group_count < len(groups) else ''}"
    ]
