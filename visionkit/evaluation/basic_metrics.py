"""Accuracy, balanced accuracy and macro F1, with scikit-learn's treatment of absent classes."""

import numpy as np
from numpy.typing import ArrayLike

from visionkit.evaluation.arrays import Floats, Indices, Mask, validate_class_indices
from visionkit.evaluation.intervals import Estimate


def quick_scores(labels: ArrayLike, predicted: ArrayLike, num_classes: int) -> dict[str, float]:
    """Compute `accuracy`, `balanced_accuracy` and `macro_f1`, without confidence intervals.

    This is fast enough to call every epoch. Balanced accuracy averages over the classes in `labels`, and
    macro F1 over those in `labels` or `predicted`.

    Args:
        labels: True class indices, shape (num_samples,).
        predicted: Predicted class indices, shape (num_samples,).
        num_classes: The number of classes.
    """
    targets = validate_class_indices(labels, num_classes)
    predictions = validate_class_indices(predicted, num_classes, len(targets), "predicted")
    support, f1_denominators, recall, f1 = _compute_class_statistics(targets, predictions)
    return {
        "accuracy": float(np.mean(targets == predictions)),
        "balanced_accuracy": float(recall.sum() / np.count_nonzero(support)),
        "macro_f1": float(f1.sum() / np.count_nonzero(f1_denominators)),
    }


def estimate_multiclass_metrics(
    labels: Indices, predicted: Indices, num_classes: int, class_mask: Mask | None = None
) -> dict[str, Estimate]:
    """Return an `Estimate` for each metric of `quick_scores`.

    `class_mask`, of shape (num_classes,), restricts the macro averages. It must select a class in `labels`.
    `labels` and `predicted` have shape (num_samples,).
    """
    metrics = quick_scores(labels, predicted, num_classes)
    support, f1_denominators, recall, f1 = _compute_class_statistics(labels, predicted)
    recall_mask = support > 0
    f1_mask = f1_denominators > 0
    if class_mask is not None:
        recall_mask &= class_mask[: len(support)]
        f1_mask &= class_mask[: len(support)]
        metrics["balanced_accuracy"] = float(recall[recall_mask].mean())
        metrics["macro_f1"] = float(f1[f1_mask].mean())
    correct_mask = labels == predicted
    uniform_weights = np.full(len(labels), 1 / len(labels))
    balanced_weights = recall_mask[labels] / (support[labels] * recall_mask.sum())
    # A sample influences the F1 of both its true class and its predicted class.
    f1_influence = sum(
        f1_mask[indices] * (correct_mask - f1[indices]) / f1_denominators[indices]
        for indices in (labels, predicted)
    )
    influence_and_weights = {
        "accuracy": (uniform_weights * (correct_mask - metrics["accuracy"]), uniform_weights),
        "balanced_accuracy": (balanced_weights * (correct_mask - recall[labels]), balanced_weights),
        "macro_f1": (f1_influence / f1_mask.sum(), balanced_weights),
    }
    return {name: Estimate(metrics[name], *arrays) for name, arrays in influence_and_weights.items()}


def _compute_class_statistics(
    labels: Indices, predictions: Indices
) -> tuple[Indices, Indices, Floats, Floats]:
    """Return the (num_classes,) support, 2 TP + FP + FN, recall and F1 for (num_samples,) inputs."""
    num_classes = max(labels.max(), predictions.max()) + 1
    support = np.bincount(labels, minlength=num_classes)
    f1_denominators = support + np.bincount(predictions, minlength=num_classes)
    true_positives = np.bincount(labels[labels == predictions], minlength=num_classes)
    recall = true_positives / np.maximum(support, 1)
    return support, f1_denominators, recall, 2 * true_positives / np.maximum(f1_denominators, 1)
