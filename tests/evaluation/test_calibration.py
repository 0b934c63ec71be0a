import numpy as np
import pytest
from scipy.special import softmax

from visionkit.evaluation import fit_temperature, reliability


def make_calibrated_logits(sample_count):
    rng = np.random.default_rng(0)
    logits = rng.normal(scale=2, size=(sample_count, 4))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


@pytest.mark.parametrize("temperature", [0.3, 1.0, 4.0])
def test_fit_temperature_recovers_true_value(temperature):
    logits, labels = make_calibrated_logits(8000)
    assert fit_temperature(logits * temperature, labels) == pytest.approx(temperature, rel=0.05)


@pytest.mark.parametrize("sample_count", [2, 10, 200])
def test_perfect_accuracy_confidence_is_bounded_by_sample_count(sample_count):
    labels = np.arange(sample_count) % 2
    logits = 3 * np.eye(2)[labels]
    confidence = softmax(logits / fit_temperature(logits, labels), axis=1).max()
    assert confidence == pytest.approx((sample_count + 1) / (sample_count + 2), abs=1e-3)


def test_constant_logits_keep_unit_temperature():
    assert fit_temperature(np.ones((4, 3)), [0, 1, 2, 0]) == 1


def test_zero_accuracy_yields_maximum_temperature():
    assert fit_temperature([[1e4, 0], [0, 1e4]], [1, 0]) == pytest.approx(100, rel=1e-3)


def test_calibration_error_distinguishes_overconfidence_from_sampling_noise():
    logits, labels = make_calibrated_logits(3000)
    calibrated_curve, overconfident_curve = (
        reliability(labels, softmax(logits * scale, axis=1)) for scale in (1, 4)
    )
    assert calibrated_curve.counts.sum() == 3000
    assert calibrated_curve.error < 2 * calibrated_curve.chance_error < 0.05
    assert overconfident_curve.error > 0.15
