"""Fitting of the factors and biases that combine the logits of several heads in a weighted sum."""

import numpy as np

from visionkit.evaluation.arrays import sample_from_strata, softmax
from visionkit.evaluation.basic_metrics import quick_scores
from visionkit.evaluation.calibration import fit_temperature
from visionkit.evaluation.multilabel_calibration import fit_platt_scaling

Blend = tuple[np.ndarray, np.ndarray]

# Each logit is reduced by this factor times log(class count); otherwise rare classes are seldom predicted.
_LOGIT_ADJUSTMENT = 0.3
# The maximum `prior_exponent`. Weighted by `sample_weights`, the class prior is proportional to count**0.5.
_MAX_PRIOR_EXPONENT = 0.5
_MASKED_LOGIT = -1e4
_MAX_LOGIT_COUNT = 200_000
# The factor of each head's logits when there are no held-out samples to fit it.
_DEFAULT_FACTOR = 2.0
# In standard deviations of the labels. Larger residuals count linearly, so that outliers have little effect.
_HUBER_DELTA = 0.5


def fit_multilabel_blend(logits: np.ndarray, labels: np.ndarray, indices: np.ndarray) -> Blend:
    """Fit (num_heads, num_samples, num_classes) `logits` to the label matrix `labels` on the rows `indices`.

    Return (num_heads, num_classes) factors and (num_classes,) biases. A label without both a positive and a
    negative sample in `indices` gets the median factor.
    """
    label_matrix = labels[indices]
    is_fittable = (label_matrix == 1).any(axis=0) & (label_matrix == 0).any(axis=0)
    factors = np.full(logits.shape[::2], _DEFAULT_FACTOR)
    biases = np.zeros(logits.shape[2])
    if is_fittable.any():
        factors[:, is_fittable], biases[is_fittable] = fit_platt_scaling(
            logits[:, indices][..., is_fittable], label_matrix[:, is_fittable]
        )
        factors[:, ~is_fittable] = np.median(factors[:, is_fittable], axis=1, keepdims=True)
    odds = ((labels == 1).sum(axis=0) + 0.5) / ((labels == 0).sum(axis=0) + 0.5)
    return factors, np.where(is_fittable, biases, np.log(odds) - (factors * logits.mean(axis=1)).sum(axis=0))


def fit_regression_blend(outputs: np.ndarray, targets: np.ndarray) -> Blend:
    """Fit held-out (num_heads, num_samples) `outputs` to the standardized (num_samples,) `targets`.

    Return (num_heads, 1) non-negative factors and a (1,) bias. With few samples, they stay near the average.
    """
    from scipy.optimize import least_squares

    average = np.append(np.full(len(outputs), 1 / len(outputs)), 0.0)
    design_matrix = np.column_stack([outputs.T, np.ones(len(targets))])
    solution = least_squares(
        lambda factors: np.append(design_matrix @ factors - targets, factors - average),
        average,
        bounds=([*[0.0] * len(outputs), -np.inf], np.inf),
        loss="huber",
        f_scale=_HUBER_DELTA,
    ).x
    return solution[:-1, None], solution[-1:]


def fit_multiclass_blend(
    logits: np.ndarray, labels: np.ndarray, indices: np.ndarray, sample_weights: np.ndarray
) -> Blend:
    """Return (num_heads, 1) factors and (num_classes,) biases, fitted on the samples `indices`.

    `logits` has shape (num_heads, num_samples, num_classes); `labels` and `sample_weights` (num_samples,).
    """
    class_counts = np.bincount(labels, minlength=logits.shape[2])
    log_counts = np.log(np.maximum(class_counts, 1))
    if len(indices):
        centered_logits = logits - logits.mean(axis=2, keepdims=True)
        factors, prior_exponent = _fit_factors(centered_logits, log_counts, labels, sample_weights, indices)
        biases = (prior_exponent - _LOGIT_ADJUSTMENT) * log_counts
    else:  # `_LOGIT_ADJUSTMENT` is omitted, because it could dominate uncalibrated `logits`
        factors = np.full(len(logits), _DEFAULT_FACTOR)
        biases = np.zeros_like(log_counts)
    return factors[:, None], np.where(class_counts > 0, biases, _MASKED_LOGIT)


def _fit_factors(
    logits: np.ndarray,
    log_counts: np.ndarray,
    labels: np.ndarray,
    sample_weights: np.ndarray,
    indices: np.ndarray,
) -> tuple[np.ndarray, float]:
    """Fit a factor for each head's logits, and the coefficient of `log_counts`, on the samples `indices`.

    An inaccurate head's small factor also scales down the class prior in its bias. `prior_exponent` restores
    the prior; otherwise `_LOGIT_ADJUSTMENT` would dominate and the rarest class would always be predicted.
    With few samples, the factors stay close to a uniform average of temperature-scaled heads.
    `log_counts` has shape (num_classes,). The other shapes are as in `fit_multiclass_blend`.
    """
    from scipy.optimize import minimize

    num_classes = len(log_counts)
    max_count = max(_MAX_LOGIT_COUNT // num_classes, 2 * num_classes)
    indices = sample_from_strata(indices, labels[indices], max_count)
    logits = logits[:, indices]
    labels = labels[indices]
    weights = sample_weights[indices]
    scales = [1 / (head_logits.std() + 1e-9) for head_logits in logits]
    temperatures = [fit_temperature(x * scale, labels) for x, scale in zip(logits, scales, strict=True)]
    initial_log_factors = np.log([s / t / len(logits) for s, t in zip(scales, temperatures, strict=True)])
    # Label smoothing as in `fit_temperature`: on separable data the factors would otherwise diverge.
    smoothing = 1 / (len(indices) + 2)
    targets = np.where(np.eye(num_classes)[labels], 1 - smoothing, smoothing / (num_classes - 1))

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        offsets = parameters[:-1]
        prior_exponent = parameters[-1]
        factors = np.exp(initial_log_factors + offsets)
        deviations = offsets - offsets.mean()
        probabilities = softmax(np.tensordot(factors, logits, 1) + prior_exponent * log_counts)
        loss = -weights @ (targets * np.log(probabilities + 1e-300)).sum(axis=1) + deviations @ deviations / 3
        residuals = (probabilities - targets) * weights[:, None]
        offset_gradient = factors * np.tensordot(logits, residuals, 2) + 2 * deviations / 3
        return loss, np.append(offset_gradient, residuals.sum(axis=0) @ log_counts)

    # A class with one group is never held out, so suppressing it with `prior_exponent` reduces the loss.
    # Scale the upper bound by `relative_error`, because accurate heads need no class prior.
    predictions = np.tensordot(np.exp(initial_log_factors), logits, 1).argmax(axis=1)
    balanced_error = 1 - quick_scores(labels, predictions, num_classes)["balanced_accuracy"]
    chance_error = 1 - 1 / len(np.unique(labels))
    relative_error = balanced_error / chance_error if balanced_error < chance_error else 1.0
    bounds = [(-8.0, 4.0)] * len(logits) + [(0.0, _MAX_PRIOR_EXPONENT * relative_error)]
    solution = minimize(compute_loss, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds).x
    return np.exp(initial_log_factors + solution[:-1]), float(solution[-1])
