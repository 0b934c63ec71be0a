"""The review session, which provides the page's data in JSON-serializable form."""

import threading
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from visionkit.annotation.editor import ManifestEditor
from visionkit.annotation.image_pool import ImagePool
from visionkit.annotation.manifest import ReviewManifest
from visionkit.annotation.model_predictions import PoolPredictions
from visionkit.annotation.prediction_state import PredictionState
from visionkit.annotation.queues import ReviewQueues
from visionkit.annotation.rows import ManifestRow
from visionkit.annotation.thumbnails import encode_thumbnail_url
from visionkit.errors import OptionError
from visionkit.utils.class_matching import ClassMatcher
from visionkit.utils.shell import format_shell_command

_TOP_CLASS_COUNT = 3
_NEIGHBOR_COUNT = 6
# Queue names that are also `ReviewQueues` attributes.
_RANKED_QUEUES = ("confident", "random", "uncertain", "out_of_distribution", "label_errors", "unknown_labels")
_EXCLUDED_QUEUES = ("excluded", "unreadable")


class ReviewSession:
    """The server state of `review`. The linear probe is refitted on read, to keep save latency low."""

    def __init__(
        self,
        manifest: ReviewManifest,
        image_pool: ImagePool,
        model_predictions: PoolPredictions | None = None,
    ) -> None:
        self.editor = ManifestEditor(manifest)
        self._manifest_path = manifest.path.absolute()
        self._image_pool = image_pool
        self._model_predictions = model_predictions
        self._index_by_id = {row_id: index for index, row_id in enumerate(image_pool.row_ids)}
        self._path_by_id = {row.id: row.path for row in manifest.rows.values() if row.id in self._index_by_id}
        self._fit_lock = threading.Lock()
        self._cached_state: tuple[PredictionState, ReviewQueues] | None = None

    def _get_current_state(self) -> tuple[PredictionState, ReviewQueues]:
        with self._fit_lock:
            snapshot = self.editor.create_snapshot()
            if not self._cached_state or self._cached_state[0].snapshot.version != snapshot.version:
                state = PredictionState(self._image_pool, snapshot, self._model_predictions)
                self._cached_state = state, ReviewQueues(state)
            return self._cached_state

    def get_summary(self) -> dict[str, Any]:
        state, queues = self._get_current_state()
        snapshot = state.snapshot
        annotations = [row.annotation for row in snapshot.rows.values()]
        class_counts = Counter(name for annotation in annotations for name in annotation.labels or ())
        pending_count = int(state.pending_mask.sum())
        metrics = {
            "random": state.estimate_metric(state.random_sample),
            "all": state.estimate_metric(state.training_labels.train_indices),
        }
        queue_sizes = {name: len(getattr(queues, name)) for name in (*_RANKED_QUEUES, "conflicts")}
        queue_sizes |= {name: len(self._list_excluded_rows(state, name)) for name in _EXCLUDED_QUEUES}
        return {
            "train_command": format_shell_command(
                ["visionkit", "train", self._manifest_path, "--out", "RUN"]
            ),
            "is_multilabel": snapshot.is_multilabel,
            "has_model": self._model_predictions is not None,
            "classes": [
                {"name": name, "count": class_counts[name], "recall": state.recalls.get(name)}
                for name in snapshot.classes
            ],
            "aliases": [*ClassMatcher(snapshot.classes).aliases.items()],
            "renamed_classes": [*snapshot.renamed_classes.items()],
            "labelled_count": sum(annotation.labels is not None for annotation in annotations),
            "pending_count": pending_count,
            "random_sample_size": len(state.random_sample),
            "metrics": {name: vars(metric) if metric else None for name, metric in metrics.items()},
            "queue_sizes": queue_sizes | {"next": pending_count},
        }

    def get_queue_page(
        self, queue: str, query: str, skipped_ids: Sequence[str], count: int
    ) -> dict[str, Any]:
        """Return the first `count` items of `queue` that are not in `skipped_ids`, and the remaining count.

        `query` is a class name for the queue `class`, and a row id for the queue `similar`.
        """
        state, queues = self._get_current_state()
        if queue in _EXCLUDED_QUEUES:
            skipped_id_set = set(skipped_ids)
            rows = [row for row in self._list_excluded_rows(state, queue) if row.id not in skipped_id_set]
            return {"items": [*map(self._build_item, rows[:count])], "remaining_count": len(rows[count:])}
        pool_ids = self._index_by_id.keys() & skipped_ids
        skipped_indices = np.array([self._index_by_id[row_id] for row_id in pool_ids], np.int64)
        if queue == "conflicts":
            groups = [group for group in queues.conflicts if not np.isin(group, skipped_indices).all()]
            group_count = max(1, int(np.searchsorted(np.cumsum([*map(len, groups)]), count, "right")))
            items = [
                self._build_predicted_item(state, index) | {"conflict_group": group_index}
                for group_index, group in enumerate(groups[:group_count])
                for index in group
            ]
            return {"items": items, "remaining_count": len(groups[group_count:])}
        if queue == "next":
            ranked_indices = queues.rank_for_labeling(skipped_indices, count)
        elif queue == "class":
            ranked_indices = queues.rank_class_images(query)
        elif queue == "similar":
            ranked_indices = queues.rank_by_similarity(self._get_index(query))
        elif queue in _RANKED_QUEUES:
            ranked_indices = getattr(queues, queue)
        else:
            raise OptionError(f"Unknown `queue` {queue[:100]!r}. Reload the page.")
        ranked_indices = ranked_indices[~np.isin(ranked_indices, skipped_indices)]
        if queue == "random":  # omit predictions, which would bias the labels used for evaluation
            items = [self._build_item(state.rows[index]) for index in ranked_indices[:count]]
        else:
            items = [self._build_predicted_item(state, index) for index in ranked_indices[:count]]
        return {"items": items, "remaining_count": len(ranked_indices[count:])}

    def list_neighbors(self, row_id: str) -> list[dict[str, Any]]:
        """Return the labelled images that are most similar to `row_id`."""
        state, queues = self._get_current_state()
        image_index = self._get_index(row_id)
        ranked_indices = queues.rank_by_similarity(image_index)
        neighbor_indices = ranked_indices[
            state.labelled_mask[ranked_indices] & (ranked_indices != image_index)
        ][:_NEIGHBOR_COUNT]
        return [self._build_item(state.rows[index]) for index in neighbor_indices]

    def get_thumbnail_url(self, row_id: str, image_size: int) -> str:
        """Return a pool image as a data URL, the only source that the content security policy allows."""
        self._get_index(row_id)
        return encode_thumbnail_url(self._path_by_id[row_id], image_size, self._image_pool.window)

    def _build_item(self, row: ManifestRow) -> dict[str, Any]:
        return {
            "id": row.id,
            "name": f"{row.path.parent.name}/{row.path.name}",
            "annotation": row.annotation,
            "is_test": row.is_test,
            "read_error": self._image_pool.read_errors.get(row.id),
        }

    def _build_predicted_item(self, state: PredictionState, index: int) -> dict[str, Any]:
        item = self._build_item(state.rows[index])
        probabilities = state.probabilities[index]
        if state.rows[index].is_test or not probabilities.any():  # predictions would bias test labels
            return item
        if (model := state.model_predictions) and model.predicted_mask[index]:
            item["model_labels"] = [model.classes[i] for i in np.flatnonzero(model.label_matrix[index])]
        top_indices = np.argsort(-probabilities)[:_TOP_CLASS_COUNT]
        return item | {
            "prediction": [state.classes[i] for i in np.flatnonzero(state.predicted_matrix[index])],
            "probabilities": probabilities[state.predicted_matrix[index]].tolist(),
            "confidence": float(state.confidence[index]),
            "top_classes": [[state.classes[i], float(probabilities[i])] for i in top_indices],
        }

    def _list_excluded_rows(self, state: PredictionState, queue: str) -> list[ManifestRow]:
        rows = state.snapshot.rows
        if queue == "excluded":
            return [row for row in rows.values() if row.annotation.is_excluded]
        unreadable_rows = [rows[row_id] for row_id in self._image_pool.read_errors if row_id in rows]
        return [row for row in unreadable_rows if not row.annotation.is_excluded]

    def _get_index(self, row_id: str) -> int:
        if row_id not in self._path_by_id:
            raise UnknownImageError(
                f"The image of `row_id` {row_id[:100]!r} is unreadable, or was added after `review` started."
            )
        return self._index_by_id[row_id]


class UnknownImageError(OptionError):
    """Raised for a row id that is not in the image pool."""
