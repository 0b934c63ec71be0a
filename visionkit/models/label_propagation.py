"""Pseudo-labels for unlabelled images, from label propagation and self-training on frozen features."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from visionkit.models.ridge import clip_feature_std

# The weight of a pseudo-label in a loss, relative to a label.
PSEUDO_LABEL_WEIGHT = 0.15
_NEIGHBOR_COUNT = 5
_WHITENED_COMPONENT_COUNT = 30
_ONE_WAY_EDGE_WEIGHT = 0.1
_PROPAGATION_FACTOR = 0.9
_RIDGE_STRENGTH = 0.4
_SELF_TRAINING_ITERATIONS = 3
_INVERSE_TEMPERATURE = 3
_BALANCING_ITERATIONS = 10
# Below 1, the class frequencies of the pseudo-labels may differ from those of the labels.
_BALANCING_EXPONENT = 0.9
# The fraction of the labelled images that `find_similar_images` would accept.
_SIMILARITY_QUANTILE = 0.9


def find_similar_images(blocks: Sequence[np.ndarray], groups: np.ndarray) -> np.ndarray:
    """Return a (num_unlabelled,) mask of the images that are as near to a labelled image as those are.

    Args:
        blocks: Feature arrays of shape (num_labelled + num_unlabelled, num_features), labelled rows first.
        groups: The (num_labelled,) group ids. A labelled image is compared only with other groups.
    """
    labelled_count = len(groups)
    unit_blocks = (functional.normalize(torch.tensor(block)) for block in blocks)
    similarities = np.sum([(block @ block[:labelled_count].T).numpy() for block in unit_blocks], axis=0)
    similarities[:labelled_count][groups[:, None] == groups] = -len(blocks)
    nearest = similarities.max(axis=1)
    return nearest[labelled_count:] >= np.quantile(nearest[:labelled_count], 1 - _SIMILARITY_QUANTILE)


def compute_kernel(blocks: Sequence[np.ndarray]) -> np.ndarray:
    """Return the (num_images, num_images) mean cosine similarity of standardized feature `blocks`."""
    kernel = torch.zeros(len(blocks[0]), len(blocks[0]))
    for block in map(torch.tensor, blocks):
        rows = functional.normalize((block - block.mean(dim=0)) / clip_feature_std(block.std(dim=0)))
        kernel.addmm_(rows, rows.T, alpha=1 / len(blocks))
    return kernel.numpy()


def whiten_kernel(kernel: np.ndarray) -> np.ndarray:
    """Return the (num_images, num_images) cosine similarity with the leading components of `kernel` whitened.

    Those components often encode lighting or background, which would otherwise determine the neighbors.
    """
    eigenvalues, eigenvectors = torch.linalg.eigh(torch.tensor(kernel))
    eigenvalues = eigenvalues.clamp_min(1e-6)
    damping = eigenvalues[-_WHITENED_COMPONENT_COUNT:][0]
    rows = functional.normalize(eigenvectors * (eigenvalues / (eigenvalues + damping)).sqrt())
    return (rows @ rows.T).numpy()


def infer_pseudo_labels(kernel: np.ndarray, graph_kernel: np.ndarray, label_matrix: np.ndarray) -> np.ndarray:
    """Return the (num_unlabelled, num_classes) class probabilities of the unlabelled images.

    The initial scores average label propagation and ridge regression. Self-training then predicts each image
    from the others only, so that a wrong pseudo-label cannot confirm itself.

    Args:
        kernel: The (num_images, num_images) result of `compute_kernel`, labelled images first.
        graph_kernel: The result of `whiten_kernel` for the same images, which determines their neighbors.
        label_matrix: The one-hot labels, of shape (num_labelled, num_classes).
    """
    similarities = torch.tensor(kernel)
    labels = torch.tensor(label_matrix, dtype=torch.float32)
    labelled_count = len(labels)
    class_frequencies = labels.mean(dim=0)
    centered_labels = labels - class_frequencies
    graph_scores = _propagate_labels(torch.tensor(graph_kernel), centered_labels)

    penalties = torch.full((len(similarities),), _RIDGE_STRENGTH / PSEUDO_LABEL_WEIGHT)
    penalties[:labelled_count] = _RIDGE_STRENGTH
    gram_matrix = similarities + 1 + penalties.diag()  # the constant acts as a bias term
    coefficients = torch.linalg.solve(gram_matrix[:labelled_count, :labelled_count], centered_labels)
    ridge_scores = gram_matrix[labelled_count:, :labelled_count] @ coefficients
    initial_scores = _standardize_scores(graph_scores) + _standardize_scores(ridge_scores)

    inverse_rows = torch.cholesky_inverse(torch.linalg.cholesky(gram_matrix))[labelled_count:]
    inverse_diagonal = inverse_rows[:, labelled_count:].diagonal()[:, None]
    probabilities = _compute_balanced_probabilities(initial_scores, class_frequencies)
    for _ in range(_SELF_TRAINING_ITERATIONS):
        targets = torch.cat([labels, probabilities]) - class_frequencies
        leave_one_out_scores = targets[labelled_count:] - inverse_rows @ targets / inverse_diagonal
        scores = initial_scores / 2 + _standardize_scores(leave_one_out_scores)
        probabilities = _compute_balanced_probabilities(scores, class_frequencies)
    return probabilities.numpy()


def _propagate_labels(similarities: Tensor, labels: Tensor) -> Tensor:
    """Diffuse the (num_labelled, num_classes) `labels` over the nearest-neighbor graph to the other nodes."""
    identity = torch.eye(len(similarities))
    neighbors = (similarities - 3 * identity).topk(min(_NEIGHBOR_COUNT, len(identity) - 1)).indices
    edges = torch.zeros_like(identity).scatter_(1, neighbors, 1.0)
    # Mutual neighbors are more often of one class than an image and a hub.
    edges = edges * edges.T + _ONE_WAY_EDGE_WEIGHT * (edges + edges.T)
    scales = edges.sum(dim=1).rsqrt()
    laplacian = identity - _PROPAGATION_FACTOR * scales[:, None] * edges * scales
    sources = functional.pad(labels, (0, 0, 0, len(identity) - len(labels)))
    scores = torch.cholesky_solve(sources, torch.linalg.cholesky(laplacian))[len(labels) :]
    # The scores decay with the distance from a label. Half of that decay is removed.
    return scores / (scores.norm(dim=1, keepdim=True) + 1e-9).sqrt()


def _standardize_scores(scores: Tensor) -> Tensor:
    centered_scores = scores - scores.mean(dim=1, keepdim=True)
    return centered_scores / (centered_scores.std() + 1e-9)


def _compute_balanced_probabilities(scores: Tensor, class_frequencies: Tensor) -> Tensor:
    """Return the softmax of `scores`, with Sinkhorn biases that approach the (num_classes,) frequencies.

    Without them, self-training assigns ever more images to the largest cluster's class.
    """
    logits = _INVERSE_TEMPERATURE * _standardize_scores(scores)
    biases = torch.zeros_like(class_frequencies)
    for _ in range(_BALANCING_ITERATIONS):
        frequencies = (logits + biases).softmax(dim=1).mean(dim=0)
        biases = _BALANCING_EXPONENT * (biases + (class_frequencies / (frequencies + 1e-9)).log())
    return (logits + biases).softmax(dim=1)
