"""Blending of several heads into one: a weighted sum of logits, fitted on out-of-fold predictions."""

import functools

import numpy as np

from visionkit.pipeline.crossfit.fold_assignment import FoldAssignment
from visionkit.pipeline.job import LinearHeadFit


def blend_heads(
    head_fits: list[LinearHeadFit], assignment: FoldAssignment, feature_width: int
) -> LinearHeadFit:
    """Merge `head_fits` into one head. Each fold's blend factors are fitted on the other folds."""
    logits = np.stack([head_fit.logits for head_fit in head_fits])
    fit_blend = functools.partial(assignment.task.fit_blend, logits, assignment.labels)
    holdout_indices = np.flatnonzero(assignment.holdout_mask)
    blended_logits = np.zeros_like(logits[0])
    for fold in np.unique(assignment.folds[holdout_indices]):
        fold_mask = assignment.folds == fold
        factors, biases = fit_blend(holdout_indices[~fold_mask[holdout_indices]])
        blended_logits[fold_mask] = (factors[:, None] * logits[:, fold_mask]).sum(axis=0) + biases
    factors, bias = fit_blend(holdout_indices)
    weight = np.zeros((assignment.num_classes, feature_width))
    for factor, head_fit in zip(factors, head_fits, strict=True):
        weight[:, head_fit.columns] += factor[:, None] * head_fit.weight
        bias = bias + factor * head_fit.bias
    return LinearHeadFit(slice(0, feature_width), weight, bias, blended_logits)
