"""Duplicate search pipeline: hashing, scene detection, candidate selection, verification and grouping."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from visionkit.datasets.duplicates import candidates
from visionkit.datasets.duplicates.alignment import downsample_image, to_grayscale
from visionkit.datasets.duplicates.grouping import label_components, merge_scenes
from visionkit.datasets.duplicates.neighbors import MAX_EXHAUSTIVE_COUNT
from visionkit.datasets.duplicates.orientations import ThumbnailIndex
from visionkit.datasets.duplicates.pan_tracking import find_pan_edges
from visionkit.datasets.duplicates.scenes import SceneDetector
from visionkit.datasets.duplicates.spanning_tree import SpanningTree
from visionkit.datasets.duplicates.verification import DuplicateVerifier

THUMBNAIL_SIZE = 16
MAX_FRAMES_PER_SCENE = 6
# For a large dataset of small images, the second neighbor search is skipped if more than this fraction of
# the images remains after `_select_scene_frames`.
SINGLE_SEARCH_MIN_FRACTION = 0.98


@dataclass(frozen=True)
class Duplicates:
    """The duplicate pairs and groups of a dataset.

    Attributes:
        pairs: Indices i < j of direct matches, of shape (num_pairs, 2). The first of several identical images
            is paired with each of the others, and represents them in near-duplicate matches. A scene has
            about one pair per frame. A pair spans two groups where a chain of matches was split.
        similarity: Scores in (0, 1], of shape (num_pairs,). Identical images score 1.
        groups: Zero-based group ids, of shape (num_images,). An image without a match has a unique id.
    """

    pairs: np.ndarray
    similarity: np.ndarray
    groups: np.ndarray


def find_duplicates(pixels: np.ndarray, features: np.ndarray | None) -> Duplicates:
    """Find exact, edited, flipped and rotated duplicates, and the frames of videos, bursts and volumes.

    Args:
        pixels: uint8 images of shape (num_images, height, width, 1 or 3). They are read one at a time, so a
            memory map works. Images of up to 64 px are compared pixel by pixel, without alignment.
        features: Embeddings of shape (num_images, num_features), which help detect crops, or None.
    """
    thumbnails, original_indices = _scan_images(pixels)
    unique_indices, inverse = np.unique(original_indices, return_inverse=True)
    if len(unique_indices) > 1:
        features = None if features is None else candidates.project_features(features[unique_indices])
        thumbnail_index = ThumbnailIndex(thumbnails[unique_indices])
        matches = _find_near_duplicates(pixels, unique_indices, thumbnail_index, features)
    else:
        matches = Duplicates(np.empty((0, 2), np.int64), np.empty(0), np.zeros(len(unique_indices), np.int64))
    copy_indices = np.flatnonzero(original_indices != np.arange(len(pixels)))
    exact_pairs = np.column_stack([original_indices[copy_indices], copy_indices])
    _, first_indices, groups = np.unique(matches.groups[inverse], return_index=True, return_inverse=True)
    return Duplicates(
        pairs=np.vstack([exact_pairs, unique_indices[matches.pairs]]),
        similarity=np.concatenate([np.ones(len(copy_indices)), matches.similarity]),
        groups=first_indices.argsort().argsort()[groups],  # Numbered in order of first appearance.
    )


def _find_near_duplicates(
    pixels: np.ndarray,
    unique_indices: np.ndarray,
    thumbnail_index: ThumbnailIndex,
    features: np.ndarray | None,
) -> Duplicates:
    """Find the near-duplicates in `pixels[unique_indices]`. The returned indices refer to that subset.

    `pixels` has shape (num_images, height, width, channels), `unique_indices` (num_unique,) and `features`
    (num_unique, dim).
    """
    image_count = len(unique_indices)
    neighbors = thumbnail_index.find_neighbors(candidates.CONTROL_RANK)
    tree = SpanningTree(thumbnail_index, neighbors)
    scene_edges = tree.pairs[SceneDetector(pixels, unique_indices, thumbnail_index, tree).find_edges()]
    pan_edges = find_pan_edges(pixels, unique_indices, neighbors, label_components(image_count, scene_edges))
    edges = np.vstack([scene_edges, pan_edges])
    edge_lengths = thumbnail_index.match_orientations(edges[:, 0], edges[:, 1:])[1].ravel()
    scene_ids = label_components(image_count, edges)

    subset_rows = _select_scene_frames(scene_ids, tree.pairs[np.diff(scene_ids[tree.pairs]).ravel() != 0])
    verifier = DuplicateVerifier(pixels)
    all_rows = np.arange(image_count)
    single_search_threshold = max(MAX_EXHAUSTIVE_COUNT, SINGLE_SEARCH_MIN_FRACTION * image_count)
    if verifier.has_small_images and len(subset_rows) > single_search_threshold:
        proposals = [(all_rows, candidates.propose_small_image_pairs(neighbors))]
    else:
        subset_features = None if features is None else features[subset_rows]
        upright_pairs = candidates.propose_upright_pairs(
            thumbnail_index.normalized_thumbnails[subset_rows], subset_features
        )
        proposals = [
            (subset_rows, upright_pairs),
            (all_rows, candidates.propose_reoriented_pairs(neighbors, features)),
        ]
    score_by_pair = {}
    for rows, proposal in proposals:
        for first, second, score in _verify_candidates(
            verifier, proposal, unique_indices[rows], scene_ids[rows]
        ):
            score_by_pair[rows[first], rows[second]] = score
    pairs = np.array([*score_by_pair], np.int64).reshape(-1, 2)
    scores = np.array([*score_by_pair.values()])
    return Duplicates(
        pairs=np.vstack([edges, pairs]),
        similarity=np.concatenate([1 - edge_lengths**2 / 4, scores]),
        # Small images are not aligned, so a chain of matches indicates similar content, not camera motion.
        groups=merge_scenes(scene_ids, pairs, scores, follow_chains=not verifier.has_small_images),
    )


def _select_scene_frames(scene_ids: np.ndarray, exit_edges: np.ndarray) -> np.ndarray:
    """Return the (num_selected,) indices of up to `MAX_FRAMES_PER_SCENE` frames per scene.

    The limit keeps a frame's negative control outside its scene. Endpoints of the (num_edges, 2) `exit_edges`
    between scenes are selected first. `scene_ids` has shape (num_images,).
    """
    frames_by_scene: defaultdict[int, set[int]] = defaultdict(set)
    for index in (*exit_edges.ravel().tolist(), *range(len(scene_ids))):
        if len(frames := frames_by_scene[scene_ids[index]]) < MAX_FRAMES_PER_SCENE:
            frames.add(index)
    return np.sort([index for frames in frames_by_scene.values() for index in frames])


def _verify_candidates(
    verifier: DuplicateVerifier, proposal: candidates.CandidatePairs, indices: np.ndarray, scenes: np.ndarray
) -> Iterator[tuple[int, int, float]]:
    """Yield `(first, second, score)` per cross-scene match. `indices` and `scenes` are (num_images,)."""
    controls = proposal.controls
    image_indices = indices.tolist()
    pair_scenes = scenes[proposal.pairs[:, :2]]
    cross_scene_pairs = proposal.pairs[pair_scenes[:, 0] != pair_scenes[:, 1]]
    for first, second, orientation in np.unique(cross_scene_pairs, axis=0).tolist():
        pairs = [(first, second, orientation)]
        if controls is not None:
            pairs += [(i, *controls[i].tolist()) for i in (first, second)]
        pair, *control_pairs = ((image_indices[i], image_indices[j], transform) for i, j, transform in pairs)
        if score := verifier.score_pair(pair, control_pairs):
            yield first, second, score


def _scan_images(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (num_images, size, size) thumbnails, and the (num_images,) index of each image's first copy.

    `pixels` has shape (num_images, height, width, channels).
    """
    size = min(THUMBNAIL_SIZE, *pixels.shape[1:3])
    thumbnails = np.empty((len(pixels), size, size), np.float32)
    original_indices = np.empty(len(pixels), np.int64)
    index_by_hash: dict[bytes, int] = {}
    for index in range(len(pixels)):
        image = np.ascontiguousarray(pixels[index])
        thumbnails[index] = downsample_image(to_grayscale(image), size)
        original_indices[index] = index_by_hash.setdefault(hashlib.sha256(image.data).digest(), index)
    return thumbnails, original_indices
