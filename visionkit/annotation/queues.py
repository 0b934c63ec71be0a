"""The review page's queues, each sorted by decreasing priority."""

from collections import defaultdict
from functools import cached_property

import numpy as np
import torch

from visionkit.annotation.active_learning import compute_eligible_mask, select_by_coverage
from visionkit.annotation.class_names import have_conflicting_labels
from visionkit.annotation.model_predictions import CONFIDENCE_THRESHOLD
from visionkit.annotation.prediction_state import MIN_SCORED_COUNT, PredictionState
from visionkit.datasets.duplicates.grouping import label_components
from visionkit.datasets.splitting import draw_stratified_indices
from visionkit.ood import FALSE_POSITIVE_RATE
from visionkit.tasks.label_parsing import UNKNOWN_SUFFIX

# Thresholds on `rank_label_errors` scores; higher for multi-label, where each class can be a false positive.
_MULTICLASS_ERROR_THRESHOLD, _MULTILABEL_ERROR_THRESHOLD = 0.75, 0.9
# `label_errors` omits classes with fewer labelled images, for which the linear probe is unreliable.
_MIN_CLASS_SIZE = 5
_MAX_CONFLICT_GROUP_SIZE = 12
_MAX_REFERENCE_COUNT = 1500
_BLOCK_SIZE = 4096


