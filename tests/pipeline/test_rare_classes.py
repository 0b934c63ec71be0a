"""Tests that heads fitted on uninformative features do not overpredict rare classes or labels."""

import numpy as np
import pytest

from visionkit.model_card import ModelCard
from visionkit.pipeline.crossfit.blending import blend_heads
from visionkit.pipeline.crossfit.fold_assignment import FOLD_COUNT, FoldAssignment
from visionkit.pipeline.crossfit.linear_heads import fit_linear_head
from visionkit.prediction import predict_from_logits
from visionkit.tasks import MultilabelTask, infer_task

FEATURE_COUNT = 100


def fit_head(features, labels, holdout_mask, class_count):
    indices = np.arange(len(labels))
    folds = np.where(holdout_mask, np.random.default_rng(0).permutation(indices) % FOLD_COUNT, -1)
    repeat_counts = np.ones_like(indices)
    fold_assignment = FoldAssignment(
        indices, labels, folds, holdout_mask, repeat_counts, class_count, infer_task(labels)
    )
    head = fit_linear_head(features.astype(np.float32), slice(0, FEATURE_COUNT), fold_assignment)
    return blend_heads([head], fold_assignment, FEATURE_COUNT)


@pytest.mark.parametrize(
    "class_counts", [np.geomspace(100, 1, 40).astype(int), np.array([150, 150, 2]), np.array([8] * 30 + [1])]
)
def test_uninformative_features_do_not_favor_rare_classes(class_counts):
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(len(class_counts)), class_counts)
    head = fit_head(
        rng.normal(size=(len(labels), FEATURE_COUNT)), labels, class_counts[labels] > 1, len(class_counts)
    )
    predicted = (rng.normal(size=(500, FEATURE_COUNT)) @ head.weight.T + head.bias).argmax(axis=1)
    assert np.mean(class_counts[predicted] <= 2) < 0.02


@pytest.mark.parametrize("can_hold_out", [True, False])
def test_separable_single_image_classes_are_predicted(can_hold_out):
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(13), [30] * 3 + [1] * 10)
    centers = 2 * rng.normal(size=(13, FEATURE_COUNT))
    features = centers[labels] + rng.normal(size=(len(labels), FEATURE_COUNT))
    head = fit_head(features, labels, (labels < 3) & can_hold_out, 13)
    assert (centers @ head.weight.T + head.bias).argmax(axis=1).tolist() == [*range(13)]


def calibrate_multilabel(classes, logits, labels):
    model_card = ModelCard(classes, None)
    return model_card.replace_calibration(
        *MultilabelTask().fit_calibration(logits, labels, model_card.calibration)
    )


def test_uninformative_features_do_not_overpredict_rare_labels():
    rng = np.random.default_rng(0)
    labels = (rng.random((600, 20)) < np.geomspace(0.08, 0.005, 20)).astype(np.int8)
    head = fit_head(rng.normal(size=(600, FEATURE_COUNT)), labels, np.ones(600, bool), 20)
    model_card = calibrate_multilabel([*map(str, range(20))], head.logits, labels)
    _, predicted = predict_from_logits(
        rng.normal(size=(600, FEATURE_COUNT)) @ head.weight.T + head.bias, model_card
    )
    assert (predicted.sum(axis=0) <= 2 * labels.sum(axis=0)).all()


def test_label_without_validation_positives_is_not_predicted_for_negatives():
    logits = np.random.default_rng(0).normal(size=(50, 2))
    labels = np.column_stack([logits[:, 0] > 0, np.zeros(50)]).astype(np.int8)
    model_card = calibrate_multilabel(["frequent", "rare"], logits, labels)
    assert not predict_from_logits(logits, model_card)[1][:, 1].any()
    assert predict_from_logits(np.array([[0.0, 6.0]]), model_card)[1][0, 1]
