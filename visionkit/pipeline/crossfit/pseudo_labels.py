"""Refitting of cross-fitted linear heads with pseudo-labelled images.

Each fold has its own pseudo-labels, which depend on neither its labels nor the images that are related to it,
so that the out-of-fold predictions stay free of leakage.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from visionkit.datasets import ImageDataset
from visionkit.datasets.unlabelled import UnlabelledImages, load_unlabelled_images
from visionkit.models import Classifier
from visionkit.models.label_propagation import (
    compute_kernel,
    find_similar_images,
    infer_pseudo_labels,
    whiten_kernel,
)
from visionkit.pipeline.branch_outputs import extract_branch_outputs, gather_global_features
from visionkit.pipeline.crossfit.augmented_views import extract_view_features
from visionkit.pipeline.crossfit.fitting import crossfit_head, require_linear_view
from visionkit.pipeline.crossfit.fold_assignment import FoldAssignment
from visionkit.pipeline.crossfit.linear_heads import PseudoLabels, fit_linear_head
from visionkit.pipeline.job import FitResult, LinearHeadFit, MemberFit, TrainingJob

# The time of label propagation is cubic in the number of images.
_MAX_LABELLED_COUNT = 2000
_MAX_UNLABELLED_COUNT = 2000
# With fewer similar images, those that pass the similarity test are mostly its false positives.
_MIN_SIMILAR_COUNT = 10
_MIN_SIMILAR_FRACTION = 0.1


def find_obstacle(dataset: ImageDataset) -> str | None:
    """Return why pseudo-labels do not apply to `dataset`, or None if they do."""
    if dataset.labels.ndim > 1 or dataset.labels.dtype.kind == "f":
        return f"they require one class for each image; got the task {dataset.task.name}"
    if (image_count := len(dataset.splits["train"]) + len(dataset.splits["val"])) > _MAX_LABELLED_COUNT:
        return f"they are tried with at most {_MAX_LABELLED_COUNT:,} labelled images; got {image_count:,}"
    return None


def refit_with_pseudo_labels(job: TrainingJob, fit_result: FitResult) -> tuple[FitResult | None, str]:
    """Refit the head of the cross-fitted `job.model` in place, and describe which images were used.

    The images are those of `job.recipe.unlabelled` and the unlabelled rows of `job.data`. If none is usable,
    the model is unchanged and the result is None.
    """
    images = load_unlabelled_images(job.data, job.recipe.unlabelled or None, max_count=_MAX_UNLABELLED_COUNT)
    if images is None:
        return None, "There are no unlabelled images."
    if not len(images.indices):
        return None, images.format_summary()
    finetuned_count = len(job.recipe.finetuned_members or ())
    members = require_linear_view(job).list_members()
    member_fits, images = _refit_members(
        dataclasses.replace(job, data=job.data.merge_train_and_val()),
        members[: len(members) - finetuned_count],
        list(fit_result.member_fits),
        images,
    )
    if not len(images.indices):
        return None, images.format_summary()
    refit_result = crossfit_head(job, use_validation=bool(finetuned_count), known_fits=member_fits)
    return refit_result, images.format_summary()


def _refit_members(
    job: TrainingJob, members: Sequence[Classifier], member_fits: list[MemberFit], images: UnlabelledImages
) -> tuple[list[MemberFit], UnlabelledImages]:
    """Return `member_fits` with new linear heads for `members`, and the images that were used."""
    assignment = FoldAssignment.from_job(job)
    labelled_count = len(assignment.indices)
    member_features = [
        np.vstack([
            gather_global_features(member, fit.cached_outputs, assignment.indices),
            gather_global_features(member, extract_branch_outputs(job, member, images), images.indices),
        ])
        for member, fit in zip(members, member_fits, strict=False)
    ]  # fmt: skip
    blocks = [
        features[:, columns]
        for member, features in zip(members, member_features, strict=True)
        for columns in member.feature_slices
    ]
    similar_mask = find_similar_images(blocks, job.data.groups[assignment.indices])
    if similar_mask.sum() < max(_MIN_SIMILAR_COUNT, _MIN_SIMILAR_FRACTION * len(similar_mask)):
        reason = "too_few" if len(similar_mask) < _MIN_SIMILAR_COUNT else "out_of_distribution"
        return member_fits, images.exclude_images(np.ones_like(similar_mask), reason)
    images = images.exclude_images(~similar_mask, "out_of_distribution")
    rows_by_fold = {
        int(fold): np.flatnonzero(~images.find_related(assignment.indices[assignment.folds == fold]))
        for fold in np.unique(assignment.folds[assignment.folds >= 0])
    }
    # All members share the pseudo-labels, because the errors of different backbones partly cancel.
    node_mask = np.concatenate([np.ones(labelled_count, bool), similar_mask])
    kernel = compute_kernel([block[node_mask] for block in blocks])
    pseudo_labels = infer_fold_pseudo_labels(kernel, assignment, rows_by_fold)
    for index, (member, features) in enumerate(zip(members, member_features, strict=True)):
        labelled_features, unlabelled_features = np.split(features, [labelled_count])
        heads = fit_heads(
            labelled_features,
            unlabelled_features[similar_mask],
            member.feature_slices,
            assignment,
            pseudo_labels,
            extract_view_features(job, member) if member.uses_augmented_views else [],
        )
        fit = member_fits[index]
        member_fits[index] = fit._replace(heads=[*heads, *fit.heads[len(heads) :]])  # keep the patch head
    return member_fits, images


def infer_fold_pseudo_labels(
    kernel: np.ndarray, assignment: FoldAssignment, rows_by_fold: Mapping[int, np.ndarray]
) -> dict[int | None, PseudoLabels]:
    """Return the pseudo-labels of each fold's head, and under None those of the overall head.

    `kernel` has shape (num_images, num_images), labelled images first. `rows_by_fold` has the unlabelled
    images that may train each fold's head. Its rows, and the result's, count from the first of them.
    """
    labelled_count = len(assignment.indices)
    graph_kernel = whiten_kernel(kernel)
    label_matrix = assignment.task.to_ridge_targets(assignment.labels, assignment.num_classes)
    pseudo_labels: dict[int | None, PseudoLabels] = {}
    for fold, rows in [*rows_by_fold.items(), (None, np.arange(len(kernel) - labelled_count))]:
        if len(rows):
            labelled_rows = np.flatnonzero(assignment.folds != fold)
            nodes = np.concatenate([labelled_rows, labelled_count + rows])
            pairs = np.ix_(nodes, nodes)
            targets = infer_pseudo_labels(kernel[pairs], graph_kernel[pairs], label_matrix[labelled_rows])
            pseudo_labels[fold] = PseudoLabels(rows, targets)
    return pseudo_labels


def fit_heads(
    features: np.ndarray,
    unlabelled_features: np.ndarray,
    feature_slices: Sequence[slice],
    assignment: FoldAssignment,
    pseudo_labels: Mapping[int | None, PseudoLabels],
    view_features: Sequence[np.ndarray] = (),
) -> list[LinearHeadFit]:
    """Fit a head to each slice of the (num_samples, num_features) `features` and `unlabelled_features`.

    `pseudo_labels` refer to the rows of the latter. `view_features` are augmented views of the former.
    """
    all_features = np.vstack([features, *view_features, unlabelled_features])
    assignment = assignment.repeat_samples(1 + len(view_features))
    offset = len(assignment.indices)
    shifted_labels = {
        fold: labels._replace(rows=offset + labels.rows) for fold, labels in pseudo_labels.items()
    }
    heads = (fit_linear_head(all_features, columns, assignment, shifted_labels) for columns in feature_slices)
    return [dataclasses.replace(head, logits=head.logits[: len(features)]) for head in heads]
