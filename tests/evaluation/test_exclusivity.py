"""Tests of the inference and enforcement of mutually exclusive labels."""

import json

import numpy as np
import pytest

from visionkit.evaluation.exclusivity import find_exclusive_pairs, resolve_conflicts
from visionkit.model_card import ModelCard
from visionkit.tasks import MultilabelTask, OperatingThreshold


def make_labels(*rows_and_counts):
    rows, counts = zip(*rows_and_counts, strict=True)
    return np.repeat(np.array(rows, np.int8), counts, axis=0)


def test_standalone_label_excludes_rare_labels_without_pairing_them():
    labels = make_labels(([1, 0, 0, 0], 50), ([0, 1, 0, 0], 40), ([0, 1, 1, 0], 3), ([0, 0, 0, 1], 3))
    assert find_exclusive_pairs(labels) == [[0, 1], [0, 2], [0, 3]]


def test_exclusive_pair_is_detected_among_independent_labels():
    labels = (np.random.default_rng(0).random((80, 4)) < 0.5).astype(np.int8)
    labels[:, 3] = 1 - labels[:, 1]
    assert find_exclusive_pairs(labels) == [[1, 3]]
    labels[0] = 1
    assert find_exclusive_pairs(labels) == []


def test_independent_long_tailed_labels_are_not_exclusive():
    rng = np.random.default_rng(0)
    samples = (rng.random((100, 300, 30)) < np.geomspace(0.5, 0.003, 30)).astype(np.int8)
    assert sum(bool(find_exclusive_pairs(labels)) for labels in samples) <= 2


def test_exclusivity_ignores_unknown_labels():
    labels = make_labels(
        ([1, 0, -1], 50), ([0, 1, -1], 50), ([-1, -1, 1], 50), ([1, 0, 0], 2), ([0, 1, 1], 2)
    )
    assert find_exclusive_pairs(labels) == [[0, 1]]


def test_exclusivity_counts_each_group_once():
    labels = make_labels(([1, 0], 60), ([0, 1], 60))
    assert find_exclusive_pairs(labels, np.arange(120) // 30) == []
    assert find_exclusive_pairs(labels, np.arange(120) // 2) == [[0, 1]]
    assert find_exclusive_pairs(labels, np.arange(120) % 3) == [[0, 1]]


def test_suppressed_label_does_not_suppress_others():
    priorities = np.array([[3.0, 2, 1, 0], [2, 3, 1, 0]])
    retained = resolve_conflicts(np.ones((2, 4), bool), priorities, [[0, 1], [1, 2]])
    assert retained.astype(int).tolist() == [[1, 0, 1, 1], [0, 1, 0, 1]]


@pytest.fixture
def model_card():
    return ModelCard(
        ["normal", "ill"], None, task=MultilabelTask(thresholds=[0.5, 0.2], exclusive_pairs=[[0, 1]])
    )


def test_conflict_selects_larger_margin_after_round_trip(model_card):
    task = ModelCard.from_json(model_card.to_json(), "model.json").task
    predicted = task.apply_decision_rule(np.array([[0.6, 0.4], [0.9, 0.4], [0.1, 0.1]]))
    assert predicted.astype(int).tolist() == [[0, 1], [1, 0], [0, 0]]


def test_conflict_selects_label_with_operating_point(model_card):
    operating_point = OperatingThreshold(["ill"], 0.1, sensitivity=0.9)
    task, calibration = model_card.task.add_operating_point(operating_point, model_card.calibration)
    assert task.apply_decision_rule(np.array([[0.99, 0.1]]), calibration).tolist() == [[False, True]]


def test_stored_model_without_pairs_is_unconstrained(model_card):
    fields = json.loads(model_card.to_json())
    del fields["task"]["exclusive_pairs"]
    assert (
        ModelCard.from_json(json.dumps(fields), "model.json")
        .task.apply_decision_rule(np.array([[0.9, 0.9]]))
        .all()
    )
