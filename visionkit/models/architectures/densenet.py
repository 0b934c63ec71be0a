"""A DenseNet implemented with torch layers."""

import torch
from torch import Tensor, nn

from visionkit.models.architectures.resnet import create_stem
from visionkit.models.builder import build_untrained_classifier, create_unit_preprocessing
from visionkit.models.classifier import Classifier
from visionkit.models.heads import HeadConfig, HeadKind, HiddenWidths
from visionkit.registry import register

_STEM_WIDTH = 256
_BLOCK_COUNT = 4
_LAYERS_PER_BLOCK = 4
_GROWTH_RATE = 32
_NEGATIVE_SLOPE = 0.1


class DenseLayer(nn.Module):
    """A layer that concatenates `_GROWTH_RATE` new channels to its input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = _add_preactivation(nn.Conv2d(width, _GROWTH_RATE, 3, padding=1))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat([inputs, self.branch(inputs)], dim=1)


@register("model", "densenet_custom")
def create_densenet_custom(
    num_classes: int,
    in_channels: int = 3,
    image_size: int = 224,
    freeze: bool | int = False,
    head: HeadKind = "mlp",
    hidden: HiddenWidths = None,
    dropout: float = 0.0,
) -> Classifier:
    """Create a small DenseNet with four blocks of four layers and a growth rate of 32."""
    preprocessing = create_unit_preprocessing(image_size, in_channels)
    width = _STEM_WIDTH
    stages = [create_stem(in_channels, width)]
    for block_number in range(1, _BLOCK_COUNT + 1):
        stage = nn.Sequential()
        for _ in range(_LAYERS_PER_BLOCK):
            stage.append(DenseLayer(width))
            width += _GROWTH_RATE
        if block_number < _BLOCK_COUNT:
            # `ceil_mode` emulates "same" padding: an odd-sized input retains its last row and column.
            transition = _add_preactivation(nn.Conv2d(width, width // 2, 1))
            stage.extend([transition, nn.AvgPool2d(2, ceil_mode=True)])
            width //= 2
        else:
            stage.append(nn.BatchNorm2d(width))
        stages.append(stage)
    activation = nn.LeakyReLU(_NEGATIVE_SLOPE)
    pooling = {"global_pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "leak": activation}
    head_config = HeadConfig(num_classes, head, hidden, dropout, (128,), _NEGATIVE_SLOPE)
    return build_untrained_classifier(stages, pooling, width, head_config, preprocessing, freeze)


def _add_preactivation(convolution: nn.Conv2d) -> nn.Sequential:
    return nn.Sequential(nn.BatchNorm2d(convolution.in_channels), nn.ReLU(inplace=True), convolution)
