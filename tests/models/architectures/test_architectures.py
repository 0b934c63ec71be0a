import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import visionkit
from visionkit import build
from visionkit.errors import OptionError
from visionkit.models import for_inference, grad_cam, summarize
from visionkit.registry import get_registry

BUILT_IN_MODELS = [
    name for name in visionkit.names("model") if get_registry("model").get_provider(name) == "visionkit"
]
SPLITTABLE_MODELS = [*BUILT_IN_MODELS, "timm/test_efficientnet", "timm/test_vit"]
UNSPLITTABLE_MODELS = [
    "mobilenet_covariance",
    "timm/test_convnext",
    "torchvision/squeezenet1_1",
    "torchvision/mobilenet_v3_small",
]


def count_parameters(parameters):
    return sum(weight.numel() for weight in parameters)


@pytest.mark.parametrize("name", [*dict.fromkeys(SPLITTABLE_MODELS + UNSPLITTABLE_MODELS)])
def test_model_satisfies_classifier_contract(make_small_model, name):
    model, images = make_small_model(name, in_channels=1)
    with torch.no_grad():
        features = model.features(images)
        logits = model(images)
        assert features.shape == (2, model.feature_width)
        assert logits.shape == (2, 3)
        assert isinstance(model.head[-1], nn.Linear)
        assert model.spec.preprocessing == model.preprocessing
        assert not model.pretrained
        assert_close(for_inference(model)(images), logits, atol=1e-4, rtol=1e-4)

        for stage_index in range(len(model.stages) + 1):
            split_modules = model.split_at(stage_index)
            assert split_modules is not None or name in UNSPLITTABLE_MODELS
            if split_modules is not None:
                assert torch.equal(split_modules[1](split_modules[0](images)), logits)
            if split_modules is not None and stage_index <= len(model.stages) - model.new_stages:
                model.freeze(stage_index)
                assert set(split_modules[0].parameters()) == {
                    weight for weight in model.parameters() if not weight.requires_grad
                }

    assert len(model.stages) > 1
    stage_modules = [module for stage in model.stages for module in stage]
    backbone_parameter_count = count_parameters(model.backbone.parameters())
    assert sum(count_parameters(module.parameters()) for module in stage_modules) == backbone_parameter_count
    summary = summarize(model, model.preprocessing)
    assert (
        sum(row.parameters for row in summary.rows)
        == summary.parameters
        == count_parameters(model.parameters())
    )
    new_modules = [
        module for stage in model.stages[len(model.stages) - model.new_stages :] for module in stage
    ]
    assert summary.trainable == sum(
        count_parameters(module.parameters()) for module in (model.head, *new_modules)
    )

    heatmaps = grad_cam(model, images)
    assert heatmaps.shape == (2, *images.shape[2:])
    assert heatmaps.min() >= 0
    assert np.isin(heatmaps.max((1, 2)), (0, 1)).all()


@pytest.mark.parametrize("name", ["resnet18", "densenet_custom", "timm/test_vit"])
def test_model_copy_trains_channels_last_in_bfloat16(make_small_model, name):
    original, images = make_small_model(name)
    model = copy.deepcopy(original).to(memory_format=torch.channels_last).freeze(1).train()
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(images.contiguous(memory_format=torch.channels_last))
    logits.float().sum().backward()
    assert all((weight.grad is not None) == weight.requires_grad for weight in model.parameters())
    assert all(weight.requires_grad for weight in original.parameters())


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("simple_convnet", {"num_classes": 10, "in_channels": 1}, 334_154),
        ("resnet18_custom", {"num_classes": 10, "in_channels": 1}, 11_178_378),
        ("deep_convnet", {"num_classes": 2}, 1_917_698),
    ],
)
def test_parameter_count_matches_published_value(name, options, expected):
    assert count_parameters(build("model", name, **options).parameters()) == expected


def test_vgg16_has_five_convolution_stages(make_small_model):
    model, _ = make_small_model("vgg16", head="mlp", hidden=256, dropout=0.5, freeze=4)
    assert [sum(isinstance(module, nn.Conv2d) for module in stage) for stage in model.stages] == [
        2,
        2,
        3,
        3,
        3,
    ]
    assert count_parameters(model.backbone.parameters()) == 14_714_688
    assert count_parameters(weight for weight in model.backbone.parameters() if weight.requires_grad) == 3 * (
        512 * 512 * 9 + 512
    )
    assert [type(layer) for layer in model.head] == [nn.Linear, nn.ReLU, nn.Dropout, nn.Linear]


def test_custom_resnet_accepts_blocks_and_widths(make_small_model):
    model, images = make_small_model("resnet18_custom", blocks=[1, 3], widths=[8, 16])
    assert [len(stage[0]) for stage in model.stages[1:]] == [1, 3]
    assert model.features(images).shape == (2, 16)
    with pytest.raises(OptionError, match="one value per stage"):
        make_small_model("resnet18_custom", blocks=[1, 3])


@pytest.mark.parametrize(
    ("name", "min_size"),
    [("simple_convnet", 8), ("deep_convnet", 94), ("torchvision/squeezenet1_1", 17)],
)
def test_too_small_image_size_error_reports_minimum(make_small_model, name, min_size):
    with pytest.raises(OptionError, match=f"size` must be >= {min_size} "):
        make_small_model(name, image_size=min_size // 2)
    model, images = make_small_model(name, image_size=min_size)
    assert model(images).shape == (2, 3)


@pytest.mark.parametrize(("image_size", "suggested_size"), [(8, 16), (50, 64)])
def test_vit_image_size_error_suggests_patch_multiple(make_small_model, image_size, suggested_size):
    with pytest.raises(OptionError, match=f"image_size={suggested_size}"):
        make_small_model("timm/test_vit", image_size=image_size)


@pytest.mark.parametrize("option", ["num_classes", "in_channels", "image_size"])
@pytest.mark.parametrize("name", ["simple_convnet", "resnet18"])
def test_build_rejects_zero_dimension(make_small_model, name, option):
    with pytest.raises(OptionError, match=option):
        make_small_model(name, **{option: 0})


def test_custom_model_imports_neither_timm_nor_torchvision():
    script = (
        "import sys, visionkit; visionkit.build('model', 'simple_convnet', num_classes=2);"
        "print({'timm', 'torchvision'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
