"""Detection of camera pans, which clustering misses because consecutive thumbnails differ too much."""

from functools import lru_cache

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from visionkit.datasets.duplicates.frame_difference import compare_frames
from visionkit.datasets.duplicates.grouping import label_components
from visionkit.datasets.duplicates.orientations import NearestNeighbors, orient_image
from visionkit.datasets.duplicates.scenes import MAX_SCENE_FRACTION, MIN_HANDHELD_SHIFT

MIN_CHAIN_LENGTH = 7
MAX_STEP_TO_CONTROL = 0.8
MAX_NEIGHBOR_COUNT = 5
MIN_CORRELATION = 0.85
MAX_CONTROL_CORRELATION = 0.5


def find_pan_edges(
    pixels: np.ndarray, indices: np.ndarray, neighbors: NearestNeighbors, scenes: np.ndarray
) -> np.ndarray:
    """Return the edges between consecutive frames of a pan that join two `scenes`, with shape (num_edges, 2).

    Row i of `neighbors` and of the (num_nodes,) `scenes` describes the image `pixels[indices[i]]`, of shape
    (height, width, channels).
    """

    @lru_cache(4096)
    def compare_neighbor(node: int, rank: int) -> tuple[float, bool]:
        neighbor = neighbors.indices[node, rank]
        neighbor_image = orient_image(pixels[indices[neighbor]], neighbors.orientations[node, rank])
        difference = compare_frames(pixels[indices[node]], neighbor_image)
        return difference.correlation, difference.is_textured and difference.shift > MIN_HANDHELD_SHIFT

    def is_pan_step(node: int, rank: int) -> bool:
        correlation, has_motion = compare_neighbor(node, rank)
        if correlation < MIN_CORRELATION or not has_motion:
            return False
        endpoints = (node, neighbors.indices[node, rank])
        return any(compare_neighbor(endpoint, -1)[0] < MAX_CONTROL_CORRELATION for endpoint in endpoints)

    scene_sets = DisjointSet(range(len(indices)))
    edges = []
    stack = _find_seed_frames(neighbors, scenes)
    while stack:
        node, neighbor_count = stack.pop()
        for rank, neighbor in enumerate(neighbors.indices[node, :neighbor_count].tolist()):
            if not scene_sets.connected(scenes[node], scenes[neighbor]) and is_pan_step(node, rank):
                scene_sets.merge(scenes[node], scenes[neighbor])
                edges.append(sorted((node, neighbor)))
                stack += [(node, MAX_NEIGHBOR_COUNT), (neighbor, MAX_NEIGHBOR_COUNT)]
    pairs = np.array(edges, np.int64).reshape(-1, 2)
    sequence_ids = label_components(len(indices), scenes[pairs])[scenes]
    sequence_sizes = np.bincount(sequence_ids)[sequence_ids]
    is_within_size_limit = sequence_sizes[pairs[:, 0]] <= MAX_SCENE_FRACTION * len(indices)
    return pairs[is_within_size_limit]


def _find_seed_frames(neighbors: NearestNeighbors, scenes: np.ndarray) -> list[tuple[int, int]]:
    """Return `(node, neighbor_count)` for each frame of a scene, and for one image of each long chain.

    A chain is a connected component of the mutual 2-nearest-neighbor graph. Unrelated images rarely form one
    of `MIN_CHAIN_LENGTH` nodes. `scenes` has shape (num_nodes,).
    """
    neighbor_ids = neighbors.indices[:, :2]
    is_mutual = (neighbor_ids[neighbor_ids] == np.arange(len(neighbor_ids))[:, None, None]).any(axis=2)
    is_close = neighbors.distances[:, :2] < MAX_STEP_TO_CONTROL * neighbors.distances[:, -1:]
    nodes, ranks = (is_mutual & is_close).nonzero()
    chain_ids = label_components(len(neighbor_ids), np.column_stack([nodes, neighbor_ids[nodes, ranks]]))
    _, first_nodes, chain_sizes = np.unique(chain_ids, return_index=True, return_counts=True)
    scene_frames = np.flatnonzero(np.bincount(scenes)[scenes] > 1)
    return [
        (node, 2) for node in (*first_nodes[chain_sizes >= MIN_CHAIN_LENGTH].tolist(), *scene_frames.tolist())
    ]
