"""Detection of scenes: clusters of video frames, burst shots or volume slices, of any size.

The nearest neighbors of a frame are in the same scene, so they cannot serve as negative controls. Instead,
each cluster's longest edges are compared with its exit edge (the shortest edge to an outside image).
"""

from functools import lru_cache

import numpy as np
from scipy.sparse.csgraph import shortest_path

from visionkit.datasets.duplicates.frame_difference import FrameDifference, compare_frames
from visionkit.datasets.duplicates.grouping import build_graph
from visionkit.datasets.duplicates.orientations import ThumbnailIndex, orient_image
from visionkit.datasets.duplicates.spanning_tree import LinkageCluster, SpanningTree

MIN_CLUSTER_SIZE = 4
# Clusters and paths of fewer images than this often occur by chance.
LARGE_CLUSTER_SIZE = 12
# Bounds on the number of edges checked per cluster: the longest 25%, which are likeliest to join two scenes.
CHECKED_EDGE_COUNT_RANGE = 3, 16
MAX_WEAK_EDGE_FRACTION = 0.25
# A cluster that covers a larger fraction of the dataset indicates a common background, not a scene.
MAX_SCENE_FRACTION = 0.95
# A "minor" cluster, up to this fraction of the dataset, has relaxed thresholds. A larger one may be a class.
MAX_MINOR_FRACTION = 0.21

# Maximum edge lengths, relative to the exit edge.
MAX_EDGE_RATIO = 0.97
MAX_MEDIAN_EDGE_RATIO = 0.6
SHORT_EDGE_RATIO = 0.35
# An absolute thumbnail distance; unrelated images have a distance of about 1.
SHORT_EDGE_LENGTH = 0.1

MIN_CORRELATION = 0.5
# `np.interp` points from `cluster_fraction` to the minimum `texture_fraction`. The minimum increases with the
# cluster size, to reject a class of simple drawings.
MIN_TEXTURE_BY_FRACTION = (0.06, 0.16), (0.03, 0.22)
FULL_COVERAGE = 0.9
MAX_NOISE = 0.25
MAX_NOISE_IF_MINOR = 0.8

# A cluster is a frame sequence if its longest edge is below `MAX_STEP_RATIO` times the upper quartile of its
# pairwise distances, or if its longest path contains at least `MIN_PATH_FRACTION` of its images.
MAX_STEP_RATIO = 0.4
MIN_PATH_FRACTION = 0.6
MAX_BURST_EXIT_CORRELATION = 0.75
MIN_STATIC_CORRELATION = 0.92
MIN_HANDHELD_CORRELATION = 0.75
MIN_HANDHELD_SHIFT = 0.01


