"""Tests of the coverage and width of paired confidence intervals."""

import functools
import itertools

import numpy as np
import pytest

from visionkit.evaluation import paired_difference, quick_scores

CLASS_PRIORS = [0.5, 0.3, 0.2]
# Each value is (group count, possible group sizes).
GROUP_LAYOUTS = {
    "200 ungrouped images": (200, (1,)),
    "4 groups of 50": (4, (50,)),
    "10 groups of 20": (10, (20,)),
    "12 groups of 2 to 60": (12, (2, 5, 10, 20, 60)),
    "60 groups of 1 to 12": (60, (1, 2, 4, 12)),
}
DISAGREEMENT_RATES = (0.01, 0.05, 0.1, 0.25)
# Within-group correlation of the disagreement between the models.
CORRELATIONS = {"independent": 0, "clustered": 0.2, "whole groups": 1}


def simulate_predictions(
    rng, group_count, group_sizes, disagreement_rate, correlation, win_probability, single_class_groups
):
    """Return the arguments of `paired_difference` for two simulated models.

    In each disagreement exactly one model is correct: the first, with probability `win_probability`.
    """
    groups = np.repeat(np.arange(group_count), rng.choice(group_sizes, group_count))

    def sample_uniform(per_group):
        return rng.random(group_count)[groups] if per_group else rng.random(len(groups))

    labels = np.searchsorted(np.cumsum(CLASS_PRIORS), sample_uniform(single_class_groups))
    if 0 < correlation < 1:
        beta_parameters = np.array([disagreement_rate, 1 - disagreement_rate]) * (1 / correlation - 1)
        disagreement_rate = rng.beta(*beta_parameters, group_count)[groups]
    disagrees = sample_uniform(correlation == 1) < disagreement_rate
    first_wins = sample_uniform(correlation > 0) < win_probability
    both_correct = sample_uniform(correlation == 1) < rng.beta(4, 1, group_count)[groups]
    incorrect_labels = (labels + rng.integers(1, 3, len(groups))) % 3
    first_predictions, second_predictions = (
        np.where(np.where(disagrees, wins, both_correct), labels, incorrect_labels)
        for wins in (first_wins, ~first_wins)
    )
    return labels, first_predictions, second_predictions, 3, groups


@functools.cache
def compute_true_difference(disagreement_rate, win_probability):
    labels, *predictions, _, _ = simulate_predictions(
        np.random.default_rng(1), 400_000, (1,), disagreement_rate, 0, win_probability, False
    )
    first_metrics, second_metrics = (quick_scores(labels, predicted, 3) for predicted in predictions)
    return {name: first_metrics[name] - second_metrics[name] for name in first_metrics}


def simulate_coverage(
    layout, disagreement_rate, clustering, win_probability=0.9, single_class_groups=False, trial_count=200
):
    """Return the coverage of each metric's interval, and the median half-width for accuracy."""
    rng = np.random.default_rng(0)
    trials = [
        paired_difference(
            *simulate_predictions(
                rng,
                *GROUP_LAYOUTS[layout],
                disagreement_rate,
                CORRELATIONS[clustering],
                win_probability,
                single_class_groups,
            )
        )
        for _ in range(trial_count)
    ]
    coverage = {
        name: np.mean([trial[name].low <= expected <= trial[name].high for trial in trials])
        for name, expected in compute_true_difference(disagreement_rate, win_probability).items()
    }
    return coverage, np.median([trial["accuracy"].high - trial["accuracy"].low for trial in trials]) / 2


@pytest.mark.parametrize(
    ("layout", "disagreement_rate", "clustering", "win_probability"),
    [
        ("200 ungrouped images", 0.05, "independent", 0.9),
        ("4 groups of 50", 0.1, "independent", 0.9),
        ("10 groups of 20", 0.01, "clustered", 0.9),
        ("10 groups of 20", 0.05, "clustered", 0.9),
        ("10 groups of 20", 0.25, "clustered", 0.5),
        ("12 groups of 2 to 60", 0.05, "independent", 0.9),
        ("12 groups of 2 to 60", 0.1, "clustered", 0.9),
        ("60 groups of 1 to 12", 0.05, "clustered", 0.9),
        ("60 groups of 1 to 12", 0.25, "whole groups", 0.9),
        ("60 groups of 1 to 12", 0.05, "whole groups", 0.9),
        ("10 groups of 20", 0.05, "whole groups", 0.9),
    ],
)
def test_paired_interval_covers_true_difference(layout, disagreement_rate, clustering, win_probability):
    coverage, _ = simulate_coverage(layout, disagreement_rate, clustering, win_probability)
    assert min(coverage.values()) >= 0.915, coverage


@pytest.mark.parametrize(("group_count", "disagreement_count"), [(8, 0), (10, 0), (10, 1)])
def test_paired_interval_is_narrow_for_rare_disagreements(group_count, disagreement_count):
    labels, first_predictions, *_ = simulate_predictions(
        np.random.default_rng(0), 200, (1,), 0.25, 0, 0.5, False
    )
    second_predictions = np.where(
        np.arange(200) < disagreement_count, (first_predictions + 1) % 3, first_predictions
    )
    groups = np.arange(200) % group_count
    for result in paired_difference(labels, first_predictions, second_predictions, 3, groups).values():
        assert 0.01 < result.high - result.difference < 0.04
        assert not result.significant


def test_improvement_is_significant_only_across_groups():
    labels = np.arange(400) % 2
    groups = np.arange(400) // 40
    for error_mask, expected_significant in ((groups == 0, False), (np.arange(400) % 40 < 4, True)):
        worse_predictions = np.where(error_mask, 1 - labels, labels)
        result = paired_difference(labels, labels, worse_predictions, 2, groups)["accuracy"]
        assert result.difference == pytest.approx(0.1)
        assert result.significant == expected_significant


def test_single_group_difference_is_not_significant():
    labels = np.arange(200) % 2
    worse_predictions = np.where(np.arange(200) < 60, 1 - labels, labels)
    results = paired_difference(labels, labels, worse_predictions, 2, np.zeros(200))
    assert not any(result.significant for result in results.values())


if __name__ == "__main__":
    for layout, clustering in itertools.product(GROUP_LAYOUTS, CORRELATIONS):
        if "ungrouped" not in layout or clustering == "independent":
            results = [
                simulate_coverage(layout, disagreement_rate, clustering, trial_count=1000)
                for disagreement_rate in DISAGREEMENT_RATES
            ]
            column_values = [
                f"{min(coverage.values()):.0%} (±{100 * half_width:.0f})" for coverage, half_width in results
            ]
            print("|", " | ".join([layout, clustering, *column_values]), "|")
