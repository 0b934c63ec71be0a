"""Cross-fitted linear heads on standardized features."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from visionkit.models.label_propagation import PSEUDO_LABEL_WEIGHT
from visionkit.models.ridge import RidgeModel, clip_feature_std, fit_ridge
from visionkit.pipeline.crossfit.fold_assignment import FoldAssignment
from visionkit.pipeline.job import LinearHeadFit

_RIDGE_STRENGTH = 0.3


class PseudoLabels(NamedTuple):
    """The (num_unlabelled,) feature rows of unlabelled images, and (num_unlabelled, num_classes) targets."""

    rows: np.ndarray
    targets: np.ndarray


def fit_linear_head(
    features: np.ndarray,
    columns: slice,
    assignment: FoldAssignment,
    pseudo_labels: Mapping[int | None, PseudoLabels] | None = None,
) -> LinearHeadFit:
    """Fit heads to `columns` of the (num_rows, num_features) `features`: one overall and one per fold.

    The first rows belong to `assignment`. `pseudo_labels` adds later rows, by fold; None is the overall head.
    """
    labelled_features = features[: len(assignment.labels), columns]
    mean = labelled_features.mean(axis=0)
    std = clip_feature_std(labelled_features.std(axis=0))
    inputs = (features[:, columns] - mean) / std
    task = assignment.task
    label_matrix = task.to_ridge_targets(assignment.labels, assignment.num_classes)
    sample_weights = task.compute_sample_weights(assignment.labels) * assignment.repeat_counts
    is_wide = len(inputs) < inputs.shape[1]
    inner_products = (torch.from_numpy(inputs) @ torch.from_numpy(inputs).T).numpy() if is_wide else None

    def fit_without_fold(fold: int | None) -> RidgeModel:
        rows = np.flatnonzero(assignment.folds != fold)
        targets = label_matrix[rows]
        weights = sample_weights[rows]
        if pseudo_labels and (added := pseudo_labels.get(fold)):
            class_weights = weights @ targets / np.maximum(targets.sum(axis=0), 1)
            weights = np.concatenate([weights, PSEUDO_LABEL_WEIGHT * added.targets @ class_weights])
            rows = np.concatenate([rows, added.rows])
            targets = np.vstack([targets, added.targets])
        return fit_ridge(
            inputs[rows],
            targets,
            strength=_RIDGE_STRENGTH,
            total_variance=inputs.shape[1],
            sample_weights=weights,
            inner_products=None if inner_products is None else inner_products[np.ix_(rows, rows)],
        )

    logits = np.zeros(label_matrix.shape, np.float32)
    for fold in np.unique(assignment.folds[assignment.folds >= 0]).tolist():
        holdout_rows = np.flatnonzero(assignment.folds == fold)
        logits[holdout_rows] = fit_without_fold(fold).predict(inputs[holdout_rows])
    weight, bias = fit_without_fold(None)
    return LinearHeadFit(columns, weight / std, bias - weight / std @ mean, logits)
