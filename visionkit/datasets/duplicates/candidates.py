"""Candidate duplicate pairs, selected by a ratio test on nearest-neighbor distances."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import torch

from visionkit.datasets.duplicates.neighbors import find_nearest_neighbors, normalize_rows
from visionkit.datasets.duplicates.orientations import (
    INVERSE_ORIENTATIONS,
    ORIENTATION_COUNT,
    NearestNeighbors,
)

CANDIDATES_PER_IMAGE = 8
# An image's neighbor at this rank is its negative control: a similar image assumed not to be a duplicate.
CONTROL_RANK = 16
# Controls are not used below this image count, because all images could be duplicates of one original.
MIN_IMAGES_FOR_CONTROL = 8
# Maximum ratios of a candidate's distance to the control's distance.
THUMBNAIL_RATIO = 0.7
JOINT_RATIO = 0.85
REORIENTED_RATIO = 0.65
SMALL_IMAGE_RATIO = 0.55
# A flipped or rotated pair is also a candidate if its feature distance is below this fraction of the 75th
# percentile of the feature distances to the image's neighbors.
FEATURE_RATIO = 0.7
PROJECTION_DIM = 256


@dataclass(frozen=True)
class CandidatePairs:
    """Image pairs to verify.

    Attributes:
        pairs: Shape (num_pairs, 3): indices i < j, and the orientation that aligns j with i. Rows may repeat.
        controls: Shape (num_images, 2): the index and orientation of each image's negative control, or None.
    """

    pairs: np.ndarray
    controls: np.ndarray | None


def propose_upright_pairs(thumbnails: np.ndarray, features: np.ndarray | None) -> CandidatePairs:
    """Propose pairs by thumbnails alone (exposure-invariant) and combined with features (robust to crops).

    Args:
        thumbnails: Normalized float32 thumbnails of distinct images, of shape (num_images, num_pixels).
        features: The (num_images, PROJECTION_DIM) output of `project_features`, or None.
    """
    if len(thumbnails) < MIN_IMAGES_FOR_CONTROL:
        return _propose_all_pairs(len(thumbnails), [0])
    thumbnails = _center_vectors(thumbnails)
    neighbors = _find_upright_neighbors(thumbnails)
    thumbnail_candidates = _collect_pairs(neighbors, _apply_ratio_test(neighbors, THUMBNAIL_RATIO))
    if features is None:
        return thumbnail_candidates
    neighbors = _find_upright_neighbors(normalize_rows(np.hstack([thumbnails, _center_vectors(features)])))
    joint_candidates = _collect_pairs(neighbors, _apply_ratio_test(neighbors, JOINT_RATIO))
    pairs = np.vstack([thumbnail_candidates.pairs, joint_candidates.pairs])
    return CandidatePairs(pairs, joint_candidates.controls)


def propose_reoriented_pairs(neighbors: NearestNeighbors, features: np.ndarray | None) -> CandidatePairs:
    """Propose pairs that match after a flip or rotation. `features` is (num_images, PROJECTION_DIM)."""
    if len(neighbors.indices) < MIN_IMAGES_FOR_CONTROL:
        return _propose_all_pairs(len(neighbors.indices), range(1, ORIENTATION_COUNT))
    candidate_mask = _apply_ratio_test(neighbors, REORIENTED_RATIO)
    if features is not None:  # `features` are robust to flips, rotations and, unlike thumbnails, crops.
        features = _center_vectors(features)
        columns = [np.linalg.norm(features - features[indices], axis=1) for indices in neighbors.indices.T]
        distances = np.column_stack(columns)
        candidate_mask |= distances < FEATURE_RATIO * np.quantile(distances, 0.75, axis=1, keepdims=True)
    return _collect_pairs(neighbors, candidate_mask & (neighbors.orientations > 0))


def propose_small_image_pairs(neighbors: NearestNeighbors) -> CandidatePairs:
    """Propose pairs in any orientation. `SMALL_IMAGE_RATIO` is low because verification skips alignment."""
    return _collect_pairs(neighbors, _apply_ratio_test(neighbors, SMALL_IMAGE_RATIO))


def _propose_all_pairs(image_count: int, orientations: Sequence[int]) -> CandidatePairs:
    index_pairs = combinations(range(image_count), 2)
    pairs = [(i, j, orientation) for i, j in index_pairs for orientation in orientations]
    return CandidatePairs(np.array(pairs, np.int64).reshape(-1, 3), None)


def _find_upright_neighbors(vectors: np.ndarray) -> NearestNeighbors:
    indices, distances = find_nearest_neighbors(vectors, min(CONTROL_RANK, len(vectors) - 1))
    return NearestNeighbors(indices, np.zeros_like(indices), distances)


def _apply_ratio_test(neighbors: NearestNeighbors, ratio: float) -> np.ndarray:
    control_distances = neighbors.distances[:, -1]
    return neighbors.distances < ratio * np.maximum(
        control_distances[:, None], control_distances[neighbors.indices]
    )


def _collect_pairs(neighbors: NearestNeighbors, candidate_mask: np.ndarray) -> CandidatePairs:
    rows, ranks = candidate_mask[:, :CANDIDATES_PER_IMAGE].nonzero()
    pairs = np.column_stack([rows, neighbors.indices[rows, ranks], neighbors.orientations[rows, ranks]])
    swap_mask = pairs[:, 0] > pairs[:, 1]
    pairs[swap_mask] = np.column_stack([pairs[swap_mask, 1::-1], INVERSE_ORIENTATIONS[pairs[swap_mask, 2]]])
    return CandidatePairs(pairs, np.column_stack([neighbors.indices[:, -1], neighbors.orientations[:, -1]]))


def project_features(features: np.ndarray) -> np.ndarray:
    """Project (num_images, num_features) to (num_images, PROJECTION_DIM), preserving distances."""
    # A fixed random projection speeds up the neighbor search several times.
    projection = np.random.default_rng(0).standard_normal((features.shape[1], PROJECTION_DIM), np.float32)
    return (torch.as_tensor(features, dtype=torch.float32) @ torch.from_numpy(projection)).numpy()


def _center_vectors(vectors: np.ndarray) -> np.ndarray:
    """Center and L2-normalize (num_images, dim) `vectors`. The mean is shrunk toward 0 for small datasets."""
    return normalize_rows(vectors - vectors.sum(axis=0) / (len(vectors) + MIN_IMAGES_FOR_CONTROL))
