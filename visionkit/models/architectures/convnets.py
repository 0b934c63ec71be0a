"""Sequential CNNs of convolution, ReLU and pooling layers."""

import itertools
from typing import cast

from torch import Tensor, nn

from visionkit import shapes
from visionkit.images import Preprocessing
from visionkit.models.builder import build_untrained_classifier, create_unit_preprocessing
from visionkit.models.classifier import Classifier
from visionkit.models.heads import HeadConfig, HeadKind, HiddenWidths
from visionkit.models.layers import list_sliding_windows
from visionkit.registry import register


@register("model", "simple_convnet")
def create_simple_convnet(
    num_classes: int,
    in_channels: int = 3,
    image_size: int = 28,
    freeze: bool | int = False,
    head: HeadKind = "mlp",
    hidden: HiddenWidths = None,
    dropout: float = 0.0,
) -> Classifier:
    """Create a CNN with two convolutions and three linear layers, for small images."""
    preprocessing = create_unit_preprocessing(image_size, in_channels)
    stages = [
        nn.Sequential(nn.Conv2d(in_channels, 16, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2)),
        nn.Sequential(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.AvgPool2d(2)),
    ]
    head_config = HeadConfig(num_classes, head, hidden, dropout, (256, 128))
    return _build_flatten_classifier(stages, head_config, preprocessing, freeze)


@register("model", "deep_convnet")
def create_deep_convnet(
    num_classes: int,
    in_channels: int = 3,
    image_size: int = 224,
    freeze: bool | int = False,
    head: HeadKind = "mlp",
    hidden: HiddenWidths = None,
    dropout: float = 0.2,
) -> Classifier:
    """Create a CNN with five unpadded convolutions, max pooling and two linear layers."""
    preprocessing = create_unit_preprocessing(image_size, in_channels)
    stages = [
        nn.Sequential(nn.Conv2d(in_width, out_width, 3), nn.ReLU(), nn.MaxPool2d(2))
        for in_width, out_width in itertools.pairwise((in_channels, 32, 64, 64, 128, 128))
    ]
    head_config = HeadConfig(num_classes, head, hidden, dropout, (512,))
    model = _build_flatten_classifier(stages, head_config, preprocessing, freeze)
    # Use Xavier initialization (Keras's default). With torch's default, activations vanish at this depth.
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(cast(Tensor, layer.bias))
    return model


def _build_flatten_classifier(
    stages: list[nn.Sequential], head: HeadConfig, preprocessing: Preprocessing, freeze: bool | int
) -> Classifier:
    map_size = shapes.output_size(preprocessing.size, list_sliding_windows(nn.Sequential(*stages)))
    width = cast(nn.Conv2d, stages[-1][0]).out_channels * map_size**2
    return build_untrained_classifier(stages, {"flatten": nn.Flatten()}, width, head, preprocessing, freeze)
