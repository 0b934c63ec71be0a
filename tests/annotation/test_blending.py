"""Predictions of `review --model`, on synthetic embeddings with one cluster per class."""

from pathlib import Path

import numpy as np
import pytest

from visionkit.annotation.editor import ManifestSnapshot
from visionkit.annotation.image_pool import ImagePool
from visionkit.annotation.model_predictions import PoolPredictions
from visionkit.annotation.prediction_state import PredictionState
from visionkit.annotation.queues import ReviewQueues
from visionkit.annotation.rows import Annotation, ManifestRow

CLASSES = list("abcdef")
TARGETS = np.arange(360) % len(CLASSES)


def create_model_probabilities(noise_std, class_count=6):
    noise = np.random.default_rng(1).normal(0, noise_std, (len(TARGETS), len(CLASSES)))
    scores = np.exp(3 * np.eye(len(CLASSES))[TARGETS] + noise)[:, :class_count]
    return scores / scores.sum(axis=1, keepdims=True)


def create_state(probabilities, labelled_indices, *, is_multilabel=False, status="labelled", threshold=None):
    rows = [ManifestRow(Path(f"/{index}.png")) for index in range(len(TARGETS))]
    predicted_mask = np.ones(len(rows), bool)
    for index in labelled_indices:
        rows[index] = ManifestRow(rows[index].path, Annotation((CLASSES[TARGETS[index]],), status))
        predicted_mask[index] = status != "given"
    embeddings = np.eye(32)[TARGETS] + np.random.default_rng(0).normal(0, 0.15, (len(rows), 32))
    embeddings = (embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)).astype(np.float32)
    group_ids = np.arange(len(rows))
    pool = ImagePool(
        [row.id for row in rows], [], embeddings, group_ids, np.zeros((0, 2), int), group_ids, {}
    )
    label_matrix = probabilities >= (threshold or probabilities.max(axis=1, keepdims=True))
    no_flags = np.zeros(len(rows), bool)
    model = PoolPredictions(
        CLASSES[: probabilities.shape[1]],
        predicted_mask,
        probabilities * predicted_mask[:, None],
        label_matrix & predicted_mask[:, None],
        no_flags,
        no_flags,
    )
    snapshot = ManifestSnapshot({row.id: row for row in rows}, CLASSES, is_multilabel, 0, {})
    return PredictionState(pool, snapshot, model)


def count_errors(state, evaluated_mask):
    expected = np.equal.outer(np.array(CLASSES)[TARGETS], state.classes)
    return (state.predicted_matrix != expected).any(axis=1)[evaluated_mask].sum()


@pytest.mark.parametrize("is_multilabel", [False, True])
def test_confirming_two_of_six_classes_does_not_degrade_predictions(is_multilabel):
    probabilities = create_model_probabilities(1)
    confirmed_indices = np.flatnonzero((TARGETS < 2) & (probabilities.argmax(axis=1) == TARGETS))[:55]
    before, after = (
        create_state(
            probabilities, indices, is_multilabel=is_multilabel, threshold=0.4 if is_multilabel else None
        )
        for indices in ([], confirmed_indices)
    )
    assert count_errors(after, after.pending_mask) <= count_errors(before, after.pending_mask)
    confident_count = after.pending_mask[ReviewQueues(before).confident].sum()
    assert len(ReviewQueues(after).confident) >= 0.9 * confident_count > 0


@pytest.mark.parametrize("status", ["labelled", "given"])
def test_class_missing_from_model_is_predicted_only_for_similar_images(status):
    probabilities = create_model_probabilities(0.5, class_count=5)
    state = create_state(probabilities, np.flatnonzero(TARGETS >= 4)[:30], status=status)
    assert count_errors(state, state.pending_mask & (TARGETS == 5)) <= 4
    assert count_errors(state, TARGETS < 4) <= 2


def test_probe_replaces_inaccurate_model():
    state = create_state(create_model_probabilities(4), range(180))
    model_error_count = count_errors(create_state(create_model_probabilities(4), []), state.pending_mask)
    assert count_errors(state, state.pending_mask) < model_error_count / 10
