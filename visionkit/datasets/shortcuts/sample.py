"""A stratified sample of independent images for the shortcut search, with cross-validation folds."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

_FOLD_COUNT = 5
_TARGET_SAMPLE_SIZE = 900
_MIN_CLASS_QUOTA = 8
_MAX_CLASS_COUNT = 1000
_MAX_SITE_COUNT = 30
_MIXED_GROUP_QUOTA = 20


@dataclass(frozen=True)
class StratifiedSample:
    """About one image per group and class, so that duplicates and patients count only once.

    Attributes:
        rows: The dataset indices of the sampled images, of shape (num_samples,).
        positive_mask: Whether each image has each class, of shape (num_samples, num_classes).
        observed_mask: Whether each label is observed, of the same shape.
        weights: The inverse sampling rate of each image's class, of shape (num_samples,).
        folds: Fold indices of shape (num_samples,), constant within a group.
    """

    rows: np.ndarray
    positive_mask: np.ndarray
    observed_mask: np.ndarray
    weights: np.ndarray
    folds: np.ndarray

    @cached_property
    def is_multiclass(self) -> bool:
        """Whether every image has exactly one class."""
        return bool(self.observed_mask.all() and (self.positive_mask.sum(1) == 1).all())

    @cached_property
    def is_binary(self) -> bool:
        """Whether there are exactly two mutually exclusive classes, so that one test covers both."""
        return self.positive_mask.any(0).sum() == 2 and self.is_multiclass

    @cached_property
    def target_classes(self) -> np.ndarray:
        """The (num_targets,) indices of the classes to test, which have positives and negatives."""
        has_negatives = (self.observed_mask & ~self.positive_mask).any(0)
        classes = np.flatnonzero(self.positive_mask.any(0) & has_negatives)
        return classes[:1] if self.is_binary else classes

    def get_first_class(self, image_mask: np.ndarray) -> int:
        return int(self.positive_mask[image_mask].any(0).argmax())

    def iterate_folds(
        self, targets: np.ndarray, observed_mask: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield (num_samples,) train and holdout masks, skipping folds with constant training `targets`."""
        for fold in range(_FOLD_COUNT):
            train_mask = observed_mask & (self.folds != fold)
            holdout_mask = observed_mask & (self.folds == fold)
            if holdout_mask.any() and targets[train_mask].any() and not targets[train_mask].all():
                yield train_mask, holdout_mask


def draw_sample(label_matrix: np.ndarray, groups: np.ndarray, rows: np.ndarray) -> StratifiedSample:
    rows = np.random.default_rng(0).permutation(rows)
    # A multi-label image is stratified by its rarest label. Images without labels form the last stratum.
    positive_mask = np.column_stack([label_matrix[rows] == 1, np.ones(len(rows), bool)])
    rarity_order = np.argsort(positive_mask.sum(0), kind="stable")
    strata = positive_mask.take(rarity_order, axis=1).argmax(1)
    group_codes = np.unique(groups[rows], return_inverse=True)[1]

    pair_keys, pair_codes = np.unique(group_codes * len(rarity_order) + strata, return_inverse=True)
    is_mixed_group = np.bincount(pair_keys // len(rarity_order)) > 1
    # With fewer than `_MAX_SITE_COUNT` groups, treat a multi-class group as a site and sample more images.
    quotas = np.where(
        is_mixed_group[group_codes] & (len(is_mixed_group) < _MAX_SITE_COUNT), _MIXED_GROUP_QUOTA, 1
    )
    indices = np.flatnonzero(_count_prior_occurrences(pair_codes) < quotas)

    stratum_sizes = np.bincount(strata[indices])
    sample_sizes = np.minimum(stratum_sizes, _compute_class_quota(stratum_sizes))
    sample_sizes[np.argsort(-stratum_sizes, kind="stable")[_MAX_CLASS_COUNT:]] = 0
    indices = indices[_count_prior_occurrences(strata[indices]) < sample_sizes[strata[indices]]]
    indices = indices[np.argsort(strata[indices], kind="stable")]

    # Groups are assigned round-robin in class order, which stratifies the folds.
    _, first_indices, inverse = np.unique(group_codes[indices], return_index=True, return_inverse=True)
    folds = np.argsort(np.argsort(first_indices))[inverse] % _FOLD_COUNT
    weights = stratum_sizes[strata[indices]] / sample_sizes[strata[indices]]
    order = np.argsort(rows[indices])
    rows = rows[indices][order]
    labels = label_matrix[rows]
    return StratifiedSample(rows, labels == 1, labels >= 0, weights[order], folds[order])


def _count_prior_occurrences(keys: np.ndarray) -> np.ndarray:
    order = np.argsort(keys, kind="stable")
    counts = np.empty(len(keys), np.int64)
    counts[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return counts


def _compute_class_quota(class_sizes: np.ndarray) -> int:
    """Return the largest cap on (num_classes,) `class_sizes` with a total within `_TARGET_SAMPLE_SIZE`."""
    quotas = np.arange(_MIN_CLASS_QUOTA, _TARGET_SAMPLE_SIZE + 1)
    is_feasible = np.minimum(class_sizes, quotas[:, None]).sum(1) <= _TARGET_SAMPLE_SIZE
    return int(quotas[is_feasible].max(initial=_MIN_CLASS_QUOTA))
