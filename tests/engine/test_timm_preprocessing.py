import pytest
import timm
from torch import nn

from tests.engine.helpers import make_engine, make_images
from visionkit.images import Preprocessing
from visionkit.registry import resolve_preprocessing

TIMM_NORMALIZATION = {"mean": (0.5,) * 3, "std": (0.5,) * 3}


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("test_vit", {}, Preprocessing(160, **TIMM_NORMALIZATION)),
        (
            "test_vit",
            {"img_size": (32, 48), "in_chans": 1},
            Preprocessing(32, 1, width=48, **TIMM_NORMALIZATION),
        ),
        ("test_resnet", {}, Preprocessing(160, **TIMM_NORMALIZATION)),
    ],
)
@pytest.mark.parametrize("wrap_model", [lambda model: model, nn.Sequential], ids=["unwrapped", "wrapped"])
def test_engine_and_plugins_follow_pretrained_cfg(name, options, expected, wrap_model):
    model = wrap_model(timm.create_model(name, num_classes=3, **options))
    engine = make_engine(model)
    engine.train(make_images(12), 1)
    assert engine.preprocessing == expected
    assert resolve_preprocessing(model, lambda: model, {}) == expected


def test_plugin_image_size_overrides_pretrained_cfg():
    def create_model(image_size=64):
        return timm.create_model("test_resnet")

    assert resolve_preprocessing(create_model(), create_model, {}) == Preprocessing(64, **TIMM_NORMALIZATION)
