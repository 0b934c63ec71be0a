"""Per-label Platt scaling and decision thresholds, fitted to held-out multi-label predictions."""

import numpy as np

from visionkit.evaluation.arrays import UNKNOWN_LABEL, Floats, LabelMatrix, sigmoid

# Standard deviations of the Gaussian priors that shrink the log scales of labels and heads to a common value.
_LABEL_PRIOR_STD = 0.5
_HEAD_PRIOR_STD = 1.2
_MAX_ELEMENT_COUNT = 400_000
# A label is predicted at most this many times as often as it occurs, and only where its probability is this
# many times its prevalence. The prevalence bound is capped at `_MAX_THRESHOLD_FLOOR` for frequent labels.
_MAX_OVERPREDICTION = 2
_MAX_THRESHOLD_FLOOR = 0.2


def fit_platt_scaling(logits: np.ndarray, label_matrix: LabelMatrix) -> tuple[Floats, Floats]:
    """Fit Platt scaling that combines (num_heads, num_samples, num_classes) `logits` into one per label.

    Returns (num_heads, num_classes) positive scales, which share a prior, and (num_classes,) shifts.
    """
    from scipy.optimize import minimize

    stride = -(-label_matrix.size // _MAX_ELEMENT_COUNT)
    logits = logits[:, ::stride].astype(np.float64)
    label_matrix = label_matrix[::stride]
    head_count, _, label_count = logits.shape
    observed_mask = label_matrix != UNKNOWN_LABEL
    mean = logits.mean(axis=1, keepdims=True)
    std = logits.std(axis=1, keepdims=True)
    std = np.maximum(std, 0.05 * std.mean(axis=2, keepdims=True) + 1e-9)
    z_scores = (logits - mean) / std
    positive_counts = (label_matrix == 1).sum(axis=0)
    negative_counts = (label_matrix == 0).sum(axis=0)
    targets = np.where(
        label_matrix == 1, (positive_counts + 1) / (positive_counts + 2), 1 / (negative_counts + 2)
    )

    def unpack_parameters(parameters: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        head_logs, label_logs, shifts = np.split(parameters, [head_count, head_count + label_count])
        return head_logs, label_logs, shifts, np.exp(head_logs[:, None] + label_logs) / head_count

    def compute_loss_and_gradient(parameters: Floats) -> tuple[float, Floats]:
        head_logs, label_logs, shifts, scales = unpack_parameters(parameters)
        scaled_logits = np.einsum("knc,kc->nc", z_scores, scales) + shifts
        head_deviations = head_logs - head_logs.mean()
        loss = np.sum(np.logaddexp(0, scaled_logits) - targets * scaled_logits, where=observed_mask)
        loss += (
            head_deviations @ head_deviations / _HEAD_PRIOR_STD**2
            + label_logs @ label_logs / _LABEL_PRIOR_STD**2
        ) / 2
        residuals = (sigmoid(scaled_logits) - targets) * observed_mask
        scale_gradient = np.einsum("knc,nc->kc", z_scores, residuals) * scales
        head_gradient = scale_gradient.sum(1) + head_deviations / _HEAD_PRIOR_STD**2
        label_gradient = scale_gradient.sum(0) + label_logs / _LABEL_PRIOR_STD**2
        return loss, np.concatenate([head_gradient, label_gradient, residuals.sum(0)])

    initial_parameters = np.concatenate(
        [np.zeros(head_count + label_count), np.log((positive_counts + 1) / (negative_counts + 1))]
    )
    bounds = [(-6.0, 5.0)] * (head_count + label_count) + [(-60.0, 60.0)] * label_count
    solution = minimize(
        compute_loss_and_gradient, initial_parameters, jac=True, method="L-BFGS-B", bounds=bounds
    )
    *_, shifts, scales = unpack_parameters(solution.x)
    scales = scales / std[:, 0]
    return scales, shifts - (scales * mean[:, 0]).sum(axis=0)


def select_f1_thresholds(probabilities: Floats) -> Floats:
    """Return the (num_classes,) thresholds that maximize expected F1. Each optimum equals half that F1.

    `probabilities`, of shape (num_samples, num_classes), must be calibrated. The expected F1 has much lower
    variance than the empirical F1 of a rare label. The thresholds have lower bounds, because a rare label
    with uninformative probabilities has its maximum F1 when it is predicted for every image.
    """
    sorted_probabilities = -np.sort(-probabilities, axis=0)
    true_positives = np.cumsum(sorted_probabilities, axis=0)
    support = true_positives[-1]
    image_count, label_count = probabilities.shape
    optimal_thresholds = (true_positives / (np.arange(1, image_count + 1)[:, None] + support)).max(axis=0)
    max_counts = np.ceil(_MAX_OVERPREDICTION * support).astype(np.intp)
    count_floor = np.pad(sorted_probabilities, [(0, 1), (0, 0)])[
        max_counts.clip(max=image_count), range(label_count)
    ]
    prevalence_floor = np.minimum(_MAX_OVERPREDICTION * support / image_count, _MAX_THRESHOLD_FLOOR)
    return np.max([optimal_thresholds, count_floor, prevalence_floor], axis=0)
