import pytest
import torch
from torch import nn
from torch.testing import assert_close

from visionkit import build
from visionkit.errors import OptionError

TINY_RESNET_OPTIONS = {"widths": [4, 8, 8], "blocks": 1}


@pytest.mark.parametrize(
    ("freeze", "expected_frozen_count"), [(False, 0), (0, 0), (1, 1), (3, 3), (-1, 3), (True, 4)]
)
def test_training_updates_only_unfrozen_stages(make_small_model, freeze, expected_frozen_count):
    model, images = make_small_model("resnet18_custom", freeze=True, **TINY_RESNET_OPTIONS)
    model.train().freeze(freeze)
    initial_states = [
        {key: value.clone() for key, value in stage.state_dict().items()} for (stage,) in model.stages
    ]
    model(images).square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()

    is_unchanged = [
        all(torch.equal(value, initial_state[key]) for key, value in stage.state_dict().items())
        for (stage,), initial_state in zip(model.stages, initial_states, strict=True)
    ]
    assert is_unchanged == [index < expected_frozen_count for index in range(4)]
    assert model.frozen_stages == expected_frozen_count
    assert model.backbone_frozen == (expected_frozen_count == 4)
    assert model.head.training


def test_class_token_is_frozen_with_first_stage(make_small_model):
    model, _ = make_small_model("timm/eva02_tiny_patch14_224", image_size=28, freeze=1)
    assert not model.backbone.cls_token.requires_grad
    assert model.split_at(1) is None
    assert model.freeze(False).backbone.cls_token.requires_grad


def test_freeze_rejects_too_many_stages(make_small_model):
    with pytest.raises(OptionError, match="this model has 2"):
        make_small_model("simple_convnet", freeze=3)


def test_replace_head_keeps_hidden_layer_and_updates_spec(make_small_model):
    model, images = make_small_model("simple_convnet")
    hidden_layer = model.head[0]
    model.replace_head(7)
    assert model.head[0] is hidden_layer
    rebuilt = build("model", model.spec.name, **model.spec.options)
    rebuilt.load_state_dict(model.state_dict())
    assert rebuilt(images).shape == (2, 7)


def test_feature_standardization_defaults_to_identity_and_is_serialized(make_small_model):
    model, images = make_small_model("resnet18_custom", head="standardized", **TINY_RESNET_OPTIONS)
    features = model.features(images)
    assert torch.equal(model(images), model.head[-1](features))

    model.standardize_features(torch.ones(8), torch.tensor([0.0] + [2.0] * 7))
    rebuilt, _ = make_small_model("resnet18_custom", head="standardized", **TINY_RESNET_OPTIONS)
    rebuilt.load_state_dict(model.state_dict())
    assert_close(rebuilt(images), model.head[-1]((features - 1) / torch.tensor([1.0] + [2.0] * 7)))
    with pytest.raises(OptionError, match="standardized"):
        make_small_model("simple_convnet")[0].standardize_features(torch.ones(8), torch.ones(8))


@pytest.mark.parametrize("name", ["simple_convnet", "mobilenet_v3"])
def test_separable_head_is_trainable_with_frozen_backbone(make_small_model, name):
    model, images = make_small_model(name, head="separable", hidden=128, dropout=0.3, freeze=True)
    depthwise = model.backbone.separable[0]
    assert depthwise.groups == depthwise.in_channels
    assert depthwise.weight.requires_grad
    assert not model.backbone_frozen
    frozen_module, trainable_module = model.split_at(model.frozen_stages)
    assert not any(weight.requires_grad for weight in frozen_module.parameters())
    assert torch.equal(trainable_module(frozen_module(images)), model(images))
    assert model.train().backbone.separable.training


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head": "wide"}, "`head` must be one of linear"),
        ({"hidden": 64}, 'Use head="mlp"'),
        ({"head": "mlp", "hidden": [8, 0]}, "`hidden` must be"),
        ({"dropout": 1.0}, "`dropout` must be >= 0 and < 1"),
        ({"head": "separable"}, "requires a VGG"),
    ],
)
def test_build_rejects_invalid_head_options(make_small_model, options, message):
    with pytest.raises(OptionError, match=message):
        make_small_model("timm/test_vit", **options)


def test_custom_densenet_head_uses_leaky_relu(make_small_model):
    model, _ = make_small_model("densenet_custom")
    slopes = [layer.negative_slope for layer in model.modules() if isinstance(layer, nn.LeakyReLU)]
    assert slopes == [0.1, 0.1]
    assert (model.feature_width, model.head[0].out_features) == (272, 128)
