import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax
from torch.nn import functional

from tests.engine.helpers import make_engine, make_network, make_tensors
from visionkit import build, names
from visionkit.errors import OptionError


@st.composite
def generate_loss_inputs(draw):
    """Draw logits (num_samples, num_classes), labels (num_samples,) and class weights (num_classes,)."""
    sample_count = draw(st.integers(1, 9))
    num_classes = draw(st.integers(2, 6))
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    logits = rng.normal(0, draw(st.sampled_from([0.1, 3, 30])), (sample_count, num_classes))
    return logits, rng.integers(num_classes, size=sample_count), rng.uniform(0.1, 5, num_classes)


def compute_loss(name, logits, labels, **options):
    return float(build("loss", name, **options)(torch.tensor(logits), torch.tensor(labels)))


def approximate_loss(expected):
    return pytest.approx(expected, rel=1e-5, abs=1e-9)


@given(generate_loss_inputs(), st.floats(0, 0.9))
def test_cross_entropy_and_weighted_loss_match_formula(loss_inputs, smoothing):
    logits, labels, weights = loss_inputs
    log_probabilities = log_softmax(logits, axis=1)
    target_log_probabilities = log_probabilities[np.arange(len(labels)), labels]
    sample_losses = -(1 - smoothing) * target_log_probabilities - smoothing * log_probabilities.mean(axis=1)
    assert compute_loss("cross_entropy", logits, labels, label_smoothing=smoothing) == approximate_loss(
        sample_losses.mean()
    )
    weighted = compute_loss(
        "class_weighted", logits, labels, weights=weights.tolist(), label_smoothing=smoothing
    )
    assert weighted == approximate_loss(np.average(sample_losses, weights=weights[labels]))


@given(generate_loss_inputs(), st.floats(0, 5), st.floats(0.1, 1))
def test_focal_class_weights_do_not_affect_modulating_factor(loss_inputs, gamma, alpha):
    logits, labels, weights = loss_inputs
    log_probabilities = log_softmax(logits, axis=1)[np.arange(len(labels)), labels]
    expected = np.mean(
        -alpha * weights[labels] * (1 - np.exp(log_probabilities)) ** gamma * log_probabilities
    )
    actual = compute_loss("focal", logits, labels, gamma=gamma, alpha=alpha, weights=weights.tolist())
    assert actual == approximate_loss(expected)


@given(generate_loss_inputs())
def test_focal_with_zero_gamma_equals_cross_entropy(loss_inputs):
    expected = compute_loss("cross_entropy", *loss_inputs[:2])
    assert compute_loss("focal", *loss_inputs[:2], gamma=0) == approximate_loss(expected)


@given(generate_loss_inputs(), st.sampled_from(["cross_entropy", "focal", "class_weighted"]), st.floats(0, 1))
def test_loss_is_linear_in_soft_targets(loss_inputs, name, mix_fraction):
    logits, labels, _ = loss_inputs
    one_hot = np.eye(logits.shape[1])
    other_labels = np.roll(labels, 1)
    mixed = compute_loss(
        name, logits, mix_fraction * one_hot[labels] + (1 - mix_fraction) * one_hot[other_labels]
    )
    first_loss = compute_loss(name, logits, labels)
    second_loss = compute_loss(name, logits, other_labels)
    assert mixed == approximate_loss(mix_fraction * first_loss + (1 - mix_fraction) * second_loss)


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in names("loss") if name != "huber"), ("focal", {"gamma": 0.5})],
)
def test_loss_and_gradients_are_finite_for_extreme_logits(name, options):
    logits = torch.tensor([[1e4, -1e4], [-1e4, 1e4]], requires_grad=True)
    loss = build("loss", name, **options)(logits, torch.tensor([0, 0]))
    loss.backward()
    assert loss.isfinite()
    assert logits.grad.isfinite().all()


def test_balanced_weights_use_training_class_counts():
    labels = torch.tensor([0] * 40 + [1] * 15 + [2] * 5)
    make_engine(make_network(), loss=(loss := build("loss", "class_weighted"))).train(
        (make_tensors()[0], labels), 1
    )
    logits = torch.randn(60, 3)
    expected = functional.cross_entropy(logits, labels, weight=1 / torch.tensor([40, 15, 5]))
    assert float(loss(logits, labels)) == approximate_loss(float(expected))


def test_class_weights_accept_class_names():
    loss = build("loss", "class_weighted", weights={"dog": 3})
    loss.prepare(["cat", "dog"], np.array([1, 1]))
    assert loss.weights.tolist() == [1, 3]
    with pytest.raises(OptionError, match="Did you mean 'dogs'"):
        loss.prepare(["cats", "dogs"], np.array([1, 1]))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("focal", {"gamma": -1}),
        ("focal", {"alpha": [1, 2, 3]}),
        ("cross_entropy", {"label_smoothing": 1}),
        ("class_weighted", {"weights": [1, -1]}),
        ("class_weighted", {"weights": [1, 2, 3]}),
        ("class_weighted", {"weights": "even"}),
    ],
)
def test_loss_rejects_invalid_options(name, options):
    with pytest.raises(OptionError):
        compute_loss(name, np.zeros((1, 2)), [0], **options)
