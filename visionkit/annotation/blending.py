"""Adaptation of a trained model's predictions to the labels of a review session.

The linear probe knows only the labelled classes, so it cannot simply be averaged with the model. Instead,
the model's errors on labelled images are propagated to similar images, which leaves the predictions nearly
unchanged when the user confirms them. The probe gets weight only as far as it outperforms the model.
"""

import numpy as np

from visionkit.annotation.linear_probe import ProbePredictions, TrainingLabels
from visionkit.evaluation.arrays import UNKNOWN_LABEL

_RIDGE_STRENGTH = 1.0
# The label count of a class at which the probe gets half of its weight for that class.
_HALF_WEIGHT_LABEL_COUNT = 5
# Added to the number of disagreements, so that the first few give the probe little weight.
_PRIOR_DISAGREEMENT_COUNT = 3
_DECISION_MARGIN = 0.05


def blend_predictions(
    model_probabilities: np.ndarray,
    model_matrix: np.ndarray,
    embeddings: np.ndarray,
    labels: TrainingLabels,
    probe: ProbePredictions | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (num_images, num_classes) probabilities and predicted labels for `labels.classes`.

    Args:
        model_probabilities: Shape (num_images, num_classes). It is zero in the rows that the model did not
            predict, and in the columns of classes that the model lacks.
        model_matrix: Shape (num_images, num_classes); the labels that the model's thresholds select.
        embeddings: Shape (num_images, dim).
        probe: Its classes are a prefix of `labels.classes`.
    """
    predicted_mask = model_probabilities.any(axis=1)
    model_scores = _apply_model_decisions(model_probabilities, model_matrix, labels)
    probe_probabilities = np.zeros_like(model_probabilities)
    if probe:
        probe_probabilities[:, : probe.probabilities.shape[1]] = probe.probabilities
    residuals = _compute_residuals(model_scores, probe_probabilities, labels)
    train_embeddings = embeddings[labels.train_indices]
    # The ridge model has no intercept, which would shift every image towards the labelled classes.
    gram_matrix = train_embeddings.T @ train_embeddings + _RIDGE_STRENGTH * np.eye(embeddings.shape[1])
    weights = np.linalg.solve(gram_matrix, train_embeddings.T @ residuals).astype(embeddings.dtype)
    scores = (model_scores + embeddings @ weights).clip(0, 1) * predicted_mask[:, None]
    if not labels.task.is_multilabel:
        scores = _normalize_rows(scores)
    probe_weights: np.ndarray = np.zeros(1)
    if probe:
        scored_indices = probe.holdout_indices[predicted_mask[probe.holdout_indices]]
        advantage = _measure_advantage(probe_probabilities, model_scores, labels, scored_indices)
        probe_only_mask = ~predicted_mask
        probe_only_mask[labels.train_indices] = True  # only the probe predicts these out of fold
        probe_weights = np.where(probe_only_mask[:, None], 1, advantage * _compute_coverage(scores, labels))
    scores = probe_weights * probe_probabilities + (1 - probe_weights) * scores
    probabilities = scores + (1 - probe_weights) * (model_probabilities - model_scores)
    return probabilities.clip(0, 1), labels.predict_label_matrix(scores)


def _apply_model_decisions(
    probabilities: np.ndarray, model_matrix: np.ndarray, labels: TrainingLabels
) -> np.ndarray:
    """Return scores for which the default rule selects `model_matrix`; all are (num_images, num_classes)."""
    override_mask = labels.predict_label_matrix(probabilities) != model_matrix
    if not labels.task.is_multilabel:
        override_mask &= model_matrix.sum(axis=1, keepdims=True) == 1
    low_scores = probabilities.clip(max=0.5 - _DECISION_MARGIN)
    scores = np.where(
        override_mask, np.where(model_matrix, 0.5 + _DECISION_MARGIN, low_scores), probabilities
    )
    return scores if labels.task.is_multilabel else _normalize_rows(scores)


def _compute_coverage(scores: np.ndarray, labels: TrainingLabels) -> np.ndarray:
    """Return how well the probe knows each image's likely classes, broadcastable to the shape of `scores`."""
    label_counts = (labels.label_matrix == 1).sum(axis=0)
    class_weights = label_counts / (label_counts + _HALF_WEIGHT_LABEL_COUNT)
    image_weights: np.ndarray = _normalize_rows(scores) @ class_weights[:, None]
    image_weights *= image_weights.mean()  # wins on a few classes say little about the whole pool
    return np.minimum(image_weights, class_weights) if labels.task.is_multilabel else image_weights


def _compute_residuals(
    model_probabilities: np.ndarray, probe_probabilities: np.ndarray, labels: TrainingLabels
) -> np.ndarray:
    """Return the model's (num_labelled, num_classes) errors. Both arrays are (num_images, num_classes)."""
    targets = labels.label_matrix[labels.train_indices]
    probabilities = model_probabilities[labels.train_indices]
    # The model skips the dataset's labelled images. Assume that it is correct on its own classes, and that it
    # mistakes any other class for the same classes as the probe does.
    model_class_mask = model_probabilities.any(axis=0)
    imputed = ((targets == 1) & model_class_mask).astype(float)
    if not labels.task.is_multilabel:
        confused = _normalize_rows(probe_probabilities[labels.train_indices] * model_class_mask)
        imputed = np.where(imputed.any(axis=1, keepdims=True), imputed, confused)
    probabilities = np.where(probabilities.any(axis=1, keepdims=True), probabilities, imputed)
    return np.where(targets == UNKNOWN_LABEL, 0, targets - probabilities)


def _measure_advantage(
    probe_probabilities: np.ndarray,
    model_probabilities: np.ndarray,
    labels: TrainingLabels,
    indices: np.ndarray,
) -> float:
    """Return the probe's net wins as a fraction of its disagreements with the model on the (n,) `indices`."""
    targets = labels.label_matrix[indices]
    scored_mask = targets != UNKNOWN_LABEL if labels.task.is_multilabel else targets == 1
    probe_is_correct, model_is_correct = (
        (labels.predict_label_matrix(probabilities[indices]) == targets)[scored_mask]
        for probabilities in (probe_probabilities, model_probabilities)
    )
    net_win_count = max(0, probe_is_correct.sum() - model_is_correct.sum())
    return float(net_win_count / ((probe_is_correct != model_is_correct).sum() + _PRIOR_DISAGREEMENT_COUNT))


def _normalize_rows(probabilities: np.ndarray) -> np.ndarray:
    return probabilities / probabilities.sum(axis=1, keepdims=True).clip(1e-9)
