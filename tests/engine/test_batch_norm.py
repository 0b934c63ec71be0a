import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import visionkit
from tests.engine.helpers import make_engine, make_network, make_tensors
from visionkit.engine import Checkpoint
from visionkit.engine.batch_norm import estimate_running_statistics


def make_texture(seed):
    low_resolution = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    return np.asarray(Image.fromarray(low_resolution).resize((24, 24), Image.Resampling.BILINEAR))


def test_short_run_validates_and_saves_matching_statistics(tmp_path):
    labels = np.arange(100) % 2
    images = np.stack([0.6 * make_texture(i % 2) + 0.4 * make_texture(1000 + i) for i in range(100)])
    images = images.astype(np.uint8)
    torch.manual_seed(0)
    model = visionkit.build("model", "compact_convnet", num_classes=2, image_size=24)
    history = make_engine(model, Checkpoint(tmp_path), lr=3e-3, batch_size=32).train((images, labels), 4)
    assert history[-1]["val_accuracy"] > 0.9
    predictions = visionkit.load(tmp_path).predict(images)
    assert np.mean([int(prediction.label) for prediction in predictions] == labels) > 0.9


@pytest.mark.parametrize("source", ["tensors", "shuffled loader", "ordered loader"])
def test_statistics_match_final_weights(source):
    inputs, labels = make_tensors(600 if source == "ordered loader" else 44)
    order = labels.argsort()
    loader = DataLoader(TensorDataset(inputs[order], labels[order]), 40, shuffle=source == "shuffled loader")
    model = make_network()
    make_engine(model, lr=0.05).train((inputs, labels) if source == "tensors" else loader, 1)
    expected = model[:4](inputs).mean(0).flatten()
    torch.testing.assert_close(model[4].running_mean, expected, atol=1e-4, rtol=1e-4)


def test_estimate_ignores_augmentation_and_dropout_and_preserves_layer_settings():
    inputs, labels = make_tensors(32)
    norm = nn.BatchNorm1d(192, momentum=0.01)
    model = nn.Sequential(nn.Flatten(), nn.Dropout(), norm, nn.Linear(192, 3))
    make_engine(model, batch_size=32, augmentations=["mixup"]).train((inputs, labels), 2)
    torch.testing.assert_close(norm.running_var, inputs.flatten(1).var(0))
    assert norm.momentum == 0.01
    assert norm.num_batches_tracked == 2


@pytest.mark.parametrize("reason", ["frozen", "eval", "zero momentum", "batch size 1"])
def test_fixed_statistics_are_not_estimated(reason):
    model = make_network()
    norm = model[4].requires_grad_(reason != "frozen").train(reason != "eval")
    norm.momentum = 0.0 if reason == "zero momentum" else 0.1
    make_engine(model, batch_size=1 if reason == "batch size 1" else 8).train(make_tensors(16), 1)
    assert norm.running_mean.tolist() == [0] * 8
    assert norm.running_var.tolist() == [1] * 8


def test_estimation_does_not_recompile_compiled_network():
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph.forward

    model = nn.Sequential(nn.BatchNorm2d(1))
    compiled_model = torch.compile(model, backend=record_graph)
    batches = [torch.full((2, 1, 2, 2), float(value)) for value in range(3)]
    estimate_running_statistics(compiled_model, batches)
    assert model[0].running_mean.item() == pytest.approx(1)
    assert not graphs
    compiled_model(torch.ones(2, 1, 2, 2))
    assert len(graphs) == 1
