"""Constraints on an inferred grouping, so that every class keeps training and test images."""

import re
from collections.abc import Sequence

import numpy as np

from visionkit.datasets.inferred_groups.codes import combine_codes
from visionkit.datasets.splitting import MIN_GROUPS_PER_CLASS, count_groups_per_class

# A cross-class grouping with fewer groups than this is treated as an attribute (sex, scanner), not a case id.
_MIN_SPANNING_GROUPS = 20
# In a class with a lower effective group count, non-numeric ids are treated as subtypes, and are not grouped.
_MIN_EFFECTIVE_GROUPS = 5.5
_MAX_GROUP_FRACTION = 1 / 3
_MAX_EXCLUDED_FRACTION = 0.5
_DIGIT_PATTERN = re.compile(r"\d")


def has_many_groups(groups: np.ndarray) -> bool:
    """Return whether (num_images,) `groups` meet `_MIN_SPANNING_GROUPS` and `_MAX_GROUP_FRACTION`."""
    group_sizes = np.unique(groups, return_counts=True)[1]
    return len(group_sizes) >= _MIN_SPANNING_GROUPS and bool(
        group_sizes.max() <= _MAX_GROUP_FRACTION * group_sizes.sum()
    )


def can_exclude_leaked(leaked_mask: np.ndarray, strata: np.ndarray, train_mask: np.ndarray) -> bool:
    """Return whether every class, and most training images, remain after excluding `leaked_mask`.

    All arrays have shape (num_images,).
    """
    has_all_classes = np.isin(strata[train_mask], strata[train_mask & ~leaked_mask]).all()
    return bool(has_all_classes and leaked_mask[train_mask].mean() <= _MAX_EXCLUDED_FRACTION)


def find_groupable_images(
    ids: Sequence[str | None],
    current_groups: np.ndarray,
    merged_groups: np.ndarray,
    strata: np.ndarray,
    train_mask: np.ndarray,
) -> np.ndarray:
    """Return a (num_images,) mask that is False where the class is unsplittable or the id is a subtype.

    Args:
        ids: Each image's id in the candidate.
        current_groups: Group codes of shape (num_images,), without the candidate.
        merged_groups: Group codes of shape (num_images,), with the candidate.
        strata: Class indices of shape (num_images,).
        train_mask: A (num_images,) mask of the images to split.
    """
    num_classes = int(strata.max()) + 1
    pair_codes = combine_codes(merged_groups, strata)
    group_sizes = np.bincount(pair_codes[train_mask], minlength=pair_codes.max() + 1)[pair_codes]
    class_sizes = np.bincount(strata[train_mask], minlength=num_classes)
    squared_size_sums = np.bincount(strata[train_mask], group_sizes[train_mask], num_classes)
    # The inverse Simpson index: the number of equal-sized groups with the same diversity.
    effective_counts = class_sizes**2 / np.maximum(squared_size_sums, 1)
    group_counts = count_groups_per_class(strata[train_mask], merged_groups[train_mask], num_classes)
    current_counts = count_groups_per_class(strata[train_mask], current_groups[train_mask], num_classes)
    has_digit = np.array([bool(text and _DIGIT_PATTERN.search(text)) for text in ids])

    is_groupable = (effective_counts >= _MIN_EFFECTIVE_GROUPS)[strata]
    is_groupable &= has_digit | (group_sizes <= _MAX_GROUP_FRACTION * class_sizes[strata])
    is_groupable |= (group_counts == current_counts)[strata]
    is_splittable = has_digit & (group_counts >= MIN_GROUPS_PER_CLASS)[strata]
    if len(np.unique(strata[is_splittable])) >= max(2, np.count_nonzero(class_sizes) / 2):
        # Also group a class with too few groups to split, unless they are oversized. It becomes train-only.
        is_groupable |= has_digit & (group_sizes <= 2 * group_sizes[is_splittable].max())
    return is_groupable
