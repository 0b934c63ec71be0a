"""The minimum spanning tree of the images, and its single-linkage clusters."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import coo_array
from scipy.sparse.csgraph import minimum_spanning_tree

from visionkit.datasets.duplicates.grouping import label_components
from visionkit.datasets.duplicates.neighbors import find_nearest_neighbors
from visionkit.datasets.duplicates.orientations import NearestNeighbors, ThumbnailIndex

BRIDGES_PER_IMAGE = 4
MIN_SAMPLE_SIZE = 1024


@dataclass(frozen=True)
class LinkageCluster:
    """A single-linkage cluster: a subtree whose edges are shorter than any edge that leaves it.

    Attributes:
        edges: The tree indices of the cluster's edges, of shape (size - 1,).
        longest_edge: The index of the longest of `edges`.
        exit_edge: The index of the shortest edge to an image outside the cluster.
    """

    edges: np.ndarray
    longest_edge: int
    exit_edge: int

    @property
    def size(self) -> int:
        return len(self.edges) + 1


class SpanningTree:
    """A minimum spanning tree, approximate for a large dataset.

    Attributes:
        pairs: The edges, shortest first, of shape (num_images - 1, 2).
        lengths: The edges' thumbnail distances, of shape (num_images - 1,).
    """

    def __init__(self, thumbnails: ThumbnailIndex, neighbors: NearestNeighbors) -> None:
        node_count = len(thumbnails)
        pairs = _build_edge_list(np.arange(node_count), neighbors.indices)
        pairs, lengths = _compute_spanning_tree(node_count, pairs, neighbors.distances.ravel())
        # A video frame's nearest neighbors are all in the same video, which leaves the graph disconnected.
        # Search subsamples of decreasing `sample_size` for edges between the components.
        shuffled_nodes = np.random.default_rng(0).permutation(node_count)
        sample_size = node_count // 2
        while len(pairs) < node_count - 1:
            component_ids = label_components(node_count, pairs)
            sample_size = max(sample_size // 2, MIN_SAMPLE_SIZE)
            sample = np.union1d(shuffled_nodes[:sample_size], np.unique(component_ids, return_index=True)[1])
            descriptors = thumbnails.invariant_descriptors[sample]
            bridge_indices, _ = find_nearest_neighbors(
                descriptors, BRIDGES_PER_IMAGE, group_ids=component_ids[sample]
            )
            _, distances = thumbnails.match_orientations(sample, sample[bridge_indices])
            pairs = np.vstack([pairs, _build_edge_list(sample, sample[bridge_indices])])
            pairs, lengths = _compute_spanning_tree(node_count, pairs, np.append(lengths, distances))
        self.pairs = pairs
        self.lengths = lengths

    def iterate_clusters(self, min_size: int, max_edge_ratio: float) -> Iterator[LinkageCluster]:
        """Yield the clusters with a longest-to-exit edge ratio below `max_edge_ratio`, outermost first."""
        edge_count = len(self.pairs)
        components = DisjointSet(range(edge_count + 1))
        last_edge_by_root: dict[int, int] = {}
        exit_edges = np.full(edge_count, edge_count - 1)
        sizes = np.ones(edge_count, np.int64)
        for edge, (first, second) in enumerate(self.pairs.tolist()):
            for child_edge in (last_edge_by_root.pop(components[node], None) for node in (first, second)):
                if child_edge is not None:
                    exit_edges[child_edge] = edge
                    sizes[edge] += sizes[child_edge]
            components.merge(first, second)
            last_edge_by_root[components[first]] = edge
        # Sort the edges in preorder, so that each cluster is a contiguous slice of `edge_order`.
        slice_starts = np.zeros(edge_count, np.int64)
        child_offsets = np.ones(edge_count, np.int64)
        for edge in range(edge_count - 2, -1, -1):
            slice_starts[edge] = slice_starts[exit_edges[edge]] + child_offsets[exit_edges[edge]]
            child_offsets[exit_edges[edge]] += sizes[edge]
        edge_order = slice_starts.argsort()
        is_isolated = (sizes + 1 >= min_size) & (self.lengths < max_edge_ratio * self.lengths[exit_edges])
        for edge in np.flatnonzero(is_isolated)[::-1].tolist():
            edges = edge_order[slice_starts[edge] : slice_starts[edge] + sizes[edge]]
            yield LinkageCluster(edges, edge, int(exit_edges[edge]))


def _build_edge_list(nodes: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    return np.column_stack([nodes.repeat(neighbors.shape[1]), neighbors.ravel()])


def _compute_spanning_tree(
    node_count: int, pairs: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    # SciPy sums duplicate entries, and treats a length of 0 as a missing edge.
    _, unique_indices = np.unique(pairs[:, 0] * node_count + pairs[:, 1], return_index=True)
    weights = np.maximum(lengths[unique_indices], 1e-3)
    graph = coo_array((weights, pairs[unique_indices].T.astype(np.int32)), (node_count, node_count))
    tree = minimum_spanning_tree(graph).tocoo()
    order = tree.data.argsort(kind="stable")
    return np.sort(np.column_stack([tree.row, tree.col])[order]).astype(np.int64), tree.data[order]
