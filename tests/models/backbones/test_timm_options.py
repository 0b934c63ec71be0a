import pytest
import torch
from timm.layers import DropPath

from visionkit import build
from visionkit.errors import OptionError, UnknownNameError
from visionkit.models.serialization import get_architecture, rebuild_model

UNTRAINED_OPTIONS = {"num_classes": 2, "pretrained": False, "image_size": 32}


@pytest.mark.parametrize("name", ["test_vit", "test_resnet", "test_efficientnet", "test_convnext"])
def test_options_are_passed_to_timm_and_serialized(name):
    model = build("model", f"timm/{name}", drop_path_rate=0.3, drop_rate=0.2, **UNTRAINED_OPTIONS)
    for instance in (model, rebuild_model(get_architecture(model))):
        assert (
            0.1 < max(layer.drop_prob for layer in instance.modules() if isinstance(layer, DropPath)) < 0.31
        )
        assert instance.head[-2].p == 0.2


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("timm/test_vit", {"drop_path": 0.1}, "Did you mean 'drop_path_rate'"),
        ("timm/test_resnet", {"in_chans": 1}, "Did you mean 'in_channels'"),
        ("timm/test_resnet", {"checkpoint_path": "weights.pt"}, "no option 'checkpoint_path'"),
        ("timm/swin_tiny_patch4_window7_224", {"nonsense": 1}, "no option 'nonsense'"),  # timm ignores it
        ("timm/test_resnet", {"act_layer": torch.nn.GELU}, "numbers, strings or lists"),
        ("timm/test_resnet", {"act_layer": "nonsense"}, "timm cannot create"),
        ("torchvision/squeezenet1_1", {"drop_path_rate": 0.1}, "no option"),
    ],
)
def test_build_rejects_invalid_backbone_option(name, options, message):
    with pytest.raises(OptionError, match=message):
        build("model", name, **UNTRAINED_OPTIONS, **options)


@pytest.mark.parametrize("name", ["efficientnet_b0", "convnext_tiny.fb_in22k"])
def test_unprefixed_model_name_error_suggests_prefix(name):
    with pytest.raises(UnknownNameError, match=f"Did you mean 'timm/{name}'"):
        build("model", name, num_classes=2)
