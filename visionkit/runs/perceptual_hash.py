"""A 256-bit perceptual hash of an image's low frequencies, which is robust to re-encoding and resizing.

The hashes are stored in runs and exports, so the algorithm is part of the file format.
"""

import functools
import hashlib
from collections.abc import Sequence

import numpy as np

PERCEPTUAL_HASH_BYTES = 32
_FREQUENCY_COUNT = 16
# The control distance is the Hamming distance to the nearest neighbour of this rank, a non-duplicate.
_CONTROL_RANK = 8
# A duplicate is closer than this fraction of the control distance, minus a margin for near-identical images.
_MAX_DISTANCE_RATIO = 0.5
_DISTANCE_MARGIN = 4
# Used if there are fewer than `_CONTROL_RANK` references. Unrelated images differ in about 128 bits.
_DEFAULT_CONTROL_DISTANCE = 110
# A lower bound on the match threshold, as a fraction of the lower-quartile distance to sampled references.
# It applies to video frames, whose control distance is very small.
_MAX_FRAME_DISTANCE_RATIO = 0.2
_SAMPLE_SIZE = 64


def compute_perceptual_hashes(pixels: np.ndarray) -> list[str]:
    """Return hexadecimal hashes of (num_images, H, W, C) uint8 `pixels`. A blank image's hash is empty."""
    image_count, height, width, channels = pixels.shape
    vertical_spectrum = _get_dct_basis(height) @ pixels.reshape(image_count, height, -1).astype(np.float32)
    spectrum = vertical_spectrum @ _get_dct_basis(width).repeat(channels, axis=1).T / channels
    spectrum[np.abs(spectrum) < 1e-3] = 0  # rounding errors, which the square root would amplify
    frequency_weights = np.hypot(*np.indices((_FREQUENCY_COUNT, _FREQUENCY_COUNT))).ravel() ** 0.5
    spectrum = spectrum.reshape(image_count, -1) * frequency_weights
    # The signed square root compresses large coefficients, such as those of a layout common to all images.
    bits = np.packbits((np.sign(spectrum) * np.sqrt(np.abs(spectrum))) @ _get_projection_matrix() > 0, axis=1)
    return [row.tobytes().hex() if row.any() else "" for row in bits]


def match_perceptual_hashes(query_hashes: Sequence[str], reference_hashes: Sequence[str]) -> list[list[int]]:
    """Return the indices of each query's duplicates in `reference_hashes`, nearest first."""
    query_indices = [index for index, hex_hash in enumerate(query_hashes) if hex_hash]
    reference_indices = [index for index, hex_hash in enumerate(reference_hashes) if hex_hash]
    matches: list[list[int]] = [[] for _ in query_hashes]
    if not (query_indices and reference_indices):
        return matches
    queries, references = (
        np.frombuffer(bytes.fromhex("".join(hashes)), np.uint8).reshape(-1, PERCEPTUAL_HASH_BYTES)
        for hashes in (query_hashes, reference_hashes)
    )
    distances, nearest_indices = _find_nearest_hashes(queries, references, _CONTROL_RANK)
    control_distance = distances[:, -1:] if len(references) >= _CONTROL_RANK else _DEFAULT_CONTROL_DISTANCE
    sample_hashes = np.random.default_rng(0).permutation(np.unique(references, axis=0))[:_SAMPLE_SIZE]
    lower_quartile = _find_nearest_hashes(queries, sample_hashes, len(sample_hashes) // 4 + 1)[0][:, -1:]
    threshold = np.maximum(_MAX_DISTANCE_RATIO * control_distance, _MAX_FRAME_DISTANCE_RATIO * lower_quartile)
    for row, rank in np.argwhere(distances < threshold - _DISTANCE_MARGIN).tolist():
        matches[query_indices[row]].append(reference_indices[nearest_indices[row, rank]])
    return matches


def _find_nearest_hashes(
    queries: np.ndarray, references: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the Hamming distances and indices of the `k` nearest references, each (num_queries, <= k).

    `queries` and `references` have shape (num_hashes, PERCEPTUAL_HASH_BYTES).
    """
    import cv2

    k = min(k, len(references))
    return cv2.batchDistance(queries, references, cv2.CV_32S, normType=cv2.NORM_HAMMING, K=k)


@functools.lru_cache(8)
def _get_dct_basis(size: int) -> np.ndarray:
    """Return a DCT basis of shape (_FREQUENCY_COUNT, size), scaled to be independent of the resolution."""
    orders = np.arange(_FREQUENCY_COUNT)[:, None]
    basis = np.cos(np.pi * orders * (np.arange(size) + 0.5) / size) * (orders < size) / size
    return basis.astype(np.float32)


@functools.cache
def _get_projection_matrix() -> np.ndarray:
    """Return a fixed (256, 256) matrix of +1/-1, from SHAKE-256, as NumPy's RNG varies by release."""
    random_bytes = hashlib.shake_256(b"visionkit sketch").digest(_FREQUENCY_COUNT**2 * PERCEPTUAL_HASH_BYTES)
    return np.unpackbits(np.frombuffer(random_bytes, np.uint8)).reshape(_FREQUENCY_COUNT**2, -1) * 2.0 - 1
