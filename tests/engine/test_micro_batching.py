"""Micro-batching after an out-of-memory error gives the same result as a full batch."""

import collections
import random
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import visionkit
from tests.engine.helpers import (
    InterruptCallback,
    assert_same_weights,
    make_engine,
    make_images,
    make_network,
    make_tensors,
)
from visionkit.engine import Checkpoint
from visionkit.errors import TrainingError
from visionkit.models import grad_cam
from visionkit.models.runtime.micro_batching import estimate_micro_batch_size


def limit_device_memory(model, max_batch_size, *, backward=False):
    """Make `model` run out of memory above `max_batch_size`, in the forward or only the backward pass."""

    def check_batch_size(batch):
        if len(batch) > max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    def check_output(layer, inputs, output):
        if not backward:
            check_batch_size(output)
        elif output.requires_grad:
            output.register_hook(check_batch_size)

    # Hook the first convolution, so that later layers already have gradients when the backward pass fails.
    first_conv = next(layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    first_conv.register_forward_hook(check_output)
    return model


@pytest.mark.parametrize(("max_batch_size", "backward"), [(2, False), (5, False), (1, True), (3, True)])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_micro_batches_match_full_batch_with_weighted_loss(max_batch_size, backward, accumulation, capsys):
    def train_model(model):
        loss = visionkit.build("loss", "class_weighted", weights=[1, 5, 20])
        options = {"batch_size": 16, "accumulation": accumulation, "augmentations": ["mixup"]}
        engine = make_engine(model, loss=loss, optimizer="sgd", lr=0.1, progress=True, **options)
        return engine.train(make_tensors(50), 2, val=make_tensors(12, seed=1))[-1]

    reference_model = make_network(norm=False, dropout=0)
    model = limit_device_memory(make_network(norm=False, dropout=0), max_batch_size, backward=backward)
    expected = train_model(reference_model)
    actual = train_model(model)
    assert_same_weights(model, reference_model, 1e-5)
    for key in ("train_loss", "train_accuracy", "val_loss"):
        assert actual[key] == pytest.approx(expected[key], abs=1e-5)
    assert capsys.readouterr().err.count("a full batch does not fit in memory") == 1


@pytest.mark.parametrize("sample_random", [lambda: torch.rand(1).item(), np.random.random, random.random])
def test_rng_state_differs_per_micro_batch_and_repeats_for_gradient(sample_random):
    model = limit_device_memory(make_network(norm=False, dropout=0.5), 4)
    random_values = []
    model[6].register_forward_pre_hook(lambda layer, inputs: random_values.append(sample_random()))
    make_engine(model).train(make_tensors(16), 1)
    # The first forward pass only validates the model.
    assert sorted(collections.Counter(random_values[1:]).values()) == [2, 2, 2, 2]


def test_micro_batched_run_resumes_exactly(tmp_path):
    expected_model = limit_device_memory(make_network(), 3)
    interrupted_model = limit_device_memory(make_network(), 3)
    resumed_model = make_network()
    make_engine(expected_model, Checkpoint(tmp_path / "uninterrupted")).train(make_tensors(20), 3)
    engine = make_engine(interrupted_model, Checkpoint(tmp_path / "run"), InterruptCallback(4))
    with pytest.raises(KeyboardInterrupt):
        engine.train(make_tensors(20), 3)
    make_engine(resumed_model, Checkpoint(tmp_path / "run")).train(make_tensors(20), 3, resume=True)
    assert_same_weights(resumed_model, expected_model)


def test_out_of_memory_at_batch_size_one_raises_training_error():
    with pytest.raises(TrainingError, match="ran out of memory"):
        make_engine(limit_device_memory(make_network(), 0, backward=True)).train(make_tensors(20), 1)


def test_non_memory_errors_are_not_retried():
    batch_sizes = []

    def raise_error(logits, targets):
        batch_sizes.append(len(logits))
        raise RuntimeError("custom loss failed")

    with pytest.raises(RuntimeError, match="custom loss failed"):
        make_engine(make_network(), loss=raise_error).train(make_tensors(20), 1)
    assert batch_sizes == [8]


def test_embed_and_grad_cam_support_micro_batching(tmp_path):
    images, labels = make_images(30)
    model = make_network()
    make_engine(model, Checkpoint(tmp_path)).train((images, labels), 1)
    reference_predictor = visionkit.load(tmp_path, model=make_network(), device="cpu")
    predictor = visionkit.load(tmp_path, model=limit_device_memory(make_network(), 3), device="cpu")
    np.testing.assert_allclose(predictor.embed(images), reference_predictor.embed(images), atol=1e-5)
    inputs = make_tensors(10)[0]
    expected = grad_cam(model, inputs)
    np.testing.assert_allclose(grad_cam(limit_device_memory(model, 3), inputs), expected, atol=1e-4)


def test_cpu_micro_batch_size_is_estimated_before_training(monkeypatch):
    """Exceeding main memory raises no error to retry on: the operating system swaps or kills the process."""
    model = nn.Sequential(nn.Conv2d(3, 7, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    activation_bytes = (3 + 7) * 8 * 8 * 4  # the convolution's input and the ReLU's output, in float32
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=8 * 2 * 5 * activation_bytes))
    assert estimate_micro_batch_size(model, make_tensors(2)[0], 5) is None
    assert estimate_micro_batch_size(model, make_tensors(2)[0], 6) == 5
    batch_sizes = []
    model[0].register_forward_hook(lambda layer, inputs, output: batch_sizes.append(len(output)))
    make_engine(model, batch_size=16).train(make_tensors(32), 1)
    assert max(batch_sizes) == 4


class SparseBatchNormModel(nn.Module):
    """A model that requires a batch size >= 2 and saves a sparse matrix for the backward pass."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3, track_running_stats=False))

    def forward(self, inputs):
        return torch.sparse.mm(torch.eye(3).to_sparse(), self.layers(inputs).T).T


def test_memory_estimate_supports_batch_statistics_and_sparse_tensors(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=100_000))
    assert estimate_micro_batch_size(SparseBatchNormModel().eval(), torch.rand(2, 4), 8) is None
