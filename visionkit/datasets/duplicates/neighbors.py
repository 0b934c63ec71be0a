"""Approximate nearest-neighbor search in near-linear time, with an inverted index of k-means cells."""

import numpy as np
import torch

MAX_EXHAUSTIVE_COUNT = 4096
CELL_SIZE = 256
PROBED_CELL_COUNT = 4
BLOCK_SIZE = 1024


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Scale each row of (num_vectors, dim) `vectors` to unit L2 norm. Rows of zeros are unchanged."""
    return torch.nn.functional.normalize(torch.from_numpy(vectors)).numpy()


def find_nearest_neighbors(
    vectors: np.ndarray, neighbor_count: int, group_ids: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Find each vector's nearest neighbors. The search is exact for up to `MAX_EXHAUSTIVE_COUNT` vectors.

    Args:
        vectors: float32 unit vectors, of shape (num_vectors, num_features).
        neighbor_count: The number of neighbors per vector; less than num_vectors.
        group_ids: Shape (num_vectors,). Vectors with the same id are excluded as neighbors.

    Returns:
        Indices and Euclidean distances, each of shape (num_vectors, neighbor_count), nearest first. If the
        probed cells contain too few vectors, a row is padded with the query's index at distance 2.
    """
    points = torch.from_numpy(vectors)
    probed_cells = _find_nearest_cells(points)
    cosines = torch.full((len(points), neighbor_count), -1.0)
    indices = torch.arange(len(points))[:, None].repeat(1, neighbor_count)
    probe_order = probed_cells.flatten().argsort(stable=True)
    for probe_indices in probe_order.split(probed_cells.flatten().bincount().tolist()):
        cell_queries = probe_indices // probed_cells.shape[1]
        members = cell_queries[probe_indices % probed_cells.shape[1] == 0]
        member_vectors = points[members].T
        for queries in cell_queries.split(BLOCK_SIZE):
            scores = points[queries] @ member_vectors
            if group_ids is not None:
                is_same_group = group_ids[queries.numpy(), None] == group_ids[members.numpy()]
                scores[torch.from_numpy(is_same_group)] = -2.0
            top_scores, columns = scores.topk(min(neighbor_count + 1, len(members)))
            top_scores[members[columns] == queries[:, None]] = -2.0
            cosines[queries], top_ranks = torch.cat([cosines[queries], top_scores], dim=1).topk(
                neighbor_count
            )
            indices[queries] = torch.cat([indices[queries], members[columns]], dim=1).gather(1, top_ranks)
    return indices.numpy(), (2 - 2 * cosines).clamp(min=0).sqrt().numpy()


def _find_nearest_cells(points: torch.Tensor) -> torch.Tensor:
    """Return the (num_points, num_probes) cells to probe, nearest first, for (num_points, dim) `points`."""
    if len(points) <= MAX_EXHAUSTIVE_COUNT:
        return torch.zeros(len(points), 1, dtype=torch.long)
    from sklearn.cluster import KMeans

    order = torch.from_numpy(np.random.default_rng(0).permutation(len(points)))
    sample = points[order[: len(points) // 8]]
    cell_count = len(points) // CELL_SIZE
    kmeans = KMeans(cell_count, init=sample[:cell_count].numpy(), max_iter=4).fit(sample.numpy())
    centroids = torch.nn.functional.normalize(torch.from_numpy(kmeans.cluster_centers_))
    blocks = points.split(BLOCK_SIZE)
    return torch.cat([(block @ centroids.T).topk(PROBED_CELL_COUNT).indices for block in blocks])