class SceneDetector:
    """A detector of scenes among the clusters of `tree`, whose node i is `pixels[indices[i]]`."""

    def __init__(
        self, pixels: np.ndarray, indices: np.ndarray, thumbnails: ThumbnailIndex, tree: SpanningTree
    ) -> None:
        self._pixels = pixels
        self._image_indices = indices
        self._thumbnail_index = thumbnails
        self._tree = tree
        self._get_difference = lru_cache(4096)(self._measure_difference)

    def find_edges(self) -> np.ndarray:
        """Return a (num_edges,) mask of the tree's edges that are within a scene."""
        edge_mask = np.zeros(len(self._tree.pairs), bool)
        for cluster in self._tree.iterate_clusters(MIN_CLUSTER_SIZE, MAX_EDGE_RATIO):
            if not edge_mask[cluster.longest_edge]:
                edge_mask[self._select_scene_edges(cluster)] = True
        return edge_mask

    def _select_scene_edges(self, cluster: LinkageCluster) -> np.ndarray:
        """Return the (num_selected,) scene edges of `cluster`, or an empty array if it is not a scene."""
        no_edges = cluster.edges[:0]
        cluster_fraction = cluster.size / len(self._thumbnail_index)
        is_minor = cluster_fraction <= MAX_MINOR_FRACTION
        if cluster_fraction > MAX_SCENE_FRACTION or not self._is_compact(cluster):
            return no_edges
        if not self._is_strong_edge(cluster.longest_edge, cluster, is_minor):
            return no_edges
        checked_edge_count = np.clip(cluster.size // 4, *CHECKED_EDGE_COUNT_RANGE)
        longest_edges = np.sort(cluster.edges)[::-1][:checked_edge_count].tolist()
        weak_edges = [edge for edge in longest_edges if not self._is_strong_edge(edge, cluster, is_minor)]
        if len(weak_edges) > MAX_WEAK_EDGE_FRACTION * len(longest_edges):
            return no_edges
        differences = [self._get_difference(edge) for edge in longest_edges]
        if not _is_majority(
            [_has_shared_content(difference, cluster.size, cluster_fraction) for difference in differences]
        ):
            return no_edges
        # Different objects on the same background pass the checks above; these two checks reject them.
        if self._is_frame_sequence(cluster) or self._is_burst(cluster, differences, is_minor):
            return np.setdiff1d(cluster.edges, weak_edges)
        return no_edges

    def _is_burst(self, cluster: LinkageCluster, differences: list[FrameDifference], is_minor: bool) -> bool:
        """Return whether `cluster` is a burst: images that differ only by noise or slight camera motion."""
        is_exit_similar = self._get_difference(cluster.exit_edge).correlation > MAX_BURST_EXIT_CORRELATION
        if is_exit_similar and not self._is_short_edge(cluster.longest_edge, cluster):
            return False
        max_noise = MAX_NOISE_IF_MINOR if is_minor else MAX_NOISE
        low_noise_flags = [difference.noise_ratio < max_noise for difference in differences]
        if low_noise_flags[0] and _is_majority(low_noise_flags):
            return True
        return is_minor and _is_majority([_is_burst_pair(difference) for difference in differences])

    def _is_short_edge(self, edge: int, cluster: LinkageCluster) -> bool:
        return bool(self._tree.lengths[edge] < SHORT_EDGE_RATIO * self._tree.lengths[cluster.exit_edge])

    def _is_compact(self, cluster: LinkageCluster) -> bool:
        edge_lengths = np.sort(self._tree.lengths[cluster.edges])
        # Reject 2 or 3 dense subclusters: they have too few connecting edges, and are verified pairwise.
        if edge_lengths[-1] > SHORT_EDGE_LENGTH and edge_lengths[-3] < SHORT_EDGE_RATIO * edge_lengths[-1]:
            return False
        max_median_edge_length = MAX_MEDIAN_EDGE_RATIO * self._tree.lengths[cluster.exit_edge]
        return cluster.size >= LARGE_CLUSTER_SIZE or bool(np.median(edge_lengths) <= max_median_edge_length)

    def _is_strong_edge(self, edge: int, cluster: LinkageCluster, is_minor: bool) -> bool:
        """Return whether the image correlation of `edge` sufficiently exceeds that of `cluster.exit_edge`."""
        correlation = self._get_difference(edge).correlation
        if correlation < MIN_CORRELATION:
            return False
        if is_minor and self._is_short_edge(edge, cluster):
            return True
        exit_correlation = max(self._get_difference(cluster.exit_edge).correlation, 0)
        is_large_minor = is_minor and cluster.size >= LARGE_CLUSTER_SIZE
        threshold = MIN_CORRELATION if is_large_minor else max(MIN_CORRELATION, exit_correlation)
        return correlation - exit_correlation > threshold * (1 - exit_correlation)

    def _is_frame_sequence(self, cluster: LinkageCluster) -> bool:
        """Return whether the edges are short relative to the cluster's extent, or form a long path."""
        node_indices, pairs = np.unique(self._tree.pairs[cluster.edges], return_inverse=True)
        sample = np.random.default_rng(0).permutation(node_indices)[:32]
        _, distances = self._thumbnail_index.match_orientations(sample, np.tile(sample, (len(sample), 1)))
        if self._tree.lengths[cluster.longest_edge] < MAX_STEP_RATIO * np.quantile(distances, 0.75):
            return True
        graph = build_graph(cluster.size, pairs.reshape(-1, 2))
        endpoint = shortest_path(graph, directed=False, indices=0).argmax()
        path_length = shortest_path(graph, directed=False, indices=endpoint).max() + 1
        return bool(path_length >= max(LARGE_CLUSTER_SIZE, MIN_PATH_FRACTION * cluster.size))

    def _measure_difference(self, edge: int) -> FrameDifference:
        pair = self._tree.pairs[edge]
        orientation = self._thumbnail_index.match_orientations(pair[:1], pair[None, 1:])[0].item()
        first, second = self._image_indices[pair].tolist()
        return compare_frames(self._pixels[first], orient_image(self._pixels[second], orientation))


def _has_shared_content(difference: FrameDifference, cluster_size: int, cluster_fraction: float) -> bool:
    """Return whether `difference` has enough shared texture or coverage to rule out same-class drawings."""
    is_textured = bool(difference.texture_fraction >= np.interp(cluster_fraction, *MIN_TEXTURE_BY_FRACTION))
    if cluster_fraction > MAX_MINOR_FRACTION:
        return is_textured and not difference.is_repetitive
    if difference.is_repetitive:
        return is_textured and cluster_size >= LARGE_CLUSTER_SIZE and difference.noise_ratio < MAX_NOISE
    return is_textured or difference.coverage >= FULL_COVERAGE


def _is_burst_pair(difference: FrameDifference) -> bool:
    """Return whether two images are near-identical. A shift (handheld camera) lowers the threshold."""
    threshold = MIN_HANDHELD_CORRELATION if difference.shift > MIN_HANDHELD_SHIFT else MIN_STATIC_CORRELATION
    return difference.is_textured and difference.correlation > threshold


def _is_majority(flags: list[bool]) -> bool:
    return 2 * sum(flags) > len(flags)
