"""Tests of the ordinal task: its order, decision rule, loss and metrics."""

import numpy as np
import pytest
import torch

import visionkit
from visionkit.datasets import ImageDataset, open_data
from visionkit.errors import DataError, OptionError
from visionkit.evaluation.error_estimates import estimate_quadratic_kappa
from visionkit.losses.ordinal import OrdinalLoss
from visionkit.tasks import Calibration, OperatingThreshold, OrdinalTask, load_task
from visionkit.tasks.class_order import infer_order, suggest_task

IMAGES = np.zeros((3, 4, 4), np.uint8)
GRADES = ["none", "mild", "severe"]


@pytest.mark.parametrize(
    "expected", [["-1", "0.25", "0.5", "10"], ["grade-1", "grade-2", "grade-10"], ["0_none", "1_mild"]]
)
def test_numbered_classes_define_order(expected):
    assert infer_order(expected[::-1]) == expected


@pytest.mark.parametrize("classes", [GRADES, ["a1", "b2"], ["4a", "4b"], ["1", "2", "other"]])
def test_other_classes_require_order(classes):
    data = (IMAGES[: len(classes)], classes)
    with pytest.raises(DataError, match="--order"):
        open_data(data, task="ordinal")
    with pytest.raises(DataError, match="--order"):
        ImageDataset(*data, task="ordinal")
    with pytest.raises(DataError, match="--order"):
        visionkit.Engine(torch.nn.Linear(1, 1), task="ordinal").train(data)


def test_numeric_classes_suggest_a_task():
    assert "--task ordinal" in suggest_task([*"01234"])
    assert "--task regression" in suggest_task([*map(str, range(40, 70))])
    assert suggest_task([f"site {number}" for number in range(30)]) is None
    assert suggest_task(GRADES) is None


def test_order_selects_task_and_encodes_labels():
    dataset = open_data((IMAGES, GRADES), order="none, Mild,moderate,severe")
    assert dataset.task.name == "ordinal"
    assert dataset.classes == ["none", "mild", "moderate", "severe"]
    assert dataset.labels.tolist() == [0, 1, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"order": "none,severe"}, "lacks 'mild'"),
        ({"order": [*GRADES, "none"]}, "distinct.*'none'"),
        ({"order": GRADES, "task": "single"}, "applies to the task 'ordinal'"),
    ],
)
def test_invalid_order_is_rejected(options, message):
    with pytest.raises(OptionError, match=message):
        open_data((IMAGES, GRADES), **options)


def test_decision_rule_rounds_expected_grade_within_operating_point():
    probabilities = np.array([[0.45, 0.1, 0.45], [0.8, 0.05, 0.15], [0.1, 0.0, 0.9]])
    assert OrdinalTask().apply_decision_rule(probabilities).tolist() == [1, 0, 2]
    calibration = Calibration(GRADES, operating_point=OperatingThreshold(GRADES[1:], 0.1))
    assert OrdinalTask().apply_decision_rule(probabilities, calibration).tolist() == [1, 1, 2]


def test_uncertain_model_predicts_extreme_grades():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 5, 2000)
    measurements = labels + rng.normal(0, 3, len(labels))
    logits = -(np.subtract.outer(measurements, range(5)) ** 2) / 18
    task, calibration = OrdinalTask().fit_calibration(logits, labels, Calibration([*"abcde"]))
    probabilities, predicted = load_task(task.to_dict()).predict(logits, calibration)
    rounded = OrdinalTask().apply_decision_rule(probabilities)
    assert np.bincount(rounded, minlength=5)[[0, 4]].max() < 20
    assert np.bincount(predicted).min() > 200
    kappa, rounded_kappa = (estimate_quadratic_kappa(labels, grades).value for grades in (predicted, rounded))
    assert kappa > rounded_kappa + 0.05
    assert task.apply_decision_rule(np.eye(5)).tolist() == [0, 1, 2, 3, 4]


def test_loss_increases_with_distance():
    losses = [OrdinalLoss()(5 * torch.eye(4)[[grade]], torch.tensor([0])).item() for grade in range(4)]
    assert np.diff(losses).min() > 0


def test_kappa_matches_confusion_matrix_definition():
    labels, predicted = np.array([[0, 0, 1, 2, 3, 3, 1], [0, 2, 1, 3, 3, 2, 0]])
    confusion = np.bincount(4 * labels + predicted).reshape(4, 4)
    chance = np.outer(confusion.sum(axis=1), confusion.sum(axis=0)) / len(labels)
    weights = np.subtract.outer(range(4), range(4)) ** 2
    expected = 1 - (weights * confusion).sum() / (weights * chance).sum()
    assert estimate_quadratic_kappa(labels, predicted).value == pytest.approx(expected)


def test_kappa_interval_covers_true_value_in_groups():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 5, (400, 60))
    predicted = (labels + rng.normal(0, 0.7, labels.shape).round().astype(int)).clip(0, 4)
    expected = estimate_quadratic_kappa(labels.ravel(), predicted.ravel()).value
    intervals = [
        estimate_quadratic_kappa(*(values.repeat(3) for values in pair)).compute_interval(
            np.arange(60).repeat(3)
        )
        for pair in zip(labels, predicted, strict=True)
    ]
    assert 0.93 <= np.mean([low <= expected <= high for low, high in intervals]) <= 0.995


def test_perfect_scores_have_nonzero_intervals_and_round_trip():
    labels = np.arange(3).repeat(10)
    scores = OrdinalTask().compute_scores(labels, np.eye(3)[labels], GRADES, predicted=labels, groups=None)
    assert scores.intervals["quadratic_kappa"].low < scores.quadratic_kappa == 1
    assert scores.intervals["mean_absolute_error"].high > scores.mean_absolute_error == 0
    assert OrdinalTask.scores_type.from_dict(scores.to_dict()) == scores
