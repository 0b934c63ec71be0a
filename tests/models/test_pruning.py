import dataclasses

import pytest
import torch
from torch import nn

from visionkit import build
from visionkit.errors import ModelError
from visionkit.model_card import ModelCard
from visionkit.models.pruning import Pruner, count_operations
from visionkit.models.pruning_solver import _add_damping, select_channels_to_prune
from visionkit.models.serialization import get_architecture, rebuild_model, resize_layers

pytest.importorskip("torch_pruning")
IMAGES = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("simple_convnet", {"image_size": 32}),
        ("densenet_custom", {}),
        ("mobilenet_v3", {"pretrained": False, "freeze": True}),
        ("timm/test_resnet", {"pretrained": False}),
        ("timm/test_vit", {"pretrained": False, "image_size": 32}),
    ],
)
def test_pruned_model_meets_target_and_rebuilds_from_model_card(name, options, monkeypatch):
    monkeypatch.setattr("visionkit.models.architectures.densenet._STEM_WIDTH", 32)
    monkeypatch.setattr("visionkit.models.architectures.densenet._LAYERS_PER_BLOCK", 2)
    model = build("model", name, num_classes=3, **options)
    original_operation_count = count_operations(model, IMAGES[:1])
    pruned = Pruner(model, IMAGES[:1], 0.75).prune_channels([IMAGES])
    assert count_operations(model, IMAGES[:1]) == original_operation_count
    assert 0.68 < count_operations(pruned, IMAGES[:1]) / original_operation_count <= 0.75

    architecture = ModelCard.from_json(
        ModelCard(["a", "b", "c"], None, get_architecture(pruned)).to_json(), "card"
    ).architecture
    rebuilt = rebuild_model(architecture)
    resize_layers(rebuilt, architecture.layer_shapes)
    rebuilt.load_state_dict(pruned.state_dict())
    assert torch.equal(rebuilt.eval()(IMAGES), pruned(IMAGES))
    assert dataclasses.asdict(get_architecture(rebuilt)) == dataclasses.asdict(architecture)


def test_pruning_duplicate_channels_preserves_outputs():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 4, 3), nn.Flatten())
    with torch.no_grad():
        for tensor in model[0].parameters():
            tensor[8:] = tensor[:8]
        pruned = Pruner(model, IMAGES[:1], 0.5).prune_channels([IMAGES] * 10)
        assert pruned[0].out_channels == 8
        assert (pruned(IMAGES) - model(IMAGES)).norm() < 0.05 * model(IMAGES).norm()


@torch.no_grad()
def test_channel_selection_greedily_minimizes_reconstruction_error():
    torch.manual_seed(0)
    consumer = nn.Linear(24, 5)
    inputs = (torch.randn(60, 24) @ torch.randn(24, 24)).relu()
    second_moment = _add_damping((inputs.T @ inputs).double())
    weights = consumer.weight.double()
    expected_channels = []

    def compute_reconstruction_error(removed_channels):
        residual_moment = torch.linalg.inv(
            torch.linalg.inv(second_moment)[removed_channels][:, removed_channels]
        )
        return (weights[:, removed_channels] @ residual_moment @ weights[:, removed_channels].T).trace()

    for _ in range(15):
        candidates = set(range(24)) - set(expected_channels)
        expected_channels.append(
            min(candidates, key=lambda channel: compute_reconstruction_error([*expected_channels, channel]))
        )
    assert select_channels_to_prune({consumer: 0}, 24, {consumer: inputs.T @ inputs}, 15) == sorted(
        expected_channels
    )


def test_pruner_rejects_model_without_internal_channels():
    with pytest.raises(ModelError, match="cannot be pruned"):
        Pruner(nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 2)), IMAGES[:1], 0.5)


@pytest.mark.parametrize("shapes", [{"0": [10**9, 3, 3, 3]}, {"absent": [1]}])
def test_resize_layers_rejects_wider_or_unknown_layer(shapes):
    with pytest.raises(ModelError, match="Cannot resize layer"):
        resize_layers(nn.Sequential(nn.Conv2d(3, 4, 3)), shapes)
