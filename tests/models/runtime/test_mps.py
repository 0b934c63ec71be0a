"""Tests that operators unsupported by MPS match the CPU results on a simulated MPS device."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.accelerator import simulate_accelerator
from tests.engine.helpers import assert_same_weights, make_engine, make_images, make_tensors
from visionkit.datasets import open_data
from visionkit.datasets.cache.features import get_frozen_features
from visionkit.deploy.torch_backend import TorchBackend
from visionkit.model_card import ModelCard
from visionkit.models import grad_cam
from visionkit.models.builder import create_unit_preprocessing
from visionkit.models.pruning import Pruner
from visionkit.models.runtime.mps import use_mps_fallbacks
from visionkit.search.probes import LinearProbe


@pytest.fixture(autouse=True)
def mps():
    with simulate_accelerator("mps") as gpu:
        yield gpu


class SpatialTranspose(nn.Module):
    def forward(self, feature_maps):
        return feature_maps.mT


def make_mps_incompatible_model():
    torch.manual_seed(0)
    stem = [
        nn.Conv2d(3, 8, 3, bias=False),
        SpatialTranspose(),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 4, 1),
    ]
    return nn.Sequential(*stem, nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(64, 3))


@pytest.mark.parametrize("pool", [functional.adaptive_avg_pool2d, functional.adaptive_max_pool2d])
@pytest.mark.parametrize("output_size", [7, 4, (4, 7), (None, 5), 12, (2, 3), 1])
def test_adaptive_pooling_matches_cpu_outputs_and_gradients(mps, pool, output_size):
    feature_maps = torch.randn(2, 3, 6, 6)
    results = []
    for device in ("mps", "cpu"):
        activation = nn.PReLU().to(device)
        with use_mps_fallbacks(torch.device(device)):
            pooled = pool(activation(feature_maps.to(device)), output_size=output_size)
        assert pooled.device.type == device
        pooled.square().sum().backward()
        results.append((pooled.cpu(), activation.weight.grad.cpu()))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    # Output sizes that MPS supports must not fall back to the CPU.
    assert (pool.__name__ in mps.calls) == (output_size in ((2, 3), 1))


def test_training_matches_cpu_without_patching_model():
    mps_model = make_mps_incompatible_model()
    cpu_model = make_mps_incompatible_model()
    for model, device in ((mps_model, "mps"), (cpu_model, "cpu")):
        make_engine(model, optimizer="sgd", device=device).train(make_images(24), 1)
    with pytest.raises(RuntimeError, match="MPS"):
        mps_model(make_tensors(2)[0].to("mps"))
    assert_same_weights(mps_model.cpu(), cpu_model, 1e-5)


def _extract_features(model, device):
    return get_frozen_features(
        open_data(make_images(6)).store, model, create_unit_preprocessing(8, 3), device
    )


def _compute_pruned_weights(model, device):
    pytest.importorskip("torch_pruning")
    images = make_tensors(8)[0].to(device)
    return Pruner(model.to(device), images[:1], 0.6).prune_channels([images])[4].weight.detach().cpu()


def _is_flip_sensitive(model, device):
    return LinearProbe(
        open_data(make_images(30)), model, create_unit_preprocessing(8, 3), device
    ).is_flip_sensitive()


def _compute_heatmaps(model, device):
    return grad_cam(model.to(device), make_tensors(2)[0])


@pytest.mark.parametrize(
    "operation", [_extract_features, _compute_pruned_weights, _is_flip_sensitive, _compute_heatmaps]
)
def test_operation_on_mps_matches_cpu(operation):
    actual, expected = (
        operation(make_mps_incompatible_model(), torch.device(device)) for device in ("mps", "cpu")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_non_divisible_pooling_matches_cpu():
    """torchvision's VGG pools a 3x3 feature map to 7x7 for an image of 112 pixels."""
    model = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.AdaptiveAvgPool2d(7), nn.Flatten(), nn.Linear(4 * 49, 2))
    model_card = ModelCard(["a", "b"], create_unit_preprocessing(12, 3))
    pixels = make_images(1, 12)[0]
    actual, expected = (TorchBackend(model, model_card, device)(pixels).logits for device in ("mps", "cpu"))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
