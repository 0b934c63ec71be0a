"""Cross-validated tests of whether one value per image, such as its size or site, predicts a class."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.sparse import csr_array

from visionkit.datasets.shortcuts import significance
from visionkit.datasets.shortcuts.sample import StratifiedSample
from visionkit.datasets.shortcuts.significance import RuleEvaluation, ShortcutCandidate, compute_mcc

_MIN_BIN_SIZE = 3
_MAX_CLASS_COUNT = 30
_MAX_BINNING_COUNT = 2
_DOMINANT_FRACTION = 0.9
_MAX_VALUE_LENGTH = 40


@dataclass(frozen=True)
class ScalarFeature:
    """A feature with one value per sampled image.

    Attributes:
        values: The display text of each value. None excludes the image.
        numeric_values: Numeric encodings, each (num_samples,), NaN where missing. The first is the sort key.
    """

    family: str
    name: str
    values: Sequence[str | None]
    numeric_values: Sequence[np.ndarray] = ()


def evaluate_scalar_feature(feature: ScalarFeature, sample: StratifiedSample) -> Iterator[ShortcutCandidate]:
    if len(set(feature.values) - {None}) < 2:
        return
    valid_mask = np.array([value is not None for value in feature.values])
    binnings = list(_generate_binnings(feature))
    classes = sample.target_classes
    observed_mask = sample.observed_mask[:, classes] & valid_mask[:, None]
    positive_mask = sample.positive_mask[:, classes] & observed_mask
    log_hypothesis_count = math.log(len(binnings) * len(classes))

    scores = _compute_explained_variance(binnings, positive_mask, observed_mask, sample.weights)
    for column in np.argsort(-scores.max(0), kind="stable")[:_MAX_CLASS_COUNT]:
        subset: tuple[int, ...] = (int(classes[column]),)
        evaluations = [
            _cross_validate_bins(binnings[i], subset, observed_mask[:, column], sample, log_hypothesis_count)
            for i in np.argsort(-scores[:, column], kind="stable")[:_MAX_BINNING_COUNT]
        ]
        yield _create_candidate(feature, max(evaluations, key=lambda evaluation: evaluation.mcc), sample)
    for subset in _find_class_subsets(binnings[0], valid_mask, sample):
        log_count = log_hypothesis_count + significance.compute_log_binomial(len(classes), len(subset))
        evaluation = _cross_validate_bins(binnings[0], subset, valid_mask, sample, log_count)
        yield _create_candidate(feature, evaluation, sample)


def _generate_binnings(feature: ScalarFeature) -> Iterator[np.ndarray]:
    """Yield (num_samples,) bin indices: one bin per value, then quantile bins of doubling `bin_count`."""
    _, codes, counts = np.unique(np.array(feature.values, str), return_inverse=True, return_counts=True)
    # Merge rare values into one bin, which is predictive if, for example, only one class has varying sizes.
    yield _encode_keys(np.where(counts[codes] < _MIN_BIN_SIZE, -1, codes))
    bin_count = 2
    while feature.numeric_values and bin_count <= min(len(codes) / _MIN_BIN_SIZE, 2 * len(counts)):
        binnings = [_bin_by_quantile(values, bin_count) for values in feature.numeric_values]
        yield from binnings
        if len(binnings) > 1 and bin_count**2 <= len(codes):
            yield _encode_keys(binnings[0] * len(codes) + binnings[1])
        bin_count *= 2


def _encode_keys(keys: np.ndarray) -> np.ndarray:
    return np.unique(keys, return_inverse=True)[1]


def _bin_by_quantile(values: np.ndarray, bin_count: int) -> np.ndarray:
    edges = np.unique(np.nanquantile(values, np.arange(1, bin_count) / bin_count))
    # Summing both insertion indices gives a separate bin to a frequent value that equals an edge.
    bins = np.searchsorted(edges, values, "left") + np.searchsorted(edges, values, "right")
    return _encode_keys(np.where(np.isnan(values), -1, bins))


def _build_membership_matrix(bins: np.ndarray, weights: np.ndarray) -> csr_array:
    return csr_array((weights, (bins, np.arange(len(bins)))))


def _compute_explained_variance(
    binnings: list[np.ndarray], positive_mask: np.ndarray, observed_mask: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the chance-adjusted between-bin fraction of variance, with shape (num_binnings, num_classes).

    Each binning and `weights` has shape (num_samples,); the masks have shape (num_samples, num_classes).
    """
    if (observed_mask == observed_mask[:, :1]).all():
        observed_mask = observed_mask[:, :1]
    positive_matrix = csr_array(positive_mask)
    variance_fractions = []
    for bins in binnings:
        membership = _build_membership_matrix(bins, weights)
        bin_positives = (membership @ positive_matrix).toarray()
        bin_sizes = membership @ observed_mask
        positives = bin_positives.sum(0)
        total = np.maximum(bin_sizes.sum(0), 1)
        between_variance = (bin_positives**2 / np.maximum(bin_sizes, 1)).sum(0) - positives**2 / total
        fraction = between_variance / np.maximum(positives * (1 - positives / total), 1e-9)
        chance_level = bins.max() / len(bins)
        variance_fractions.append((fraction - chance_level) / (1 - chance_level))
    return np.array(variance_fractions)


