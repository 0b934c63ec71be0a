import pytest
import torch
from torch import nn

import visionkit
from visionkit.registry import get_registry

IMAGE_SIZES = {"deep_convnet": 128, "timm/test_vit": 48, "timm/swin_tiny_patch4_window7_224": 64}


@pytest.fixture
def make_small_model():
    """Return a factory that builds an untrained model at a small image size, and an input batch for it."""

    def make_model(name, **options):
        torch.manual_seed(0)
        parameter_names = get_registry("model").get_parameters(name)
        defaults = {"num_classes": 3, "pretrained": False, "image_size": IMAGE_SIZES.get(name, 40)}
        options = {key: value for key, value in defaults.items() if key in parameter_names} | options
        model = visionkit.build("model", name, **options)
        # Randomize the batch norms: at initialization they are the identity or zero, which would mask bugs.
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d) and not model.pretrained:
                nn.init.uniform_(layer.weight, 0.5, 1.0)
                nn.init.uniform_(layer.running_mean, -0.1, 0.1)
                nn.init.uniform_(layer.running_var, 0.8, 1.5)
        preprocessing = model.spec.preprocessing
        return model.eval(), torch.randn(2, preprocessing.channels, preprocessing.size, preprocessing.size)

    return make_model
