"""Predictions and metrics for one manifest snapshot, from the linear probe and an optional trained model."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from visionkit.annotation.blending import blend_predictions
from visionkit.annotation.editor import ManifestSnapshot
from visionkit.annotation.image_pool import ImagePool
from visionkit.annotation.linear_probe import TrainingLabels, fit_linear_probe
from visionkit.annotation.model_predictions import PoolPredictions
from visionkit.annotation.rows import STATUS_EXCLUDED, Annotation, ManifestRow
from visionkit.evaluation.intervals import compute_interval

MIN_SCORED_COUNT = 10


@dataclass(frozen=True)
class MetricEstimate:
    """A cross-validated metric with its 95% confidence interval and sample size."""

    name: str
    value: float
    low: float
    high: float
    image_count: int


class PredictionState:
    """The predictions for every pool image, given the labels in `snapshot`.

    Attributes:
        rows: The manifest rows, in pool order.
        classes: The columns of `probabilities` and `predicted_matrix`. Empty without a probe or a model.
    """

    def __init__(
        self, image_pool: ImagePool, snapshot: ManifestSnapshot, model_predictions: PoolPredictions | None
    ) -> None:
        self.image_pool = image_pool
        self.snapshot = snapshot
        self.model_predictions = model_predictions
        deleted_row = ManifestRow(Path(), Annotation(None, STATUS_EXCLUDED))
        self.rows = [snapshot.rows.get(row_id, deleted_row) for row_id in image_pool.row_ids]
        self.in_manifest_mask = np.array([row is not deleted_row for row in self.rows])
        self.pending_mask = np.array([row.annotation.is_pending for row in self.rows])
        self.labelled_mask = np.array([row.annotation.labels is not None for row in self.rows])
        self.training_labels = TrainingLabels.from_rows(self.rows, snapshot.is_multilabel)
        self.probe_predictions = fit_linear_probe(image_pool, self.training_labels)
        self.classes, self.probabilities, self.predicted_matrix = self._predict_pool()

    def _predict_pool(self) -> tuple[list[str], np.ndarray, np.ndarray]:
        """Return the classes, and their (num_images, num_classes) probabilities and predicted labels."""
        probe, model = self.probe_predictions, self.model_predictions
        names = [self.snapshot.renamed_classes.get(name, name) for name in model.classes] if model else []
        model_classes = [name for name in names if name in self.snapshot.classes]
        if not (model and model_classes):
            if not probe:
                return [], np.zeros((len(self.rows), 0)), np.zeros((len(self.rows), 0), bool)
            labels = self.training_labels
            return labels.classes, probe.probabilities, labels.predict_label_matrix(probe.probabilities)
        labels = TrainingLabels.from_rows(self.rows, self.snapshot.is_multilabel, model_classes)
        class_mapping = np.equal.outer(names, labels.classes).astype(np.float32)  # sums merged classes
        model_probabilities = (model.probabilities @ class_mapping).clip(0, 1)
        model_matrix = model.label_matrix @ class_mapping > 0
        embeddings = self.image_pool.embeddings
        return labels.classes, *blend_predictions(
            model_probabilities, model_matrix, embeddings, labels, probe
        )

    @cached_property
    def confidence(self) -> np.ndarray:
        """The probability of each image's least confident label decision, with shape (num_images,)."""
        if not self.classes:
            return np.zeros(len(self.image_pool))
        if not self.training_labels.task.is_multilabel:
            return (self.probabilities * self.predicted_matrix).max(axis=1)
        return np.where(self.predicted_matrix, self.probabilities, 1 - self.probabilities).min(axis=1)

    @cached_property
    def population(self) -> np.ndarray:
        """The random queue's (population_size,) indices: initially unlabelled images, in random order."""
        usable_mask = np.array([not (row.annotation.is_excluded or row.is_test) for row in self.rows])
        unlabelled_mask = usable_mask & ~np.array([row.annotation.is_prelabelled for row in self.rows])
        return np.flatnonzero(unlabelled_mask if unlabelled_mask.any() else usable_mask)

    @cached_property
    def random_sample(self) -> np.ndarray:
        """The (sample_size,) prefix of `population` before its first pending image, an unbiased sample."""
        pending_positions = np.flatnonzero(self.pending_mask[self.population])
        return self.population[: pending_positions[0]] if len(pending_positions) else self.population

    @cached_property
    def recalls(self) -> dict[str, float]:
        """The out-of-fold recall of each class with at least `MIN_SCORED_COUNT` labelled images."""
        if not (probe := self.probe_predictions):
            return {}
        labels = self.training_labels
        positive_mask = labels.label_matrix[probe.holdout_indices] == 1
        correct_mask = positive_mask & labels.predict_label_matrix(probe.probabilities[probe.holdout_indices])
        class_counts = zip(labels.classes, correct_mask.sum(axis=0), positive_mask.sum(axis=0), strict=True)
        return {
            name: float(hits / support) for name, hits, support in class_counts if support >= MIN_SCORED_COUNT
        }

    def estimate_metric(self, indices: np.ndarray) -> MetricEstimate | None:
        probe = self.probe_predictions
        if not probe or len(indices := np.intersect1d(indices, probe.holdout_indices)) < MIN_SCORED_COUNT:
            return None
        task = self.training_labels.task
        metric_name = "micro_f1" if task.is_multilabel else "accuracy"
        targets = self.training_labels.get_labels(indices)
        probabilities = probe.probabilities[indices]
        predicted_labels = task.apply_decision_rule(probabilities)
        estimate = task.estimate_metrics(targets, probabilities, predicted_labels)[metric_name]
        group_ids = np.unique(self.image_pool.group_ids[indices], return_inverse=True)[1]
        lower_bound, upper_bound = compute_interval(estimate, group_ids)
        return MetricEstimate(
            task.metric_names[metric_name], estimate.value, lower_bound, upper_bound, len(indices)
        )
