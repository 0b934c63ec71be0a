"""Comparison of a model's performance between subgroups of images, such as sites."""

from statistics import NormalDist

import numpy as np

from visionkit.evaluation.arrays import Indices, LabelMatrix, Mask
from visionkit.evaluation.multilabel_metrics import find_scorable_labels

_MIN_ACCURACY_GAP = 0.05
_SIGNIFICANCE_LEVEL = 0.05


def find_shared_classes(label_matrix: LabelMatrix, subgroups: np.ndarray) -> tuple[Mask, set[str]]:
    """Return a (num_classes,) mask of the classes common to the subgroups, and the subgroups included.

    Subgroups are added in descending size. After the first two, a subgroup is omitted if it would halve their
    shared class count. Otherwise a small subgroup could restrict every macro average to one class.

    Args:
        label_matrix: Shape (num_samples, num_classes), with values 1, 0 and `UNKNOWN_LABEL`.
        subgroups: Each sample's subgroup name, shape (num_samples,).
    """
    subgroup_names, subgroup_sizes = np.unique(subgroups, return_counts=True)
    shared_mask = np.ones(label_matrix.shape[1], bool)
    included_names: set[str] = set()
    min_class_count = 1
    for name in subgroup_names[np.argsort(-subgroup_sizes, kind="stable")].tolist():
        subgroup_labels = label_matrix[subgroups == name]
        intersection = (
            shared_mask & (subgroup_labels == 1).any(axis=0) & find_scorable_labels(subgroup_labels)
        )
        if intersection.sum() >= min_class_count:
            shared_mask = intersection
            included_names.add(name)
            if len(included_names) == 2:
                min_class_count = int(shared_mask.sum()) // 2 + 1
    return shared_mask, included_names


def find_underperforming_subgroups(
    correct_mask: Mask, strata: Indices, groups: Indices, subgroups: np.ndarray
) -> dict[str, float]:
    """Return the accuracy gap of each subgroup that is significantly worse than the other samples.

    The test is stratified by class, so a site with more samples of a difficult class is not flagged.
    The significance level is Bonferroni-corrected for the number of subgroups.

    Args:
        correct_mask: Whether each prediction is correct, shape (num_samples,).
        strata: Class indices, shape (num_samples,).
        groups: Ids of the independent cases, shape (num_samples,).
        subgroups: Subgroup names, such as sites, shape (num_samples,).
    """
    strata = np.unique(strata, return_inverse=True)[1]
    groups = np.unique(groups, return_inverse=True)[1]
    stratum_sizes = np.bincount(strata)
    residuals = correct_mask - (np.bincount(strata, correct_mask) / stratum_sizes)[strata]
    names = np.unique(subgroups).tolist()
    accuracy_gaps = {}
    for name in names:
        contrast = (subgroups == name) - (np.bincount(strata, subgroups == name) / stratum_sizes)[strata]
        statistic = contrast @ residuals
        # Estimate `standard_error` under the null hypothesis, to avoid false positives in small subgroups.
        standard_error = np.sqrt(np.square(np.bincount(groups, contrast * residuals)).sum())
        is_significant = statistic < standard_error * NormalDist().inv_cdf(_SIGNIFICANCE_LEVEL / len(names))
        if is_significant and (gap := -statistic / (contrast @ contrast)) >= _MIN_ACCURACY_GAP:
            accuracy_gaps[name] = float(gap)
    return accuracy_gaps
