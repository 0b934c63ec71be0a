"""A linear probe on the pool's embeddings, refitted whenever the labels change."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from visionkit.annotation.image_pool import ImagePool
from visionkit.annotation.rows import ManifestRow
from visionkit.evaluation import fit_temperature
from visionkit.evaluation.arrays import UNKNOWN_LABEL
from visionkit.evaluation.multilabel_calibration import fit_platt_scaling
from visionkit.models.ridge import fit_ridge
from visionkit.tasks import ClassificationTask, create_task
from visionkit.tasks.label_parsing import UNKNOWN_SUFFIX

FOLD_COUNT = 5
_RIDGE_STRENGTH = 0.2
# Uncalibrated logits are `_LOGIT_SCALE * (scores - 0.5)`, where the ridge `scores` are near 0 or 1.
_LOGIT_SCALE = 4.0
_MIN_CALIBRATION_SIZE, _MAX_CALIBRATION_SIZE = 10, 2000


@dataclass(frozen=True)
class TrainingLabels:
    """The labels of an image pool, as arrays.

    Attributes:
        classes: The classes that occur in `train_indices`, followed by any `extra_classes`.
        label_matrix: Shape (num_images, num_classes), with values 1, 0 or `UNKNOWN_LABEL`.
        train_indices: Shape (num_labelled,); the labelled images, except test images (to avoid data leakage).
    """

    task: ClassificationTask
    classes: list[str]
    label_matrix: np.ndarray
    train_indices: np.ndarray

    @classmethod
    def from_rows(
        cls, rows: Sequence[ManifestRow], is_multilabel: bool, extra_classes: Sequence[str] = ()
    ) -> TrainingLabels:
        row_labels = {
            index: row.annotation.labels
            for index, row in enumerate(rows)
            if row.annotation.labels is not None and not row.is_test
        }
        names = {name for labels in set(row_labels.values()) for name in labels}
        classes = sorted(name for name in names if not (is_multilabel and name.endswith(UNKNOWN_SUFFIX)))
        classes = list(dict.fromkeys([*classes, *extra_classes]))
        label_encoding = {
            name + UNKNOWN_SUFFIX: (column, UNKNOWN_LABEL) for column, name in enumerate(classes)
        }
        label_encoding |= {name: (column, 1) for column, name in enumerate(classes)}
        matrix_entries = [
            (index, *label_encoding[name])
            for index, labels in row_labels.items()
            for name in labels
            if name in label_encoding
        ]
        row_indices, column_indices, values = np.array(matrix_entries, np.int64).reshape(-1, 3).T
        label_matrix = np.zeros((len(rows), len(classes)), np.int8)
        label_matrix[row_indices, column_indices] = values
        train_indices = np.array([*row_labels], np.int64)
        task = create_task("multi" if is_multilabel else "single")
        assert isinstance(task, ClassificationTask)
        return cls(task.fit_constraints(label_matrix[train_indices]), classes, label_matrix, train_indices)

    @property
    def is_trainable(self) -> bool:
        targets = self.label_matrix[self.train_indices]
        return bool(((targets == 1).any(axis=0) & (targets == 0).any(axis=0)).any())

    def get_labels(self, indices: np.ndarray) -> np.ndarray:
        """Return the labels of the (n,) `indices` in the format of `task`: (n,) or (n, num_classes)."""
        return self.task.from_label_matrix(self.label_matrix[indices])

    def get_fit_targets(self, indices: np.ndarray) -> np.ndarray:
        """Return the (n, num_classes) rows of `label_matrix` that a fit on the (n,) `indices` uses.

        A new label has no negatives and would be predicted for every image, so its unknown values become 0.
        """
        targets = self.label_matrix[indices]
        return np.where((targets == 0).any(axis=0), targets, targets == 1)

    def predict_label_matrix(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the predicted labels as booleans. Both arrays have shape (n, num_classes)."""
        predicted_labels = self.task.apply_decision_rule(probabilities)
        return (self.task.to_label_matrix(predicted_labels, probabilities.shape[1]) == 1) & (
            probabilities > 0
        )

    def predict_scores(
        self, embeddings: np.ndarray, train_indices: np.ndarray, query_embeddings: np.ndarray
    ) -> np.ndarray:
        """Fit a ridge model and return its (num_queries, num_classes) scores for `query_embeddings`.

        Shapes: `embeddings` (num_images, dim), `train_indices` (n,), `query_embeddings` (num_queries, dim).
        """
        targets = self.get_fit_targets(train_indices)
        # `total_variance` is 1 because `embeddings` are L2-normalized.
        model = fit_ridge(embeddings[train_indices], targets, strength=_RIDGE_STRENGTH, total_variance=1)
        return model.predict(query_embeddings)

    def compute_margins(self, scores: np.ndarray) -> np.ndarray:
        """Return the (num_images,) decision boundary distances of (num_images, num_classes) `scores`."""
        if not self.task.is_multilabel:
            return np.diff(np.partition(scores, -2, axis=1)[:, -2:], axis=1)[:, 0]
        return np.abs(scores - 0.5).min(axis=1)


@dataclass(frozen=True)
class ProbePredictions:
    """The linear probe's predictions for an image pool.

    Attributes:
        probabilities: Shape (num_images, num_classes). The rows at `holdout_indices` are out-of-fold.
        margins: Shape (num_images,); the distances from the decision boundary.
        holdout_indices: Shape (num_holdout,); the images predicted by grouped cross-validation.
    """

    probabilities: np.ndarray
    margins: np.ndarray
    holdout_indices: np.ndarray


def fit_linear_probe(image_pool: ImagePool, labels: TrainingLabels) -> ProbePredictions | None:
    if not labels.is_trainable:
        return None
    embeddings = image_pool.embeddings
    train_indices = labels.train_indices
    scores = labels.predict_scores(embeddings, train_indices, embeddings)
    margins = labels.compute_margins(scores)
    fold_ids = np.unique(image_pool.group_ids[train_indices], return_inverse=True)[1] % FOLD_COUNT
    holdout_indices = train_indices if fold_ids.any() else train_indices[:0]
    for fold in np.unique(fold_ids) if len(holdout_indices) else ():
        fold_indices = train_indices[fold_ids == fold]
        fit_indices = train_indices[fold_ids != fold]
        scores[fold_indices] = labels.predict_scores(embeddings, fit_indices, embeddings[fold_indices])
    logits = _calibrate_logits(_LOGIT_SCALE * (scores - 0.5), labels, holdout_indices[:_MAX_CALIBRATION_SIZE])
    return ProbePredictions(labels.task.predict_uncalibrated(logits)[0], margins, holdout_indices)


def _calibrate_logits(logits: np.ndarray, labels: TrainingLabels, holdout_indices: np.ndarray) -> np.ndarray:
    if not labels.task.is_multilabel:  # a class with one image cannot be predicted out of fold
        targets = labels.label_matrix[holdout_indices]
        holdout_indices = holdout_indices[targets[:, targets.sum(axis=0) > 1].any(axis=1)]
    if len(holdout_indices) < _MIN_CALIBRATION_SIZE:
        return logits
    if not labels.task.is_multilabel:
        return logits / fit_temperature(logits[holdout_indices], labels.get_labels(holdout_indices))
    targets = labels.get_fit_targets(holdout_indices)
    [scales], shifts = fit_platt_scaling(logits[None, holdout_indices], targets)
    return logits * scales + shifts
