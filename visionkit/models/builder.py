"""Construction of a classifier from a backbone and a head, shared by the built-in factories."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import nn

from visionkit.errors import OptionError
from visionkit.images import Preprocessing
from visionkit.models.classifier import Classifier
from visionkit.models.heads import HeadConfig, create_separable_convolution, require_positive_integers
from visionkit.models.layers import is_sequential, run_dummy_input

# Names of the layer that reduces a sequential backbone's feature maps to a vector.
_POOLING_LAYER_NAMES = ("global_pool", "flatten")


def build_classifier(
    backbone: nn.Module,
    stages: Sequence[Sequence[nn.Module]],
    feature_width: int,
    head: HeadConfig,
    preprocessing: Preprocessing,
    *,
    freeze: bool | int,
    pretrained: bool = False,
) -> Classifier:
    """Attach `head` to a backbone whose output has shape (batch_size, feature_width)."""
    is_separable = head.kind == "separable"
    if is_separable:
        backbone, stages = _insert_separable_stage(backbone, stages, preprocessing)
    model = Classifier(
        backbone,
        head.build_layers(feature_width),
        stages=stages,
        preprocessing=preprocessing,
        pretrained=pretrained,
        new_stages=int(is_separable),
    )
    return model.freeze(freeze)


def build_untrained_classifier(
    stages: Sequence[nn.Module],
    pooling: dict[str, nn.Module],
    feature_width: int,
    head: HeadConfig,
    preprocessing: Preprocessing,
    freeze: bool | int,
) -> Classifier:
    """Build a classifier from untrained `stages`, followed by the named `pooling` layers."""
    named_stages = {f"stage{number}": stage for number, stage in enumerate(stages, 1)}
    backbone = nn.Sequential(OrderedDict(named_stages | pooling))
    stage_groups = [[stage] for stage in stages]
    stage_groups[-1] += [layer for layer in pooling.values() if [*layer.parameters()]]
    return build_classifier(backbone, stage_groups, feature_width, head, preprocessing, freeze=freeze)


def create_unit_preprocessing(image_size: int, in_channels: int) -> Preprocessing:
    """Return preprocessing that scales pixels to [0, 1], for models without pretrained weights."""
    require_positive_integers(image_size=[image_size], in_channels=[in_channels])
    return Preprocessing(image_size, in_channels, mean=(0.0,), std=(1.0,))


def _insert_separable_stage(
    backbone: nn.Module, stages: Sequence[Sequence[nn.Module]], preprocessing: Preprocessing
) -> tuple[nn.Module, list[list[nn.Module]]]:
    layers = list(backbone.named_children()) if is_sequential(backbone) else []
    pool_index = next((index for index, (name, _) in enumerate(layers) if name in _POOLING_LAYER_NAMES), None)
    if pool_index is None:
        raise OptionError(
            'head="separable" requires a VGG, ResNet, DenseNet, MobileNet or EfficientNet from timm, or a '
            f'model trained from scratch; got {type(backbone).__name__}. Use head="mlp" with this backbone.'
        )
    trunk = nn.Sequential(OrderedDict(layers[:pool_index]))
    feature_maps = run_dummy_input(trunk, preprocessing.channels, preprocessing.size)
    layers.insert(pool_index, ("separable", create_separable_convolution(feature_maps.shape[1])))
    new_stage = [module for _, module in layers[pool_index:]]
    old_stages = [[module for module in stage if module not in new_stage] for stage in stages]
    return nn.Sequential(OrderedDict(layers)), [*old_stages, new_stage]
