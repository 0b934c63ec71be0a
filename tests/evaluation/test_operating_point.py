from statistics import NormalDist

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from visionkit.errors import VisionkitError
from visionkit.evaluation import choose_threshold, independent_count, positives_needed, score_operating_point

SCORE_LISTS = st.lists(st.floats(0, 1, width=32), min_size=1, max_size=12)


@given(SCORE_LISTS, SCORE_LISTS, st.integers(1, 100), st.sampled_from(["sensitivity", "specificity"]))
def test_threshold_meets_target_and_maximizes_complementary_rate(positives, negatives, percent, metric):
    scores = np.array(positives + negatives, dtype=np.float32)
    is_positive = np.arange(len(scores)) < len(positives)

    def compute_rates(threshold):
        rates = (scores[is_positive] >= threshold).mean(), (scores[~is_positive] < threshold).mean()
        return rates if metric == "sensitivity" else rates[::-1]

    target_rate, complementary_rate = compute_rates(
        choose_threshold(scores, is_positive, **{metric: percent / 100})
    )
    assert target_rate >= percent / 100
    candidates = map(compute_rates, [*scores, 2])
    assert complementary_rate == max(rates[1] for rates in candidates if rates[0] >= percent / 100)


def test_threshold_is_midpoint_between_scores():
    assert choose_threshold([0.1, 0.2, 0.8, 0.9], [0, 0, 1, 1], sensitivity=1) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("is_positive", "options", "message"),
    [
        ([False, False], {"sensitivity": 0.9}, "no positive images"),
        ([True, True], {"specificity": 0.9}, "no negative images"),
        ([True, False], {}, "exactly one of .*got None and None"),
        ([True, False], {"sensitivity": 0.9, "specificity": 0.9}, "exactly one of .*got 0.9 and 0.9"),
        ([True, False], {"sensitivity": 95}, "must be > 0 and <= 1; got 95"),
        ([True, False], {"sensitivity": 0.9, "confidence": 90}, "such as 0.9;"),
        ([True, False], {"sensitivity": 0.9, "groups": [1]}, r"`groups` must have shape \(2,\).*got \(1,\)"),
        ([True], {"sensitivity": 0.9}, r"must be finite; got shapes \(2,\) and \(1,\)"),
    ],
)
def test_choose_threshold_rejects_invalid_arguments(is_positive, options, message):
    with pytest.raises(VisionkitError, match=message):
        choose_threshold([0.2, 0.8], is_positive, **options)


def simulate_success_rate(
    metric,
    group_count,
    group_sizes=(1,),
    correlation=0.0,
    *,
    use_groups=True,
    confidence=0.9,
    trial_count=1000,
):
    """Return the fraction of trials in which the population value of `metric` reaches 95%.

    The scores of the class that `metric` measures follow a standard normal distribution.
    """
    rng = np.random.default_rng(0)
    success_count = 0
    sign = 1 if metric == "sensitivity" else -1
    for _ in range(trial_count):
        groups = np.repeat(np.arange(group_count), rng.choice(group_sizes, group_count))
        group_noise = rng.normal(size=group_count)[groups]
        sample_noise = rng.normal(size=len(groups))
        scores = np.append(
            correlation**0.5 * group_noise + (1 - correlation) ** 0.5 * sample_noise, rng.normal(-2, 1, 50)
        )
        threshold = choose_threshold(
            sign * scores,
            (np.arange(len(scores)) < len(groups)) == (sign == 1),
            confidence=confidence,
            groups=np.append(groups, group_count + np.arange(50)) if use_groups else None,
            **{metric: 0.95},
        )
        success_count += NormalDist().cdf(sign * threshold) <= 0.05
    return success_count / trial_count


@pytest.mark.parametrize("metric", ["sensitivity", "specificity"])
@pytest.mark.parametrize("group_count", [45, 100, 400])
def test_confidence_bound_meets_target_in_population(metric, group_count):
    assert 0.9 <= simulate_success_rate(metric, group_count, use_groups=False) <= 0.98


@pytest.mark.parametrize(
    ("group_count", "group_sizes", "correlation"), [(50, (6,), 1.0), (150, (4,), 0.8), (250, (1, 2, 12), 1.0)]
)
def test_confidence_bound_meets_target_with_correlated_groups(group_count, group_sizes, correlation):
    assert simulate_success_rate("sensitivity", group_count, group_sizes, correlation, trial_count=500) >= 0.9


def test_target_is_missed_without_confidence_or_groups():
    assert simulate_success_rate("sensitivity", 100, confidence=None, trial_count=200) < 0.6
    assert simulate_success_rate("sensitivity", 50, (6,), 1.0, use_groups=False, trial_count=200) < 0.8


@pytest.mark.parametrize("target", [0.8, 1])
def test_insufficient_samples_yield_most_conservative_threshold(target):
    scores = np.arange(12.0)
    is_positive = np.arange(12) >= 2
    assert choose_threshold(scores, is_positive, sensitivity=target, confidence=0.9) == 1.5
    assert choose_threshold(-scores, ~is_positive, specificity=target, confidence=0.9) == -1.5


@pytest.mark.parametrize(("target", "confidence"), [(0.95, 0.9), (0.99, 0.9), (0.9, 0.95), (0.5, 0.75)])
def test_positives_needed_returns_minimum_count(target, confidence):
    required_count = positives_needed(target, confidence)
    assert target**required_count <= 1 - confidence < target ** (required_count - 1)
    assert positives_needed(1, confidence) is None


def test_unequal_group_sizes_reduce_independent_count():
    assert independent_count(np.arange(60) // 3) == 20
    assert independent_count([0] * 41 + list(range(1, 20))) == 2
    assert independent_count([]) == 0


def test_any_positive_class_counts_as_true_positive():
    metrics = score_operating_point([1, 2, 2, 1, 0, 0], [2, 1, 2, 0, 0, 1], positive=[1, 2])
    assert (metrics.sensitivity, metrics.specificity, metrics.positives, metrics.negatives) == (
        0.75,
        0.5,
        4,
        2,
    )
    assert metrics.intervals["sensitivity"].low < 0.4


def test_operating_point_has_predictive_values():
    metrics = score_operating_point([1, 1, 1, 0, 0, 0, 0], [1, 1, 0, 1, 1, 1, 0], positive=[1])
    assert (metrics.precision, metrics.npv) == pytest.approx((2 / 5, 1 / 2))


def test_sensitivity_without_positives_is_undefined():
    metrics = score_operating_point([0, 0], [0, 1], positive=[1]).to_dict()
    assert metrics["sensitivity"] is None
    assert metrics["intervals"]["sensitivity"] is None
