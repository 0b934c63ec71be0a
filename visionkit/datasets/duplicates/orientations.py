"""The eight flips and 90-degree rotations of an image, and an orientation-invariant neighbor search."""

from dataclasses import dataclass

import numpy as np
from scipy.fft import dctn, idctn

from visionkit.datasets.duplicates.neighbors import find_nearest_neighbors, normalize_rows

ORIENTATION_COUNT = 8
# Each orientation is self-inverse, except for the rotations by 90 and 270 degrees.
INVERSE_ORIENTATIONS = np.array([0, 1, 2, 3, 4, 6, 5, 7])
FREQUENCY_COUNT = 12
BLOCK_SIZE = 64


def orient_image(image: np.ndarray, orientation: int) -> np.ndarray:
    """Flip and transpose an image of shape (height, width[, channels]). Orientation 0 is the identity."""
    image = image.swapaxes(0, 1) if orientation & 4 else image
    return np.ascontiguousarray(image[:: -1 if orientation & 2 else 1, :: -1 if orientation & 1 else 1])


@dataclass(frozen=True)
class NearestNeighbors:
    """Arrays of shape (num_images, num_neighbors), nearest first. `orientations` transform the neighbors."""

    indices: np.ndarray
    orientations: np.ndarray
    distances: np.ndarray


class ThumbnailIndex:
    """A search index of contrast-normalized thumbnails, compared in their best-matching orientation.

    Args:
        thumbnails: A float32 array of shape (num_images, size, size).
    """

    def __init__(self, thumbnails: np.ndarray) -> None:
        image_count, size, _ = thumbnails.shape
        pixel_vectors = thumbnails.reshape(image_count, size * size)
        self.normalized_thumbnails = normalize_rows(pixel_vectors - pixel_vectors.mean(axis=1, keepdims=True))
        # Down-weight low frequencies, which often match between unrelated images in one of the orientations.
        spectrum = dctn(self.normalized_thumbnails.reshape(thumbnails.shape), axes=(1, 2), norm="ortho")
        spectrum *= np.hypot(*np.indices((size, size))) ** 0.5
        self._vectors = normalize_rows(
            idctn(spectrum, axes=(1, 2), norm="ortho").reshape(pixel_vectors.shape)
        )
        pixel_indices = np.arange(size * size).reshape(size, size)
        permutations = (orient_image(pixel_indices, index).ravel() for index in range(ORIENTATION_COUNT))
        self._inverse_permutations = np.stack([permutation.argsort() for permutation in permutations])
        # A flip changes only the signs of the DCT coefficients; a 90-degree rotation also transposes them.
        magnitudes = np.abs(spectrum[:, :FREQUENCY_COUNT, :FREQUENCY_COUNT])
        transposed_magnitudes = magnitudes.swapaxes(1, 2)
        triangle_mask = np.tri(magnitudes.shape[1], dtype=bool)
        descriptors = np.where(
            triangle_mask,
            np.maximum(magnitudes, transposed_magnitudes),
            np.minimum(magnitudes, transposed_magnitudes),
        )
        self.invariant_descriptors = normalize_rows(descriptors.reshape(image_count, triangle_mask.size))

    def __len__(self) -> int:
        return len(self.normalized_thumbnails)

    def find_neighbors(self, neighbor_count: int) -> NearestNeighbors:
        """Search by the invariant descriptors, and re-rank the results in their best orientations."""
        candidate_count = min(neighbor_count * 3 // 2, len(self) - 1)
        indices, _ = find_nearest_neighbors(self.invariant_descriptors, candidate_count)
        queries = np.arange(len(self))
        orientations, distances = self.match_orientations(queries, indices)
        distances[indices == queries[:, None]] = 2  # Padding, where the search returned too few neighbors.
        order = distances.argsort(axis=1, kind="stable")[:, :neighbor_count]
        arrays = (indices, orientations, distances)
        return NearestNeighbors(*(np.take_along_axis(array, order, 1) for array in arrays))

    def match_orientations(self, queries: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the best orientations and distances of `targets`, each (num_queries, num_targets).

        `queries` has shape (num_queries,), and `targets` (num_queries, num_targets).
        """
        orientations = np.empty(targets.shape, np.int64)
        cosines = np.empty(targets.shape, np.float32)
        for start in range(0, len(queries), BLOCK_SIZE):
            block_slice = slice(start, start + BLOCK_SIZE)
            oriented_queries = self._vectors[queries[block_slice]].take(self._inverse_permutations, axis=1)
            scores = self._vectors[targets[block_slice]] @ oriented_queries.mT
            orientations[block_slice] = scores.argmax(axis=2)
            cosines[block_slice] = scores.max(axis=2)
        return orientations, np.sqrt(np.maximum(2 - 2 * cosines, 0))