def _cross_validate_bins(
    bins: np.ndarray, classes: tuple[int, ...], mask: np.ndarray, sample: StratifiedSample, log_count: float
) -> RuleEvaluation:
    """Evaluate predicting `classes` from (num_samples,) `bins`, on the images in the same-shape `mask`."""
    # Sort the bins by positive rate, and predict positive for the prefix with the maximum training MCC.
    targets = sample.positive_mask[:, classes].sum(1) > 0
    predictions = np.zeros(len(bins), bool)
    for train_mask, holdout_mask in sample.iterate_folds(targets, mask):
        bin_sizes = np.bincount(bins, sample.weights * train_mask)
        positives = np.bincount(bins, sample.weights * (train_mask & targets))
        order = np.argsort(-positives / np.maximum(bin_sizes, 1), kind="stable")
        scores = compute_mcc(
            positives[order].cumsum(), bin_sizes[order].cumsum(), positives.sum(), bin_sizes.sum()
        )
        predictions[holdout_mask] = np.isin(bins[holdout_mask], order[: scores.argmax() + 1])
    return RuleEvaluation(classes, targets, predictions, sample.weights * mask, log_count)


def _find_class_subsets(
    bins: np.ndarray, mask: np.ndarray, sample: StratifiedSample
) -> list[tuple[int, ...]]:
    """Find sets of classes that one of the (num_samples,) `bins` separates from all other classes."""
    if not sample.is_multiclass:
        return []
    counts = (_build_membership_matrix(bins, mask.astype(float)) @ csr_array(sample.positive_mask)).toarray()
    classes = np.flatnonzero(counts.sum(0) >= _MIN_BIN_SIZE)
    fractions = counts[:, classes] / counts[:, classes].sum(0)
    is_dominant = fractions >= _DOMINANT_FRACTION
    is_separating = (is_dominant | (fractions <= 1 - _DOMINANT_FRACTION)).all(1)
    class_masks = is_dominant[is_separating]
    subsets = (min(classes[row].tolist(), classes[~row].tolist(), key=len) for row in class_masks)
    return sorted({tuple(subset) for subset in subsets if len(subset) > 1})[:_MAX_CLASS_COUNT]


def _create_candidate(
    feature: ScalarFeature, evaluation: RuleEvaluation, sample: StratifiedSample
) -> ShortcutCandidate:
    if not evaluation.is_predictive:
        return ShortcutCandidate(evaluation, feature.family, feature.name)
    if sample.is_binary:
        inverted_evaluation = evaluation.invert_classes(sample.get_first_class(~evaluation.targets))
        evaluation = max(evaluation, inverted_evaluation, key=partial(_compute_reporting_priority, feature))
    positive_summary = _summarize_values(feature, evaluation.weights * evaluation.targets)
    negative_summary = _summarize_values(feature, evaluation.weights * ~evaluation.targets)
    description = f"{positive_summary}, against {negative_summary} in the other images"
    return ShortcutCandidate(evaluation, feature.family, feature.name, description, is_confirmed=True)


def _compute_reporting_priority(feature: ScalarFeature, result: RuleEvaluation) -> tuple[float, ...]:
    """Rank a binary task's classes by high precision, then low prevalence, few values and a low mean."""
    values = {value for value, is_positive in zip(feature.values, result.targets, strict=True) if is_positive}
    mean = np.nan_to_num(feature.numeric_values[0][result.targets]).mean() if feature.numeric_values else 0
    return round(result.normalized_precision * 5), -round(result.prevalence * 4), -len(values), -mean


def _summarize_values(feature: ScalarFeature, weights: np.ndarray) -> str:
    """Describe the top values if they cover most of the (num_samples,) `weights`, else the value range."""
    indices = np.flatnonzero(weights)
    fraction_by_value: Counter[str] = Counter()
    for index in indices.tolist():
        fraction_by_value[_format_value(feature.values[index])] += weights[index] / weights.sum()
    top_values = fraction_by_value.most_common(1)
    if top_values[0][1] < _DOMINANT_FRACTION:
        top_values = fraction_by_value.most_common(3)
    if feature.numeric_values and sum(fraction for _, fraction in top_values) < 2 / 3:
        numbers = feature.numeric_values[0]
        numeric_indices = indices[~np.isnan(numbers[indices])]
        if len(numeric_indices) > len(indices) / 2:
            order = numeric_indices[np.argsort(numbers[numeric_indices], kind="stable")]
            tail_size = len(order) // 20
            low_text, high_text = (
                _format_value(feature.values[order[rank]]) for rank in (tail_size, -1 - tail_size)
            )
            return f"{len(fraction_by_value)} different values, mostly from {low_text} to {high_text}"
    return " or ".join(f"{value} ({fraction:.0%})" for value, fraction in top_values)


def _format_value(value: str | None) -> str:
    text = " ".join((value or "empty").split())
    return text if len(text) <= _MAX_VALUE_LENGTH else text[: _MAX_VALUE_LENGTH - 1] + "…"
