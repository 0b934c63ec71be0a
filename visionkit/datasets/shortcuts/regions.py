"""Detection of border regions that predict a class far better than comparable regions in the center."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from visionkit.datasets.cache.pixels import PixelArray
from visionkit.datasets.shortcuts import region_features
from visionkit.datasets.shortcuts.region_features import GRID_SIZE, REGIONS, GridRegion, RegionFeatures
from visionkit.datasets.shortcuts.rules import RuleLearner, ThresholdRule
from visionkit.datasets.shortcuts.sample import StratifiedSample
from visionkit.datasets.shortcuts.screening import score_linear_fit, screen_regions
from visionkit.datasets.shortcuts.significance import RuleEvaluation, ShortcutCandidate

_MAX_CLASS_COUNT = 5
# Below this size in pixels, an image is too small to contain a marker separate from the subject.
_MIN_IMAGE_SIZE = 16
_HIGH_MCC = 0.8
_MAX_OUTSIDE_MATCH_RATE = 0.05
_BORDER_MASK = np.arange(len(REGIONS)) < len(region_features.BORDER_REGIONS)


def evaluate_regions(pixels: PixelArray, sample: StratifiedSample) -> Iterator[ShortcutCandidate]:
    if min(pixels.shape[1:3]) < _MIN_IMAGE_SIZE:
        return
    features = region_features.extract_region_features(pixels, sample.rows)
    scores = np.array(screen_regions(features, sample))
    border_score_margins = (scores[:, _BORDER_MASK].max(1) - scores[:, ~_BORDER_MASK].max(1)).max(0)
    for index in np.argsort(-border_score_margins, kind="stable")[:_MAX_CLASS_COUNT]:
        yield _evaluate_class(features, scores[..., index], int(sample.target_classes[index]), sample)


def _evaluate_class(
    features: RegionFeatures, scores: np.ndarray, class_index: int, sample: StratifiedSample
) -> ShortcutCandidate:
    def find_best_region(region_mask: np.ndarray) -> tuple[RuleEvaluation, int]:
        indices = dict.fromkeys(np.where(region_mask, scores, -1).argmax(1).tolist())
        results = [(_cross_validate_region(features, index, class_index, sample), index) for index in indices]
        return max(results, key=lambda result: result[0].mcc)

    border_result, index = find_best_region(_BORDER_MASK)
    region = REGIONS[index]
    if not border_result.is_predictive:
        return ShortcutCandidate(border_result, "region", region.location_name)
    center_result, _ = find_best_region(~_BORDER_MASK)
    if sample.is_binary and not _has_marker(features, region, border_result):
        border_result = border_result.invert_classes(sample.get_first_class(~border_result.targets))
        center_result = center_result.invert_classes(sample.get_first_class(~center_result.targets))
    rejected_candidate = ShortcutCandidate(
        border_result, "region", region.location_name, center_evaluation=center_result
    )
    is_stronger = border_result.is_stronger_than(center_result)
    if not is_stronger and border_result.mcc < _HIGH_MCC:
        return rejected_candidate
    extent = _find_marker_extent(features, region, border_result)
    rule, polarity = _fit_best_rule(
        RuleLearner(features, index), border_result.targets, border_result.weights > 0, sample
    )
    description = _describe_difference(features, index, border_result)
    confirmed_candidate = ShortcutCandidate(
        border_result, "region", extent.location_name, description, True, extent.box
    )
    if is_stronger and not _is_predictive_in_center(features, region, rule, polarity, border_result):
        return replace(confirmed_candidate, center_evaluation=center_result)
    # The center is also predictive, so confirm the candidate only if `rule` rarely matches outside `extent`.
    is_marker = polarity and _is_localized(features, region, extent, rule, border_result.targets)
    return confirmed_candidate if is_marker else rejected_candidate


def _fit_best_rule(
    learner: RuleLearner, targets: np.ndarray, train_mask: np.ndarray, sample: StratifiedSample
) -> tuple[ThresholdRule, bool]:
    """Return the best rule and its polarity: True if the rule predicts `targets`, False if `~targets`.

    `targets` and `train_mask` have shape (num_samples,).
    """
    polarities = (True, False) if sample.is_binary else (True,)
    rules = [learner.fit_rule(targets == polarity, train_mask, sample.weights) for polarity in polarities]
    return max(zip(rules, polarities, strict=True), key=lambda pair: pair[0].train_mcc)


def _cross_validate_region(
    features: RegionFeatures, region_index: int, class_index: int, sample: StratifiedSample
) -> RuleEvaluation:
    targets = sample.positive_mask[:, class_index]
    observed_mask = sample.observed_mask[:, class_index]
    learner = RuleLearner(features, region_index)
    predictions = np.zeros(len(targets), bool)
    for train_mask, holdout_mask in sample.iterate_folds(targets, observed_mask):
        rule, polarity = _fit_best_rule(learner, targets, train_mask, sample)
        predictions[holdout_mask] = (learner.apply_rule(rule) == polarity)[holdout_mask]
    weights = sample.weights * observed_mask
    log_hypothesis_count = math.log(len(region_features.BORDER_REGIONS) * len(sample.target_classes))
    return RuleEvaluation((class_index,), targets, predictions, weights, log_hypothesis_count)


def _is_predictive_in_center(
    features: RegionFeatures,
    region: GridRegion,
    rule: ThresholdRule,
    polarity: bool,
    border_result: RuleEvaluation,
) -> bool:
    """Return whether the median MCC of `rule` in center regions exceeds half of `border_result.mcc`."""
    region_indices = _find_similar_regions(region, ~_BORDER_MASK)
    outputs = (RuleLearner(features, index).apply_rule(rule) == polarity for index in region_indices)
    return bool(
        np.median([replace(border_result, predictions=output).mcc for output in outputs])
        > border_result.mcc / 2
    )


def _is_localized(
    features: RegionFeatures, region: GridRegion, extent: GridRegion, rule: ThresholdRule, targets: np.ndarray
) -> bool:
    """Return whether the positives in (num_samples,) `targets` rarely match `rule` outside `extent`."""
    outside_mask = np.array([not candidate.has_overlap(extent.add_margin(1)) for candidate in REGIONS])
    for region_mask in (outside_mask & _BORDER_MASK, outside_mask & ~_BORDER_MASK):
        region_indices = _find_similar_regions(region, region_mask)
        match_masks = [RuleLearner(features, index).apply_rule(rule)[targets] for index in region_indices]
        if not match_masks or np.mean(match_masks) > _MAX_OUTSIDE_MATCH_RATE:
            return False
    return True


def _find_similar_regions(region: GridRegion, mask: np.ndarray) -> list[int]:
    area_errors = np.array([abs(candidate.area - region.area) for candidate in REGIONS])
    return np.flatnonzero(mask & (area_errors == area_errors[mask].min(initial=GRID_SIZE**2))).tolist()


def _compute_effect_sizes(features: np.ndarray, evaluation: RuleEvaluation) -> np.ndarray:
    """Return (num_features,) standardized class mean differences of (num_features, num_images) values."""
    positives = features[:, evaluation.targets & (evaluation.weights > 0)]
    negatives = features[:, ~evaluation.targets & (evaluation.weights > 0)]
    return (positives.mean(1) - negatives.mean(1)) / np.sqrt(positives.var(1) + negatives.var(1) + 1)


def _has_marker(features: RegionFeatures, region: GridRegion, evaluation: RuleEvaluation) -> bool:
    """Return whether the marker is in the positive class, assuming that a marker increases peak features."""
    cell_features = region.add_margin(3).crop_array(features.cell_features)
    peak_features = cell_features[:, :, : region_features.PEAK_FEATURE_COUNT].max((0, 1))
    effect_sizes = _compute_effect_sizes(peak_features, evaluation)
    return bool(effect_sizes.max() >= -effect_sizes.min())


def _describe_difference(features: RegionFeatures, region_index: int, evaluation: RuleEvaluation) -> str:
    effect_sizes = _compute_effect_sizes(features.pooled_features[region_index], evaluation)
    feature_index = int(np.abs(effect_sizes).argmax())
    high_text, low_text = region_features.FEATURE_DESCRIPTIONS[feature_index]
    return f"compared with the other images, it {low_text if effect_sizes[feature_index] < 0 else high_text}"


def _find_marker_extent(
    features: RegionFeatures, region: GridRegion, border_result: RuleEvaluation
) -> GridRegion:
    """Return the marker's bounding box, by flood fill from the most predictive cell of `region`."""
    cell_features = features.cell_features.reshape(GRID_SIZE**2, -1, len(border_result.targets)).astype(
        np.float32
    )
    correlations = score_linear_fit(
        cell_features, border_result.targets[:, None], border_result.weights[:, None] > 0
    )
    scores = correlations.reshape(GRID_SIZE, GRID_SIZE) ** 2
    best_score = region.crop_array(scores).max()
    predictive_mask = scores >= min(best_score, (best_score + np.median(scores)) / 2)
    marker_mask = np.zeros((GRID_SIZE, GRID_SIZE), bool)
    region.crop_array(marker_mask)[:] = region.crop_array(scores) == best_score
    for _ in range(2 * GRID_SIZE):
        for top, left in np.argwhere(marker_mask).tolist():
            neighborhood = GridRegion(top, left, 1, 1).add_margin(1)
            neighborhood.crop_array(marker_mask)[:] |= neighborhood.crop_array(predictive_mask)
    top, left = np.argwhere(marker_mask).min(0).tolist()
    bottom, right = np.argwhere(marker_mask).max(0).tolist()
    return GridRegion(top, left, bottom - top + 1, right - left + 1)
