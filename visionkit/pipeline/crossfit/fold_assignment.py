"""The assignment of training images to the folds of cross-fitting."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from visionkit.datasets.splitting import assign_splits, find_rare_class_groups
from visionkit.pipeline.job import OutOfFoldLogits, TrainingJob
from visionkit.tasks import Task

FOLD_COUNT = 5


@dataclass(frozen=True)
class FoldAssignment:
    """The assignment of the training images to folds. Each array has length num_samples.

    Attributes:
        indices: The dataset indices of the images.
        folds: The fold whose head is not trained on the image, or -1 if all heads are.
        holdout_mask: True for images that have a fold and no duplicate in another fold; these are scored.
        repeat_counts: The oversampling count of each image.
    """

    indices: np.ndarray
    labels: np.ndarray
    folds: np.ndarray
    holdout_mask: np.ndarray
    repeat_counts: np.ndarray
    num_classes: int
    task: Task

    @classmethod
    def from_job(cls, job: TrainingJob) -> Self:
        """Assign `job.data.splits["train"]` to five stratified folds, without dividing a group."""
        dataset = job.data
        indices = dataset.splits["train"]
        labels = dataset.labels[indices]
        groups = dataset.groups[indices]
        folds = assign_splits(
            labels, groups, [1 / FOLD_COUNT] * FOLD_COUNT, job.recipe.seed, first_is_training=False
        )
        # A class with a single group must be in every head's training set.
        folds[find_rare_class_groups(labels, groups, dataset.num_classes, 2)] = -1
        # A long chain of near-duplicates is split into several groups, so a duplicate pair can span folds.
        fold_by_index = np.full(len(dataset), -1)
        duplicate_pairs = dataset.duplicate_index.find_duplicates(dataset.settings.duplicates).pairs
        fold_by_index[indices] = folds
        duplicate_pairs = duplicate_pairs[np.isin(duplicate_pairs, indices).all(axis=1)]
        cross_fold_mask = fold_by_index[duplicate_pairs[:, 0]] != fold_by_index[duplicate_pairs[:, 1]]
        holdout_mask = (folds >= 0) & ~np.isin(indices, duplicate_pairs[cross_fold_mask])
        counts = np.ones(len(indices), np.int64) if job.repeat_counts is None else job.repeat_counts[indices]
        return cls(indices, labels, folds, holdout_mask, counts, dataset.num_classes, dataset.task)

    def restrict_holdout(self, train_indices: np.ndarray) -> Self:
        """Return an assignment in which the dataset indices `train_indices` are never held out."""
        train_mask = np.isin(self.indices, train_indices)
        folds = np.where(train_mask, -1, self.folds)
        return replace(self, folds=folds, holdout_mask=self.holdout_mask & ~train_mask)

    def repeat_samples(self, count: int) -> Self:
        """Return the concatenation of `count` copies of this assignment."""
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        changes: dict[str, Any] = {name: np.concatenate([array] * count) for name, array in arrays.items()}
        return replace(self, **changes)

    def select_holdout(self, logits: np.ndarray) -> OutOfFoldLogits:
        """Return the scored rows of the (num_samples, num_classes) out-of-fold `logits`."""
        mask = self.holdout_mask
        return OutOfFoldLogits(self.indices[mask], self.folds[mask], logits[mask])
