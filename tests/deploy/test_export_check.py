import numpy as np
import pytest

from visionkit.deploy.backend import ModelOutputs
from visionkit.deploy.export_check import compare_outputs, scale_detector_threshold
from visionkit.model_card import ModelCard, OperatingThreshold
from visionkit.ood import OodDetector

MODEL_CARD = ModelCard(["a", "b"], None)
LABELS = np.zeros(200, int)


def create_outputs(misclassified_indices=(), margin=5.0):
    logits = np.tile([margin, 0.0], (200, 1))
    logits[list(misclassified_indices)] *= -1
    return ModelOutputs(logits, logits)


@pytest.mark.parametrize(("error_count", "is_acceptable"), [(0, True), (2, True), (3, False)])
def test_check_limits_accuracy_drop_to_one_percentage_point(error_count, is_acceptable):
    check = compare_outputs(create_outputs(), create_outputs(range(error_count)), LABELS, MODEL_CARD)
    assert check.accuracy_drop == error_count / 200
    assert check.is_acceptable == check.meets_strict_tolerance == is_acceptable


def test_check_rejects_low_agreement_at_equal_accuracy():
    check = compare_outputs(create_outputs(range(10)), create_outputs(range(10, 20)), LABELS, MODEL_CARD)
    assert (check.accuracy_drop, check.agreement, check.is_acceptable) == (0, 0.9, False)


def test_check_rejects_probability_shift_with_equal_labels():
    assert not compare_outputs(create_outputs(), create_outputs(margin=1.0), LABELS, MODEL_CARD).is_acceptable
    assert not compare_outputs(
        create_outputs(), create_outputs(margin=np.nan), LABELS, MODEL_CARD
    ).is_acceptable


def test_agreement_uses_operating_point():
    model_card = ModelCard(["a", "b"], None, operating_point=OperatingThreshold(["b"], 0.007))
    assert compare_outputs(create_outputs(), create_outputs(margin=4.9), LABELS, model_card).agreement == 0


def test_scaled_ood_threshold_preserves_false_positive_count():
    rng = np.random.default_rng(0)
    low_rank_features = rng.normal(size=(2, 200, 8)) @ rng.normal(size=(8, 64))
    train_features, val_features = low_rank_features + rng.normal(size=(2, 200, 64))
    model_card = ModelCard(["a", "b"], None, detector=OodDetector.fit(train_features, val_features))
    noisy_features = val_features + 0.5 * rng.normal(size=val_features.shape)
    logits = create_outputs().logits
    run_outputs = ModelOutputs(logits, val_features)
    check = compare_outputs(run_outputs, ModelOutputs(logits, noisy_features), LABELS, model_card)
    scaled_detector = scale_detector_threshold(model_card, check.detector_scale).detector
    assert (
        model_card.detector.detect_outliers(noisy_features).sum()
        > model_card.detector.detect_outliers(val_features).sum()
        == scaled_detector.detect_outliers(noisy_features).sum()
    )
    assert scaled_detector.detect_outliers(rng.normal(size=(50, 64))).all()
    random_outputs = ModelOutputs(logits, rng.normal(size=noisy_features.shape))
    assert not compare_outputs(run_outputs, random_outputs, LABELS, model_card).is_acceptable


def test_error_on_confident_training_images_is_measured_at_out_of_fold_logits():
    outputs = create_outputs(), create_outputs(margin=4.5)
    holdout_logits = np.repeat([[0.2, 0], [5, 0], [np.nan, np.nan]], [20, 170, 10], axis=0)
    assert compare_outputs(*outputs, LABELS, MODEL_CARD).agreement == 1
    assert compare_outputs(*outputs, LABELS, MODEL_CARD, holdout_logits).agreement == 0.9
