"""Active learning by greedy, uncertainty-weighted coverage of the embedding space."""

from collections.abc import Sequence

import numpy as np
import torch

from visionkit.annotation.image_pool import ImagePool
from visionkit.annotation.linear_probe import TrainingLabels
from visionkit.annotation.rows import ManifestRow

# A candidate's weight is exp(-relative_rank / _UNCERTAINTY_DECAY_FRACTION); rank 0 is the most uncertain.
_UNCERTAINTY_DECAY_FRACTION = 0.5
_MAX_CANDIDATE_COUNT = 2000
_SELECTIONS_PER_ROUND = 250
_BLOCK_SIZE = 4096


def compute_eligible_mask(image_pool: ImagePool, rows: Sequence[ManifestRow]) -> np.ndarray:
    """Return a (num_images,) mask, false for labelled, excluded and test images and their duplicates."""
    ineligible_indices = np.flatnonzero([row.is_test or not row.annotation.is_pending for row in rows])
    return ~image_pool.compute_duplicate_mask(ineligible_indices)


def select_by_coverage(
    image_pool: ImagePool,
    eligible_mask: np.ndarray,
    labelled_indices: np.ndarray,
    margins: np.ndarray | None,
    count: int,
) -> list[int]:
    """Select up to `count` eligible images by decreasing coverage gain, no two of which are duplicates.

    Args:
        eligible_mask: Shape (num_images,).
        labelled_indices: Shape (num_labelled,). Images similar to these labelled images are already covered.
        margins: Shape (num_images,), small for uncertain predictions. If None, all images have equal
            weight, and the most representative images are selected.
    """
    selected_indices: list[int] = []
    eligible_mask = eligible_mask.copy()
    while len(selected_indices) < count and eligible_mask.any():
        candidate_indices, candidate_weights = _sample_candidates(np.flatnonzero(eligible_mask), margins)
        embeddings = torch.from_numpy(image_pool.embeddings[candidate_indices])
        similarity = _compute_similarity(embeddings, embeddings)
        coverage = torch.zeros(len(embeddings))
        covered_embeddings = torch.from_numpy(image_pool.embeddings[[*labelled_indices, *selected_indices]])
        for block in covered_embeddings.split(_BLOCK_SIZE):
            if len(block):
                coverage = torch.maximum(coverage, _compute_similarity(block, embeddings).amax(dim=0))
        gains = candidate_weights @ (similarity - coverage[:, None]).relu()
        for _ in range(min(_SELECTIONS_PER_ROUND, count - len(selected_indices))):
            if not (available_mask := torch.from_numpy(eligible_mask[candidate_indices])).any():
                break
            best_index = int(gains.where(available_mask, -torch.inf).argmax())
            selected_indices.append(int(candidate_indices[best_index]))
            eligible_mask &= ~image_pool.compute_duplicate_mask(candidate_indices[[best_index]])
            # Only the candidates whose `coverage` increases affect `gains`.
            improved_mask = similarity[best_index] > coverage
            old_coverage = coverage[improved_mask, None]
            new_coverage = similarity[best_index, improved_mask, None]
            coverage_gain = similarity[improved_mask].clamp(old_coverage, new_coverage) - old_coverage
            gains -= candidate_weights[improved_mask] @ coverage_gain
            coverage[improved_mask] = new_coverage[:, 0]
    return selected_indices


def _sample_candidates(indices: np.ndarray, margins: np.ndarray | None) -> tuple[np.ndarray, torch.Tensor]:
    """Return (num_candidates,) indices, the most uncertain plus a random sample, and their weights.

    `indices` has shape (num_eligible,) and `margins` has shape (num_images,).
    """
    # A prefix of `indices` is a random sample, because `ImagePool` sorts the images by content hash.
    if margins is None:
        return indices[:_MAX_CANDIDATE_COUNT], torch.ones(min(len(indices), _MAX_CANDIDATE_COUNT))
    ranks = margins[indices].argsort(kind="stable").argsort()
    sample_indices = np.argsort(ranks >= _MAX_CANDIDATE_COUNT // 2, kind="stable")[:_MAX_CANDIDATE_COUNT]
    weights = np.exp(-ranks[sample_indices] / len(indices) / _UNCERTAINTY_DECAY_FRACTION)
    return indices[sample_indices], torch.from_numpy(weights).float()


def _compute_similarity(row_embeddings: torch.Tensor, column_embeddings: torch.Tensor) -> torch.Tensor:
    return (row_embeddings @ column_embeddings.T).sub_(1).exp_()


def select_images_to_label(
    image_pool: ImagePool, rows: list[ManifestRow], is_multilabel: bool, count: int
) -> list[int]:
    """Return the pool indices of the next `count` images to label. `rows` must be in pool order."""
    labels = TrainingLabels.from_rows(rows, is_multilabel)
    margins = None
    if labels.is_trainable:
        scores = labels.predict_scores(image_pool.embeddings, labels.train_indices, image_pool.embeddings)
        margins = labels.compute_margins(scores)
    eligible_mask = compute_eligible_mask(image_pool, rows)
    return select_by_coverage(image_pool, eligible_mask, labels.train_indices, margins, count)
