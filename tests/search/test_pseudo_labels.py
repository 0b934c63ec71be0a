import dataclasses

import numpy as np
import pytest

import visionkit
from visionkit.errors import DataError, OptionError
from visionkit.models.label_propagation import compute_kernel, find_similar_images, whiten_kernel
from visionkit.pipeline.crossfit.fold_assignment import FoldAssignment
from visionkit.pipeline.crossfit.linear_heads import fit_linear_head
from visionkit.pipeline.crossfit.pseudo_labels import fit_heads, infer_fold_pseudo_labels
from visionkit.tasks import MulticlassTask

CLASS_COUNT = 3
COLUMNS = slice(0, 100)
LABELS = np.arange(15) % CLASS_COUNT
ASSIGNMENT = FoldAssignment(
    np.arange(15), LABELS, np.arange(15) // 3, np.ones(15, bool), np.ones(15), CLASS_COUNT, MulticlassTask()
)


def sample_features(count, seed, center_seed=0):
    """Return overlapping Gaussian clusters, in which row `i` has the class `i % CLASS_COUNT`."""
    centers = 1 + 0.33 * np.random.default_rng([center_seed, 1]).normal(size=(CLASS_COUNT, COLUMNS.stop))
    noise = np.random.default_rng(seed).normal(size=(count, COLUMNS.stop))
    return (centers[np.arange(count) % CLASS_COUNT] + noise).astype(np.float32)


def fit_head(unlabelled_features, assignment=ASSIGNMENT, first_fold_rows=None, view_features=()):
    rows_by_fold = dict.fromkeys(range(5), np.arange(len(unlabelled_features)))
    rows_by_fold |= {} if first_fold_rows is None else {0: first_fold_rows}
    features = sample_features(15, 1)
    kernel = compute_kernel([np.vstack([features, unlabelled_features])])
    pseudo_labels = infer_fold_pseudo_labels(kernel, assignment, rows_by_fold)
    return fit_heads(features, unlabelled_features, [COLUMNS], assignment, pseudo_labels, view_features)[0]


def test_pseudo_labels_improve_accuracy():
    heads = [fit_linear_head(sample_features(15, 1), COLUMNS, ASSIGNMENT), fit_head(sample_features(300, 2))]
    predictions = np.array(
        [(sample_features(900, 3) @ head.weight.T + head.bias).argmax(1) for head in heads]
    )
    baseline_accuracy, accuracy = (predictions == np.arange(900) % CLASS_COUNT).mean(axis=1)
    assert accuracy > baseline_accuracy + 0.03


def test_out_of_fold_logits_are_independent_of_fold_labels():
    unlabelled_features = sample_features(60, 2)
    permuted_assignment = dataclasses.replace(ASSIGNMENT, labels=np.r_[1, 2, 0, LABELS[3:]])
    logits, permuted_logits = (
        fit_head(unlabelled_features, assignment).logits for assignment in (ASSIGNMENT, permuted_assignment)
    )
    np.testing.assert_array_equal(logits[:3], permuted_logits[:3])
    assert not np.allclose(logits[3:], permuted_logits[3:], atol=0.01)


def test_fold_without_unrelated_images_has_supervised_head():
    head = fit_head(sample_features(60, 2), first_fold_rows=np.arange(0))
    supervised_head = fit_linear_head(sample_features(15, 1), COLUMNS, ASSIGNMENT)
    np.testing.assert_array_equal(head.logits[:3], supervised_head.logits[:3])


def test_similarity_test_rejects_other_distribution():
    features = np.vstack([sample_features(15, 1), sample_features(50, 2), sample_features(50, 3) - 1])
    similar_mask = find_similar_images([features], np.arange(15))
    assert similar_mask[:50].mean() > 0.7
    assert not similar_mask[50:].any()


def test_stored_recipe_repeats_pseudo_labels(make_photos, force_last_trial, tmp_path):
    photos = make_photos(tmp_path / "photos", count_per_class=5, size=40)
    directory = make_photos(tmp_path / "unlabelled", count_per_class=10, size=40, seed=1)
    settings = {"model.name": "compact_convnet", "crossfit": True}
    with force_last_trial():
        run = visionkit.train(photos, tmp_path / "run", unlabelled=directory, settings=settings, report=False)
    assert [entry.selected for entry in run.leaderboard] == [False, True]
    repeated_run = visionkit.train(
        photos, tmp_path / "again", recipe=run.folder / "recipe.toml", report=False
    )
    weights, repeated_weights = (
        (item.folder / "model.safetensors").read_bytes() for item in (run, repeated_run)
    )
    assert weights == repeated_weights


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"unlabelled": "absent"}, DataError, "must be a directory"),
        ({"recipe": "fashion_convnet"}, OptionError, "requires a recipe with a plan"),
        ({"model": "compact_convnet"}, OptionError, "trained in stages"),
        ({"settings": {"pseudo_labels": True}}, OptionError, "result of the search"),
    ],
)
def test_ignored_settings_are_rejected(photos, tmp_path, options, error_type, message):
    with pytest.raises(error_type, match=message):
        visionkit.train(photos, tmp_path / "run", **{"unlabelled": photos} | options)


def test_refit_trains_on_augmented_views():
    features, view_features = sample_features(15, 1), sample_features(15, 4)
    head = fit_head(sample_features(30, 2), first_fold_rows=np.arange(0), view_features=[view_features])
    expected = fit_linear_head(np.vstack([features, view_features]), COLUMNS, ASSIGNMENT.repeat_samples(2))
    assert head.logits.shape == (15, CLASS_COUNT)
    np.testing.assert_allclose(head.logits[:3], expected.logits[:3], atol=1e-5)


def test_whitening_finds_neighbors_despite_dominant_nuisance_directions():
    rng = np.random.default_rng(0)
    labels = np.arange(150) % CLASS_COUNT
    features = np.hstack(
        [np.eye(CLASS_COUNT)[labels], 5 * rng.normal(size=(150, 6)), 0.1 * rng.normal(size=(150, 60))]
    )
    kernel = (features @ features.T).astype(np.float32)
    accuracies = [
        (labels[(matrix - 1e3 * np.eye(150)).argmax(axis=1)] == labels).mean()
        for matrix in (kernel, whiten_kernel(kernel))
    ]
    assert accuracies[0] < 0.6 < 0.8 < accuracies[1]
