import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn import metrics

from visionkit.errors import VisionkitError
from visionkit.evaluation import quick_scores, rank_label_errors, roc_curve, score

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@st.composite
def generate_predictions(draw):
    """Draw labels, probabilities and class names. Few distinct values make ties and empty classes common."""
    sample_count = draw(st.integers(1, 30))
    num_classes = draw(st.integers(2, 4))
    labels = draw(arrays(np.int64, sample_count, elements=st.integers(0, num_classes - 1), fill=st.nothing()))
    weights = draw(
        arrays(np.int64, (sample_count, num_classes), elements=st.integers(1, 6), fill=st.nothing())
    )
    return labels, weights / weights.sum(axis=1, keepdims=True), list("abcd")[:num_classes]


@given(generate_predictions())
@settings(max_examples=60, deadline=None)
def test_primary_metrics_match_scikit_learn(case):
    labels, probabilities, classes = case
    predicted = probabilities.argmax(axis=1)
    class_indices = range(len(classes))
    expected = {
        "accuracy": metrics.accuracy_score(labels, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted),
        "macro_f1": metrics.f1_score(labels, predicted, average="macro"),
    }
    actual = score(labels, probabilities, classes)
    assert quick_scores(labels, predicted, len(classes)) == pytest.approx(expected)
    for name, value in expected.items():
        assert getattr(actual, name) == pytest.approx(value)
        assert 0 <= actual.intervals[name].low <= getattr(actual, name) <= actual.intervals[name].high <= 1
    assert actual.loss == pytest.approx(metrics.log_loss(labels, probabilities, labels=class_indices))
    assert (actual.confusion == metrics.confusion_matrix(labels, predicted, labels=class_indices)).all()


@given(generate_predictions())
@settings(max_examples=60, deadline=None)
def test_per_class_metrics_match_scikit_learn(case):
    labels, probabilities, classes = case
    is_positive = labels == 1
    predicted_positive = probabilities.argmax(axis=1) == 1
    positive_scores = probabilities[:, 1]
    has_both_classes = is_positive.any() and not is_positive.all()
    expected = {
        "sensitivity": metrics.recall_score(is_positive, predicted_positive, zero_division=np.nan),
        "specificity": metrics.recall_score(~is_positive, ~predicted_positive, zero_division=np.nan),
        "precision": metrics.precision_score(is_positive, predicted_positive, zero_division=np.nan),
        "npv": metrics.precision_score(~is_positive, ~predicted_positive, zero_division=np.nan),
        "f1": metrics.f1_score(is_positive, predicted_positive, zero_division=np.nan),
        "roc_auc": metrics.roc_auc_score(is_positive, positive_scores) if has_both_classes else np.nan,
        "average_precision": metrics.average_precision_score(is_positive, positive_scores)
        if is_positive.any()
        else np.nan,
    }
    actual = score(labels, probabilities, classes).per_class["b"]
    assert actual.support == is_positive.sum()
    for name, value in expected.items():
        assert getattr(actual, name) == (None if np.isnan(value) else pytest.approx(value))
        assert (actual.intervals[name] is None) == np.isnan(value)
    if has_both_classes:
        reference = metrics.roc_curve(is_positive, positive_scores, drop_intermediate=False)[:2]
        np.testing.assert_allclose(roc_curve(positive_scores, is_positive), reference)


def test_undefined_metrics_serialize_as_json_null():
    actual = score([0, 1], [[1.0, 0.0, 0.0], [1.0, 0.0, 0.0]], ["a", "b", "absent"])
    fields = json.loads(json.dumps(actual.to_dict(), allow_nan=False))
    assert fields["n"] == 2
    assert fields["per_class"]["absent"]["sensitivity"] is None
    assert fields["intervals"]["accuracy"] == list(actual.intervals["accuracy"])
    assert fields["confusion"] == [[1, 0, 0], [1, 0, 0], [0, 0, 0]]


def test_baseline_predicts_majority_class():
    arguments = [0, 0, 0, 1], np.full((4, 2), 0.5), ["a", "b"]
    assert score(*arguments).baseline.accuracy == 0.75
    baseline = score(*arguments, majority_class=1).baseline
    assert (baseline.label, baseline.accuracy, baseline.balanced_accuracy) == ("b", 0.25, 0.5)


def test_explicit_predictions_override_argmax():
    actual = score([0, 1], [[0.9, 0.1], [0.7, 0.3]], ["a", "b"], predicted=[0, 1])
    assert actual.accuracy == 1
    assert actual.calibration_error == pytest.approx((0.1 + 0.7) / 2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"labels": []}, "no images"),
        ({"labels": [0, 2]}, "must be < `num_classes`"),
        ({"labels": [0, -1]}, "must be >= 0"),
        ({"labels": ["a", "fox"]}, "'fox' is not in `classes`"),
        ({"probabilities": [0.5, 0.5]}, "shape"),
        ({"probabilities": [[np.nan, 0.5], [0.5, 0.5]]}, "NaN"),
        ({"probabilities": [[3.0, -2.0], [0.1, 4.0]]}, "softmax"),
        ({"classes": ["a", "a"]}, "2 distinct names"),
        ({"predicted": [0]}, "length of `labels`, 2; got 1"),
        ({"groups": ["p"]}, r"`groups` must have shape \(2,\).*got \(1,\)"),
    ],
)
def test_score_rejects_invalid_input(overrides, message):
    with pytest.raises(VisionkitError, match=message):
        score(**{"labels": [0, 1], "probabilities": np.eye(2), "classes": ["a", "b"]} | overrides)


def test_label_error_ranking_prioritizes_confident_misclassifications():
    probabilities = [[0.9, 0.05, 0.05], [0.1, 0.45, 0.45], [0.12, 0.87, 0.01], [1e-20, 1, 0], [1e-30, 1, 0]]
    order, error_scores = rank_label_errors([0] * 5, probabilities)
    assert order.tolist() == [4, 3, 2, 1, 0]
    assert error_scores == pytest.approx([1, 1, 0.875, 0.675, 0.075])


def test_evaluation_does_not_import_torch_sklearn_or_scipy():
    script = "import sys, visionkit.evaluation; print({'torch', 'sklearn', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_score_accepts_class_names():
    probabilities = [[0.9, 0.1], [0.2, 0.8], [0.6, 0.4]]
    classes = ["dog", "cat"]
    actual = score(["dog", "cat", "cat"], probabilities, classes, predicted=["cat"] * 3, majority_class="dog")
    assert actual == score([0, 1, 1], probabilities, classes, predicted=[1, 1, 1], majority_class=0)
