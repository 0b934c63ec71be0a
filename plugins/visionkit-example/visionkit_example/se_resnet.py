"""An example model: a small residual network with squeeze-and-excitation blocks."""

from torch import Tensor, nn
from visionkit.errors import OptionError
from visionkit.images import Preprocessing
from visionkit.models import Classifier


def se_resnet(num_classes: int, in_channels: int = 3, image_size: int = 28, width: int = 16) -> Classifier:
    """Build a ResNet of three squeeze-and-excitation blocks, for images of 28 to 64 px.

    Args:
        width: The number of channels in the first block. Each subsequent block doubles it.
    """
    if width < 4:
        raise OptionError(f"`width` must be >= 4; got {width}.")
    stages = [
        nn.Sequential(_build_conv_bn(in_channels, width), nn.ReLU()),
        _SqueezeExcitationBlock(width, width, stride=1),
        _SqueezeExcitationBlock(width, 2 * width, stride=2),
        _SqueezeExcitationBlock(2 * width, 4 * width, stride=2),
    ]
    # Any nn.Module can be trained. A Classifier also supports freezing, heatmaps and replacing the head.
    return Classifier(
        backbone=nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        head=nn.Sequential(nn.Linear(4 * width, num_classes)),
        stages=[[stage] for stage in stages],
        preprocessing=Preprocessing(size=image_size, channels=in_channels, mean=(0.5,), std=(0.5,)),
    )


class _SqueezeExcitationBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _build_conv_bn(in_channels, out_channels, stride),
            nn.ReLU(),
            _build_conv_bn(out_channels, out_channels),
        )
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(out_channels, out_channels // 4, 1),
            nn.ReLU(),
            nn.Conv2d(out_channels // 4, out_channels, 1),
            nn.Sigmoid(),
        )
        self.shortcut = (
            nn.Identity()
            if in_channels == out_channels
            else _build_conv_bn(in_channels, out_channels, stride, kernel_size=1)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        residual = self.body(inputs)
        return (self.shortcut(inputs) + residual * self.gate(residual)).relu()


def _build_conv_bn(
    in_channels: int, out_channels: int, stride: int = 1, kernel_size: int = 3
) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels))
