"""Closed-form ridge regression. On frozen features it outperforms SGD and needs no learning rate."""

from typing import NamedTuple

import numpy as np
import torch

from visionkit.evaluation.arrays import UNKNOWN_LABEL

_IMPUTATION_ITERATIONS = 40
_MIN_RELATIVE_STD = 0.1


class RidgeModel(NamedTuple):
    """A linear model: `weight` has shape (num_classes, num_features), and `bias` (num_classes,)."""

    weight: np.ndarray
    bias: np.ndarray

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Return (num_samples, num_classes) scores for float32 `features` (num_samples, num_features)."""
        return (torch.from_numpy(features) @ torch.from_numpy(self.weight).T).numpy() + self.bias


def clip_feature_std[Array: (np.ndarray, torch.Tensor)](std: Array) -> Array:
    """Return the (num_features,) `std` with a floor, which bounds the scaling of near-constant features."""
    return std.clip(min=_MIN_RELATIVE_STD * std.mean() + 1e-6)


def fit_ridge(
    features: np.ndarray,
    targets: np.ndarray,
    *,
    strength: float,
    total_variance: float | None = None,
    sample_weights: np.ndarray | None = None,
    inner_products: np.ndarray | None = None,
) -> RidgeModel:
    """Fit least squares to the observed targets, with an L2 penalty of `strength * total_variance`.

    Unobserved targets are imputed iteratively with the model's own predictions, until they have no residual.
    Imputation needs one factorization, whereas omitting those targets would need one for each class.

    Args:
        features: Shape (num_samples, num_features).
        targets: Shape (num_samples, num_classes), with values 1, 0 or `UNKNOWN_LABEL`.
        strength: The penalty relative to `total_variance`, so that it does not depend on the feature scale.
        total_variance: The sum of the feature variances, measured by default. For normalized features, pass
            the nominal value, so that all folds have the same penalty.
        sample_weights: Shape (num_samples,); 1 by default.
        inner_products: `features @ features.T`, if it is known and the features have a mean near 0. It saves
            most of the time when there are fewer samples than features.
    """
    if total_variance is None:
        total_variance = float(features.var(axis=0).sum()) + 1e-6
    if sample_weights is None:
        sample_weights = np.ones(len(features))
    design_matrix, labels, weights = (
        torch.tensor(array, dtype=torch.float32) for array in (features, targets, sample_weights)
    )
    is_observed = labels != UNKNOWN_LABEL
    weight_fractions = weights / weights.sum()
    root_weights = weights.sqrt()[:, None]
    feature_mean = weight_fractions @ design_matrix
    design_matrix.sub_(feature_mean).mul_(root_weights)
    is_dual = len(design_matrix) < design_matrix.shape[1]
    if is_dual and inner_products is not None:
        products = torch.from_numpy(inner_products)
        products = products - weight_fractions @ products
        gram_matrix = (products - products @ weight_fractions[:, None]) * root_weights * root_weights.T
    else:
        gram_matrix = design_matrix @ design_matrix.T if is_dual else design_matrix.T @ design_matrix
    gram_matrix.diagonal().add_(strength * total_variance)
    cholesky_factor = torch.linalg.cholesky(gram_matrix)
    imputed_targets = (
        weight_fractions @ (labels * is_observed) / (weight_fractions @ is_observed.float()).clamp_min(1e-9)
    )
    for _ in range(1 if is_observed.all() else _IMPUTATION_ITERATIONS):
        filled_targets = torch.where(is_observed, labels, imputed_targets)
        target_mean = weight_fractions @ filled_targets
        centered_targets = (filled_targets - target_mean) * root_weights
        if is_dual:
            weight = design_matrix.T @ torch.cholesky_solve(centered_targets, cholesky_factor)
        else:
            weight = torch.cholesky_solve(design_matrix.T @ centered_targets, cholesky_factor)
        if not is_observed.all():
            imputed_targets = design_matrix @ weight / root_weights + target_mean
    return RidgeModel(weight.T.numpy(), (target_mean - feature_mean @ weight).numpy())
