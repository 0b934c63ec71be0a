"""Mutually exclusive labels of a multi-label task: inferred from training labels, enforced on predictions."""

from collections.abc import Sequence

import numpy as np

from visionkit.evaluation.arrays import UNKNOWN_LABEL, Floats, LabelMatrix, Mask

# Family-wise probability that any independent pair of labels is declared exclusive.
_SIGNIFICANCE_LEVEL = 0.01
# The minimum number of positive cases to infer that a label, such as "normal", excludes all other labels.
_MIN_STANDALONE_CASES = 20


def find_exclusive_pairs(label_matrix: LabelMatrix, groups: np.ndarray | None = None) -> list[list[int]]:
    """Return the index pairs of labels whose lack of co-occurrence is statistically significant.

    Each pair gets Fisher's exact test on the cases where both labels are observed. A label that co-occurs
    with no other is also tested against their union, because tests against rare labels have low power.

    Args:
        label_matrix: Shape (num_samples, num_classes), with values 1, 0 and `UNKNOWN_LABEL`.
        groups: Group ids, shape (num_samples,). Samples with the same id are not independent.
    """
    if not label_matrix.size:
        return []
    case_labels, weights = _collapse_groups(label_matrix, groups)
    positive_matrix = (case_labels == 1).astype(np.float32)
    observed_matrix = (case_labels != UNKNOWN_LABEL).astype(np.float32)
    cooccurrence_mask = positive_matrix.T @ positive_matrix > 0
    # Entry [a, b] counts the cases that have label a and in which label b is observed.
    positive_counts = (positive_matrix.T * weights) @ observed_matrix
    case_counts = (observed_matrix.T * weights) @ observed_matrix
    candidate_mask = ~cooccurrence_mask & (positive_counts > 0) & (positive_counts.T > 0)
    label_count = case_labels.shape[1]
    max_log_p = np.log(_SIGNIFICANCE_LEVEL / (label_count * (label_count + 1) / 2))

    exclusive_mask = np.zeros_like(candidate_mask)
    exclusive_mask[candidate_mask] = max_log_p >= _compute_disjoint_log_p(
        positive_counts[candidate_mask], positive_counts.T[candidate_mask], case_counts[candidate_mask]
    )
    for label in np.flatnonzero(cooccurrence_mask.sum(axis=1) == 1):
        partner_mask = candidate_mask[label] & (positive_counts[label] >= _MIN_STANDALONE_CASES)
        has_partner = (case_labels[:, partner_mask] == 1).any(axis=1)
        has_no_partner = (case_labels[:, partner_mask] == 0).all(axis=1)
        is_observed = (case_labels[:, label] != UNKNOWN_LABEL) & (has_partner | has_no_partner)
        counts = (
            weights @ (mask & is_observed) for mask in (case_labels[:, label] == 1, has_partner, is_observed)
        )
        if _compute_disjoint_log_p(*counts) <= max_log_p:
            exclusive_mask[label] |= partner_mask
    return np.argwhere(np.triu(exclusive_mask | exclusive_mask.T)).tolist()


def resolve_conflicts(predicted: Mask, priorities: Floats, exclusive_pairs: Sequence[Sequence[int]]) -> Mask:
    """Return `predicted` without exclusive pairs, by greedy non-maximum suppression within each image.

    Args:
        predicted: Mask of the labels that reach their thresholds, shape (num_samples, num_classes).
        priorities: Same shape. A label is dropped if a retained label of higher priority excludes it.
        exclusive_pairs: Pairs of label indices, as returned by `find_exclusive_pairs`.
    """
    exclusion_matrix = np.zeros((predicted.shape[1],) * 2, bool)
    first_labels, second_labels = np.transpose(exclusive_pairs)
    exclusion_matrix[first_labels, second_labels] = exclusion_matrix[second_labels, first_labels] = True
    retained_mask = predicted & ~exclusion_matrix.any(axis=0)
    pending_mask = predicted & ~retained_mask
    while len(pending_rows := np.flatnonzero(pending_mask.any(axis=1))):
        top_labels = np.where(pending_mask[pending_rows], priorities[pending_rows], -np.inf).argmax(axis=1)
        retained_mask[pending_rows, top_labels] = True
        pending_mask[pending_rows, top_labels] = False
        pending_mask[pending_rows] &= ~exclusion_matrix[top_labels]
    return retained_mask


def _collapse_groups(label_matrix: LabelMatrix, groups: np.ndarray | None) -> tuple[LabelMatrix, np.ndarray]:
    """Return (num_rows, num_classes) labels and the (num_rows,) effective number of independent cases.

    A group with identical labels, such as a patient, is one case. In a group whose labels vary, such as a
    site, repeated rows are only partly correlated and count as the square root of their number.
    `label_matrix` has shape (num_samples, num_classes), and `groups` (num_samples,).
    """
    if groups is None:
        return label_matrix, np.ones(len(label_matrix), np.float32)
    group_ids = np.unique(groups, return_inverse=True)[1]
    packed_labels = np.packbits(np.hstack([label_matrix == 1, label_matrix == UNKNOWN_LABEL]), axis=1)
    _, row_indices, repeat_counts = np.unique(
        np.column_stack([group_ids, packed_labels]), axis=0, return_index=True, return_counts=True
    )
    is_uniform = np.bincount(group_ids[row_indices])[group_ids[row_indices]] == 1
    return label_matrix[row_indices], np.where(is_uniform, 1, np.sqrt(repeat_counts)).astype(np.float32)


def _compute_disjoint_log_p(first_count: Floats, second_count: Floats, case_count: Floats) -> Floats:
    """Return the hypergeometric log probability of two disjoint subsets, for scalars or (num_pairs,)."""
    from scipy.special import gammaln

    count_plus_one = np.asarray(case_count, np.float64) + 1
    return (
        gammaln(count_plus_one - first_count)
        + gammaln(count_plus_one - second_count)
        - gammaln(count_plus_one - first_count - second_count)
        - gammaln(count_plus_one)
    )
