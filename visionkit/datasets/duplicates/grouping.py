"""Clustering of scene edges and matched pairs into duplicate groups."""

from collections import Counter, defaultdict

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

# Minimum edge density of a group. A path or star graph of up to seven images exceeds it.
MIN_DENSITY = 0.25
# A connected component above this fraction of the dataset is subdivided, to allow a train/test split.
MAX_CHAIN_FRACTION = 0.5


def build_graph(node_count: int, pairs: np.ndarray) -> csr_array:
    """Build a sparse adjacency matrix from `pairs` of shape (num_edges, 2)."""
    return csr_array((np.ones(len(pairs)), pairs.T.astype(np.int32)), (node_count, node_count))


def label_components(node_count: int, pairs: np.ndarray) -> np.ndarray:
    """Return the (node_count,) zero-based connected-component ids, given (num_edges, 2) `pairs`."""
    return connected_components(build_graph(node_count, pairs), directed=False)[1].astype(np.int64)


def merge_scenes(
    scenes: np.ndarray, pairs: np.ndarray, similarity: np.ndarray, *, follow_chains: bool
) -> np.ndarray:
    """Merge the scenes that matching `pairs` connect, and return group ids of shape (num_images,).

    A component is divided into dense groups, unless `follow_chains` and it is within `MAX_CHAIN_FRACTION`.
    `scenes` has shape (num_images,), `pairs` (num_pairs, 2) and `similarity` (num_pairs,).
    """
    image_count = len(scenes)
    scene_pairs = np.sort(scenes[pairs])
    components = label_components(image_count, scene_pairs)
    max_component_size = MAX_CHAIN_FRACTION * image_count if follow_chains else 0
    is_oversized = np.bincount(components[scenes], minlength=image_count)[components] > max_component_size
    scene_pairs, first_indices = np.unique(scene_pairs, axis=0, return_index=True)
    pair_mask = is_oversized[scene_pairs[:, 0]]
    scores = similarity[first_indices]
    dense_groups = find_dense_groups(image_count, scene_pairs[pair_mask], scores[pair_mask])
    return np.where(is_oversized, image_count + dense_groups, components)[scenes]


def find_dense_groups(node_count: int, pairs: np.ndarray, similarity: np.ndarray) -> np.ndarray:
    """Merge groups in order of decreasing `similarity` while their edge density exceeds `MIN_DENSITY`.

    Node degrees are low, so the density limit prevents merging a long chain into one group. `pairs` must
    be unique, of shape (num_pairs, 2), and `similarity` (num_pairs,). Return (node_count,) group ids, each
    the index of a group member.
    """
    groups = np.arange(node_count)
    members_by_group = {node: [node] for node in np.unique(pairs).tolist()}
    edge_counts: defaultdict[int, Counter[int]] = defaultdict(Counter)
    for first, second in pairs.tolist():
        edge_counts[first][second] = edge_counts[second][first] = 1
    internal_counts: Counter[int] = Counter()
    for pair in pairs[np.argsort(-similarity, kind="stable")]:
        target, source = groups[pair].tolist()
        merged_size = len(members_by_group[target]) + len(members_by_group[source])
        merged_edge_count = internal_counts[target] + internal_counts[source] + edge_counts[target][source]
        if target == source or merged_edge_count <= MIN_DENSITY * merged_size * (merged_size - 1) / 2:
            continue
        internal_counts[target] = merged_edge_count
        groups[members_by_group[source]] = target
        members_by_group[target] += members_by_group.pop(source)
        for neighbor, edge_count in edge_counts.pop(source).items():
            del edge_counts[neighbor][source]
            if neighbor != target:
                edge_counts[target][neighbor] += edge_count
                edge_counts[neighbor][target] = edge_counts[target][neighbor]
    return groups
