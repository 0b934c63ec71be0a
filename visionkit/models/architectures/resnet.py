"""A ResNet implemented with torch layers."""

from torch import Tensor, nn

from visionkit.errors import OptionError
from visionkit.models.builder import build_untrained_classifier, create_unit_preprocessing
from visionkit.models.classifier import Classifier
from visionkit.models.heads import HeadConfig, HeadKind, HiddenWidths, require_positive_integers
from visionkit.registry import register


class ResidualBlock(nn.Module):
    """Two 3x3 convolutions with a residual connection."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 3, stride, padding=1),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
            nn.Conv2d(out_channels, out_channels, 3, padding=1),
            nn.BatchNorm2d(out_channels),
        )
        is_same_shape = stride == 1 and in_channels == out_channels
        self.shortcut = nn.Identity() if is_same_shape else nn.Conv2d(in_channels, out_channels, 1, stride)
        self.activation = nn.ReLU(inplace=True)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.activation(self.branch(inputs) + self.shortcut(inputs))


def create_stem(in_channels: int, width: int) -> nn.Sequential:
    """Create the input stem of ResNet and DenseNet, which downsamples by a factor of 4."""
    return nn.Sequential(
        nn.Conv2d(in_channels, width, 7, stride=2, padding=3),
        nn.BatchNorm2d(width),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, stride=2, padding=1),
    )


@register("model", "resnet18_custom")
def create_resnet18_custom(
    num_classes: int,
    in_channels: int = 3,
    image_size: int = 224,
    blocks: int | list[int] = 2,
    widths: list[int] | None = None,
    freeze: bool | int = False,
    head: HeadKind = "linear",
    hidden: HiddenWidths = None,
    dropout: float = 0.0,
) -> Classifier:
    """Create an untrained ResNet-18 with configurable depth and widths.

    Args:
        blocks: The number of residual blocks per stage: one integer for all stages, or one for each.
        widths: The channel count of each stage; 64, 128, 256 and 512 by default.
    """
    preprocessing = create_unit_preprocessing(image_size, in_channels)
    widths = [64, 128, 256, 512] if widths is None else widths
    block_counts = [blocks] * len(widths) if isinstance(blocks, int) else blocks
    if not widths or len(block_counts) != len(widths):
        raise OptionError(f"`blocks` and `widths` need one value per stage; got {blocks} and {widths}.")
    require_positive_integers(blocks=block_counts, widths=widths)
    stages = [create_stem(in_channels, widths[0])]
    for i, (block_count, width) in enumerate(zip(block_counts, widths, strict=True)):
        first_block = ResidualBlock(widths[i - 1], width, stride=2) if i else ResidualBlock(width, width)
        stages.append(
            nn.Sequential(first_block, *(ResidualBlock(width, width) for _ in range(block_count - 1)))
        )
    pooling = {"global_pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten()}
    head_config = HeadConfig(num_classes, head, hidden, dropout)
    return build_untrained_classifier(stages, pooling, widths[-1], head_config, preprocessing, freeze)
