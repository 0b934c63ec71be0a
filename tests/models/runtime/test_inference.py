import pytest
import torch
from torch import nn
from torch.testing import assert_close

from visionkit.models import for_inference


def count_batch_norms(model):
    return sum(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3", "resnet18_custom", "torchvision/resnet18"])
def test_for_inference_folds_batch_norms_in_copy(make_small_model, name):
    model, _ = make_small_model(name)
    original_count = count_batch_norms(model.train())
    optimized = for_inference(model)
    assert count_batch_norms(optimized) == (name == "torchvision/resnet18")
    assert not any(layer.training for layer in optimized.modules())
    assert all(
        weight.is_contiguous(memory_format=torch.channels_last)
        for weight in optimized.parameters()
        if weight.ndim == 4
    )
    assert model.training
    assert count_batch_norms(model) == original_count


def test_for_inference_preserves_outputs_of_shared_convolution():
    class SharedConvolutionModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1, self.bn1 = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)
            self.shared = nn.Sequential(self.conv1, self.bn1)

        def forward(self, images):
            feature_maps = self.conv1(images)
            return self.bn1(feature_maps) + feature_maps + self.shared(images)

    model = SharedConvolutionModel()
    images = torch.randn(4, 3, 5, 5)
    model(images + 3)
    assert_close(for_inference(model)(images), model.eval()(images))