class ReviewQueues:
    """The queues for one `PredictionState`, as indices into the image pool."""

    def __init__(self, state: PredictionState) -> None:
        self._state = state
        self._pool = state.image_pool
        self._pending_indices = np.flatnonzero(state.pending_mask)

    def rank_for_labeling(self, skipped_indices: np.ndarray, count: int) -> np.ndarray:
        """Return (num_pending,) indices: `count` ranked as in `suggest`, then the other pending images.

        The ranking omits the (num_skipped,) `skipped_indices` and their duplicates.
        """
        state, pool = self._state, self._pool
        margins = None
        if state.probe_predictions:
            margins = state.probe_predictions.margins
        elif state.model_predictions:
            margins = state.confidence
        eligible_mask = compute_eligible_mask(pool, state.rows)
        eligible_mask &= ~pool.compute_duplicate_mask(skipped_indices)
        labelled_indices = state.training_labels.train_indices
        selected_indices = select_by_coverage(pool, eligible_mask, labelled_indices, margins, count)
        remaining_indices = np.setdiff1d(self._pending_indices, selected_indices)
        order = np.argsort(pool.duplicate_ids[remaining_indices], kind="stable")
        return np.array([*selected_indices, *remaining_indices[order]], np.int64)

    @cached_property
    def confident(self) -> np.ndarray:
        """The (num_confident,) indices of confident predictions, grouped by predicted labels."""
        state = self._state
        indices = self._pending_indices[state.confidence[self._pending_indices] >= CONFIDENCE_THRESHOLD]
        indices = np.setdiff1d(indices, np.union1d(self.out_of_distribution, self.uncertain))
        indices = indices[np.argsort(-state.confidence[indices], kind="stable")]
        ranks: dict[bytes, int] = {}
        sort_keys = [ranks.setdefault(row.tobytes(), len(ranks)) for row in state.predicted_matrix[indices]]
        return indices[np.argsort(sort_keys, kind="stable")]

    @cached_property
    def random(self) -> np.ndarray:
        population = self._state.population
        return population[self._state.pending_mask[population]]

    @cached_property
    def uncertain(self) -> np.ndarray:
        state = self._state
        if state.model_predictions:
            uncertain_mask = state.model_predictions.uncertain_mask
        elif state.probe_predictions:
            uncertain_mask = state.confidence < CONFIDENCE_THRESHOLD
        else:
            return self._pending_indices[:0]
        indices = np.flatnonzero(uncertain_mask & state.pending_mask)
        return indices[np.argsort(state.confidence[indices], kind="stable")]

    @cached_property
    def out_of_distribution(self) -> np.ndarray:
        """The (num_outliers,) indices that the model flags, or else those far from all labelled images."""
        state = self._state
        labels = state.training_labels
        if state.model_predictions:
            return np.flatnonzero(state.model_predictions.ood_mask & state.pending_mask)
        if len(labels.train_indices) < MIN_SCORED_COUNT or not state.probe_predictions:
            return self._pending_indices[:0]
        targets = labels.get_labels(np.arange(len(self._pool)))
        reference_indices = draw_stratified_indices(labels.train_indices, targets, _MAX_REFERENCE_COUNT)
        embeddings = torch.from_numpy(self._pool.embeddings)
        reference_embeddings = embeddings[reference_indices].T
        group_ids = self._pool.group_ids[reference_indices]
        pairwise_similarity = (embeddings[reference_indices] @ reference_embeddings).numpy()
        reference_scores = pairwise_similarity.max(axis=1, where=group_ids[:, None] != group_ids, initial=-1)
        threshold = np.quantile(reference_scores, FALSE_POSITIVE_RATE)
        blocks = embeddings[torch.from_numpy(self._pending_indices)].split(_BLOCK_SIZE)
        max_similarities = torch.cat([(block @ reference_embeddings).amax(dim=1) for block in blocks])
        return self._pending_indices[
            max_similarities.argsort(stable=True).numpy()[: int((max_similarities < threshold).sum())]
        ]

    @cached_property
    def label_errors(self) -> np.ndarray:
        """The (num_errors,) indices of likely label errors.

        Test images are omitted, because correcting only mispredicted test labels inflates the test metrics.
        """
        labels = self._state.training_labels
        probe = self._state.probe_predictions
        if not probe or len(indices := probe.holdout_indices) < MIN_SCORED_COUNT:
            return self._pending_indices[:0]
        targets = labels.get_labels(indices)
        order, error_scores = labels.task.rank_label_errors(targets, probe.probabilities[indices])
        threshold = _MULTILABEL_ERROR_THRESHOLD if labels.task.is_multilabel else _MULTICLASS_ERROR_THRESHOLD
        indices = indices[order[error_scores > threshold]]
        rare_class_mask = (labels.label_matrix == 1).sum(axis=0) < _MIN_CLASS_SIZE
        has_rare_class = (labels.label_matrix[indices] == 1)[:, rare_class_mask].any(axis=1)
        is_verified = np.array([self._state.rows[index].annotation.is_verified for index in indices], bool)
        return indices[~has_rare_class & ~is_verified]

    @cached_property
    def conflicts(self) -> list[list[int]]:
        """Index groups of duplicates with different labels, unless the user kept all of them.

        A group above `_MAX_CONFLICT_GROUP_SIZE`, such as a video, is reduced to its conflicting pairs.
        """
        state, pool = self._state, self._pool
        annotations = [row.annotation for row in state.rows]
        label_hashes = np.array([hash(frozenset(annotation.labels or ())) for annotation in annotations])
        labelled_pairs = pool.duplicate_pairs[state.labelled_mask[pool.duplicate_pairs].all(axis=1)]
        conflict_mask = label_hashes[labelled_pairs[:, 0]] != label_hashes[labelled_pairs[:, 1]]
        component_ids = label_components(len(pool), labelled_pairs[conflict_mask])
        group_sizes = np.bincount(pool.duplicate_ids, state.labelled_mask)[pool.duplicate_ids]
        group_ids = np.where(group_sizes > _MAX_CONFLICT_GROUP_SIZE, -1 - component_ids, pool.duplicate_ids)
        indices_by_group = defaultdict(list)
        for index in np.flatnonzero(state.labelled_mask & (group_sizes > 1)).tolist():
            indices_by_group[group_ids[index]].append(index)
        return [
            indices
            for indices in indices_by_group.values()
            if have_conflicting_labels(annotations[i] for i in indices)
            and not all(annotations[i].is_conflict_kept for i in indices)
        ]

    @cached_property
    def unknown_labels(self) -> np.ndarray:
        """The (num_images,) indices of images with an unknown label, by its decreasing probability."""
        state = self._state
        columns = {name + UNKNOWN_SUFFIX: column for column, name in enumerate(state.classes)}
        scores: dict[int, float] = {}
        for index, row in enumerate(state.rows if state.snapshot.is_multilabel else ()):
            labels = row.annotation.labels or ()
            if any(label.endswith(UNKNOWN_SUFFIX) for label in labels):
                unknown_columns = [columns[label] for label in labels if label in columns and not row.is_test]
                scores[index] = state.probabilities[index, unknown_columns].max(initial=0)
        return np.array(sorted(scores, key=lambda index: -scores[index]), np.int64)

    def rank_class_images(self, name: str) -> np.ndarray:
        """Return the (class_size,) indices of class `name` by increasing probability: label errors first."""
        state = self._state
        indices = np.flatnonzero([name in (row.annotation.labels or ()) for row in state.rows])
        if name not in state.classes:
            return indices
        return indices[np.argsort(state.probabilities[indices, state.classes.index(name)], kind="stable")]

    def rank_by_similarity(self, image_index: int) -> np.ndarray:
        """Return (num_images,) indices: `image_index`, then the others by decreasing cosine similarity."""
        similarity = self._pool.embeddings @ self._pool.embeddings[image_index]
        similarity[image_index] = np.inf
        order = np.argsort(-similarity, kind="stable")
        return order[self._state.in_manifest_mask[order]]
