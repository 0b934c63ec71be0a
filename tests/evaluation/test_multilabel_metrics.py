import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn import metrics

from visionkit.evaluation import score_labels
from visionkit.evaluation.arrays import sigmoid
from visionkit.evaluation.multilabel_calibration import fit_platt_scaling, select_f1_thresholds
from visionkit.tasks import MultilabelTask


@given(st.integers(0, 10**6), st.integers(2, 30), st.integers(1, 5), st.sampled_from([0, 0.3]))
def test_metrics_match_scikit_learn_on_observed_labels(seed, sample_count, label_count, unknown_fraction):
    rng = np.random.default_rng(seed)
    label_matrix = np.where(
        rng.random((sample_count, label_count)) < unknown_fraction,
        np.nan,
        rng.random((sample_count, label_count)) < 0.3,
    )
    probabilities = rng.random(label_matrix.shape).round(1)
    observed_mask = ~np.isnan(label_matrix)
    assume((label_matrix == 1).any() and ((label_matrix == 0).any(axis=0) | observed_mask.all(axis=0)).all())
    scores = score_labels(label_matrix, probabilities, "abcde"[:label_count])
    average_precisions = []
    f1_scores = []
    for index, label_metrics in enumerate(scores.per_class.values()):
        targets = label_matrix[observed_mask[:, index], index]
        label_scores = probabilities[observed_mask[:, index], index]
        if targets.any():
            average_precisions.append(metrics.average_precision_score(targets, label_scores))
            assert label_metrics.average_precision == pytest.approx(average_precisions[-1])
            assert label_metrics.sensitivity == pytest.approx(
                metrics.recall_score(targets, label_scores >= 0.5)
            )
        if targets.any() and not targets.all():
            assert label_metrics.roc_auc == pytest.approx(metrics.roc_auc_score(targets, label_scores))
            assert label_metrics.specificity == pytest.approx(
                metrics.recall_score(targets, label_scores >= 0.5, pos_label=0)
            )
        if (label_scores >= 0.5).any():
            assert label_metrics.precision == pytest.approx(
                metrics.precision_score(targets, label_scores >= 0.5)
            )
        if targets.any() or (label_scores >= 0.5).any():
            f1_scores.append(metrics.f1_score(targets, label_scores >= 0.5))
    assert (scores.mean_average_precision, scores.macro_f1) == pytest.approx(
        (np.mean(average_precisions), np.mean(f1_scores))
    )
    assert scores.micro_f1 == pytest.approx(
        metrics.f1_score(label_matrix[observed_mask], probabilities[observed_mask] >= 0.5)
    )


def test_label_without_observed_negatives_is_excluded_from_averages():
    scores = score_labels([[1, 1], [0, np.nan]], [[0.1, 0.9], [0.9, 0.9]], "ab")
    assert (scores.mean_average_precision, scores.macro_f1, scores.micro_f1) == (0.5, 0, 0)


def simulate_logits(
    rng, group_count, group_size, signal_strength, prevalences=(0.5, 0.3, 0.2, 0.1, 0.1, 0.05)
):
    """Return labels and logits, both (num_samples, num_labels). A group shares labels and most noise."""
    label_matrix = (rng.random((group_count, len(prevalences))) < prevalences).repeat(group_size, axis=0)
    group_noise = rng.normal(size=(group_count, len(prevalences))).repeat(group_size, axis=0)
    noise = 0.8 * group_noise + 0.6 * rng.normal(size=label_matrix.shape)
    prior_logits = np.log(np.divide(prevalences, np.subtract(1, prevalences)))
    logits = signal_strength * (signal_strength * (label_matrix - 0.5) + noise) + prior_logits
    return label_matrix.astype(np.int8), logits


@pytest.mark.parametrize(
    ("group_count", "group_size", "signal_strength"), [(300, 1, 1.5), (300, 1, 3.5), (120, 4, 2.5)]
)
def test_intervals_cover_population_metrics(group_count, group_size, signal_strength):
    rng = np.random.default_rng(0)
    label_matrix, logits = simulate_logits(rng, 60_000, 1, signal_strength)
    population_metrics = score_labels(label_matrix, sigmoid(logits), "abcdef")
    coverage_flags = []
    for _ in range(150):
        label_matrix, logits = simulate_logits(rng, group_count, group_size, signal_strength)
        group_ids = np.arange(group_count).repeat(group_size)
        intervals = score_labels(label_matrix, sigmoid(logits), "abcdef", groups=group_ids).intervals
        coverage_flags.append(
            [low <= getattr(population_metrics, name) <= high for name, (low, high) in intervals.items()]
        )
    assert np.mean(coverage_flags, axis=0).min() >= 0.9


def test_platt_scaling_calibrates_labels_and_thresholds_improve_f1():
    label_matrix, logits = simulate_logits(np.random.default_rng(0), 20_000, 1, 2.0)
    miscalibrated_logits = logits * [1, 3, 0.5, 2, 1, 1] + [0, 2, -1, 0, 4, 1]
    label_matrix[::3, 1] = -1
    [scales], shifts = fit_platt_scaling(miscalibrated_logits[None], label_matrix)
    probabilities = sigmoid(miscalibrated_logits * scales + shifts)
    assert np.abs(probabilities - sigmoid(logits)).mean(axis=0).max() < 0.01

    def compute_macro_f1(thresholds):
        return score_labels(
            label_matrix, probabilities, "abcdef", predicted=probabilities >= thresholds
        ).macro_f1

    assert compute_macro_f1(select_f1_thresholds(probabilities)) > max(
        compute_macro_f1(0.2), compute_macro_f1(0.5)
    )


def test_paired_difference_distinguishes_improvement_from_noise():
    rng = np.random.default_rng(0)
    task = MultilabelTask()
    label_matrix, logits = simulate_logits(rng, 500, 1, 2.0)
    noisy_predictions, other_noisy_predictions, clean_predictions = (
        task.predict_uncalibrated(logits + noise_scale * rng.normal(size=label_matrix.shape))
        for noise_scale in (3, 3, 0)
    )
    differences = task.compare_metrics(label_matrix, clean_predictions, noisy_predictions, None)
    assert all(difference.low > 0 for difference in differences.values())
    differences = task.compare_metrics(label_matrix, other_noisy_predictions, noisy_predictions, None)
    assert not any(difference.significant for difference in differences.values())
