"""A compact CNN for images that are too small for pretrained models."""

from torch import nn

from visionkit.models.builder import build_untrained_classifier, create_unit_preprocessing
from visionkit.models.classifier import Classifier
from visionkit.models.heads import HeadConfig, HeadKind, HiddenWidths, require_positive_integers
from visionkit.registry import register

_MIN_POOLING_SIZE = 6


@register("model", "compact_convnet")
def create_compact_convnet(
    num_classes: int,
    in_channels: int = 3,
    image_size: int = 32,
    width: int = 16,
    depth: int = 1,
    freeze: bool | int = False,
    head: HeadKind = "linear",
    hidden: HiddenWidths = None,
    dropout: float = 0.0,
    first_width: int | None = None,
) -> Classifier:
    """Create a small CNN with batch norm that trains quickly from scratch on images of up to 64 px.

    Args:
        width: The base channel count; the stages have 1, 4 and 8 times `width` channels. The first is
            narrow because full-resolution feature maps are the most expensive.
        depth: The number of convolutions in each stage after the first.
        first_width: The channel count of the first stage. Defaults to `width`.
    """
    preprocessing = create_unit_preprocessing(image_size, in_channels)
    widths = (width if first_width is None else first_width, 4 * width, 8 * width)
    require_positive_integers(width=[width], depth=[depth], first_width=[widths[0]])
    stages: list[nn.Module] = []
    map_size = image_size
    channels = in_channels
    while len(stages) < 3 or map_size >= _MIN_POOLING_SIZE:
        out_channels = widths[min(len(stages), 2)]
        use_pooling = map_size >= _MIN_POOLING_SIZE
        layers: list[nn.Module] = []
        for _ in range(depth - 1 if stages else 0):
            layers += _create_conv_block(channels, out_channels)
            channels = out_channels
        layers += _create_conv_block(channels, out_channels, use_pooling=use_pooling)
        stages.append(nn.Sequential(*layers))
        map_size = map_size // 2 if use_pooling else map_size
        channels = out_channels
    feature_width = 16 * width
    dense_block = nn.Sequential(
        nn.Linear(channels * map_size**2, feature_width, bias=False), nn.BatchNorm1d(feature_width), nn.ReLU()
    )
    pooling = {"flatten": nn.Flatten(), "dense": dense_block}
    head_config = HeadConfig(num_classes, head, hidden, dropout)
    return build_untrained_classifier(stages, pooling, feature_width, head_config, preprocessing, freeze)


def _create_conv_block(in_channels: int, out_channels: int, *, use_pooling: bool = False) -> list[nn.Module]:
    # Pooling before batch norm reduces the batch norm's input size by a factor of 4.
    pooling = [nn.MaxPool2d(2)] if use_pooling else []
    convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
    return [convolution, *pooling, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]
