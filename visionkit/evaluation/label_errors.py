"""Label noise detection from out-of-fold predictions."""

import numpy as np
from numpy.typing import ArrayLike

from visionkit.evaluation.arrays import Floats, Indices, validate_model_outputs


def rank_label_errors(labels: ArrayLike, out_of_fold_probabilities: ArrayLike) -> tuple[Indices, Floats]:
    """Return the (num_samples,) sample indices, most probable label error first, and their error scores.

    The score is `(1 + highest probability of another class - probability of the label) / 2`. Above 0.5,
    the model prefers another class. An ambiguous image with no dominant class scores near 0.5.

    Args:
        labels: Annotated class indices, shape (num_samples,).
        out_of_fold_probabilities: Shape (num_samples, num_classes). Each row comes from a model that was
            not trained on that sample.
    """
    targets, probabilities = validate_model_outputs(
        labels, out_of_fold_probabilities, "out_of_fold_probabilities"
    )
    label_probabilities = probabilities[np.arange(len(targets)), targets]
    is_alternative = np.arange(probabilities.shape[1]) != targets[:, None]
    error_scores = (1 + probabilities.max(axis=1, where=is_alternative, initial=0) - label_probabilities) / 2
    # `label_probabilities` breaks ties between scores that have rounded to 1.
    order = np.lexsort((label_probabilities, -error_scores))
    return order, error_scores[order]
