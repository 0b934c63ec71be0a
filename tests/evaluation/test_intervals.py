"""Monte Carlo tests of the coverage of the 95% confidence intervals."""

from collections import defaultdict

import numpy as np
import pytest

from visionkit.evaluation import paired_difference, quick_scores, score

PRIMARY_METRICS = ("accuracy", "balanced_accuracy", "macro_f1")
TRIAL_COUNT = 400
# Each value is (class priors, group count, maximum group size, logit margin of the true class).
SCENARIOS = {
    "large": ([0.5, 0.5], 500, 1, 1.5),
    "small": ([0.5, 0.5], 20, 1, 1.5),
    "nearly perfect": ([0.5, 0.5], 40, 1, 3.2),
    "rare class": ([0.06, 0.34, 0.6], 120, 1, 2.0),
    "many patients": ([0.25, 0.55, 0.2], 100, 8, 1.8),
    "few patients": ([0.5, 0.5], 15, 20, 1.5),
}


def simulate_predictions(rng, class_priors, group_count, max_group_size, logit_margin):
    """Return labels, probabilities and group ids. A group shares its class and most of its logit noise."""
    groups = np.repeat(np.arange(group_count), rng.integers(1, max_group_size + 1, group_count))
    labels = rng.choice(len(class_priors), group_count, p=class_priors)[groups]
    logits = 0.9 * rng.normal(size=(group_count, len(class_priors)))[groups]
    logits += 0.44 * rng.normal(size=logits.shape) + logit_margin * np.eye(len(class_priors))[labels]
    return labels, np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True), groups


def simulate_coverage(
    class_priors, group_count, max_group_size, logit_margin, *, trial_count=TRIAL_COUNT, use_groups=True
):
    rng = np.random.default_rng(0)
    classes = list("abc")[: len(class_priors)]
    population_metrics = score(
        *simulate_predictions(rng, class_priors, 100_000, 1, logit_margin)[:2], classes
    )
    coverage_flags = defaultdict(list)
    for _ in range(trial_count):
        labels, probabilities, groups = simulate_predictions(
            rng, class_priors, group_count, max_group_size, logit_margin
        )
        sample_metrics = score(labels, probabilities, classes, groups=groups if use_groups else None)
        for expected, actual in (
            (population_metrics, sample_metrics),
            (population_metrics.per_class["a"], sample_metrics.per_class["a"]),
        ):
            for name, interval in actual.intervals.items():
                if interval:
                    coverage_flags[name].append(interval.low <= getattr(expected, name) <= interval.high)
    return {name: np.mean(flags) for name, flags in coverage_flags.items()}


def simulate_paired_coverage(
    class_priors, group_count, max_group_size, logit_margin, *, trial_count=TRIAL_COUNT
):
    rng = np.random.default_rng(0)

    def simulate_model_pair(num_groups, size_limit):
        labels, probabilities, groups = simulate_predictions(
            rng, class_priors, num_groups, size_limit, logit_margin
        )
        noise = rng.normal(scale=0.8, size=(num_groups, len(class_priors)))[groups]
        noisy_predictions = (np.log(probabilities) + noise).argmax(1)
        return labels, probabilities.argmax(1), noisy_predictions, len(class_priors), groups

    labels, first_predictions, second_predictions, num_classes, _ = simulate_model_pair(200_000, 1)
    first_metrics = quick_scores(labels, first_predictions, num_classes)
    second_metrics = quick_scores(labels, second_predictions, num_classes)
    trials = [
        paired_difference(*simulate_model_pair(group_count, max_group_size)) for _ in range(trial_count)
    ]
    true_differences = {name: first_metrics[name] - second_metrics[name] for name in PRIMARY_METRICS}
    return {
        name: np.mean([trial[name].low <= true_differences[name] <= trial[name].high for trial in trials])
        for name in PRIMARY_METRICS
    }


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_intervals_cover_population_metrics(scenario):
    coverage = simulate_coverage(*SCENARIOS[scenario])
    assert len(coverage) == 10
    assert min(coverage.values()) >= 0.915, coverage


@pytest.mark.parametrize("scenario", ["large", "many patients"])
def test_intervals_do_not_overcover_on_large_samples(scenario):
    coverage = simulate_coverage(*SCENARIOS[scenario])
    assert max(coverage[name] for name in PRIMARY_METRICS) <= 0.98, coverage


def test_ignoring_groups_causes_undercoverage():
    assert simulate_coverage(*SCENARIOS["few patients"], trial_count=100, use_groups=False)["accuracy"] < 0.7


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_paired_intervals_cover_true_difference(scenario):
    coverage = simulate_paired_coverage(*SCENARIOS[scenario])
    assert min(coverage.values()) >= 0.915, coverage


def test_perfect_score_on_small_sample_has_wide_interval():
    labels = np.arange(20) % 2
    metrics = score(labels, np.eye(2)[labels], ["a", "b"])
    for interval in [*metrics.intervals.values(), *metrics.per_class["a"].intervals.values()]:
        assert interval.low < 0.85
        assert interval.high == 1


@pytest.mark.parametrize("error_count", [0, 3])
def test_duplicate_images_do_not_narrow_interval(error_count):
    labels = np.arange(30) % 2
    probabilities = np.eye(2)[np.where(np.arange(30) < error_count, 1 - labels, labels)]
    original_metrics = score(labels, probabilities, ["a", "b"])
    sample_indices = np.repeat(np.arange(30), 10)
    duplicated_metrics = score(
        labels[sample_indices],
        probabilities[sample_indices],
        ["a", "b"],
        groups=[f"p{index}" for index in sample_indices],
    )
    assert duplicated_metrics.n_groups == 30
    assert duplicated_metrics.intervals["accuracy"] == pytest.approx(
        original_metrics.intervals["accuracy"], abs=0.015
    )


def test_single_group_has_wide_interval():
    labels = np.arange(200) % 2
    metrics = score(labels, np.eye(2)[labels], ["a", "b"], groups=np.zeros(200))
    assert metrics.intervals["accuracy"].low < 0.25


def test_paired_difference_detects_small_consistent_improvement():
    labels = np.arange(1000) % 2
    worse_predictions = np.where(np.arange(1000) < 300, 1 - labels, labels)
    better_predictions = np.where(np.arange(1000) < 280, 1 - labels, labels)
    result = paired_difference(labels, better_predictions, worse_predictions, 2)["accuracy"]
    assert result.difference == pytest.approx(0.02)
    assert result.significant
    groups = np.arange(1000) // 20
    assert not paired_difference(labels, better_predictions, worse_predictions, 2, groups)[
        "accuracy"
    ].significant


def test_identical_predictions_on_small_sample_have_wide_paired_interval():
    labels = np.arange(20) % 2
    result = paired_difference(labels, labels, labels, 2)["accuracy"]
    assert result.low < -0.1 < result.difference == 0 < 0.1 < result.high


if __name__ == "__main__":
    for scenario, settings in SCENARIOS.items():
        print(
            scenario,
            {
                name: f"{fraction:.1%}"
                for name, fraction in simulate_coverage(*settings, trial_count=2000).items()
            },
        )
        print(
            "  paired",
            [
                f"{fraction:.1%}"
                for fraction in simulate_paired_coverage(*settings, trial_count=2000).values()
            ],
        )
