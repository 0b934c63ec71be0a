"""A patch classifier on MobileNetV3's early stages, whose features are local and cheap to fine-tune."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from visionkit.images import Preprocessing
from visionkit.models.architectures.patch_units import PatchUnits
from visionkit.models.backbones.pretrained import build_mobilenet
from visionkit.models.classifier import Classifier
from visionkit.models.heads import require_positive_integers
from visionkit.models.runtime.inference import ReducedPrecisionModule
from visionkit.registry import register

_STRIDE = 16
_MAX_GRID_SIZE = 20
_DROPOUT_RATE = 0.3


class _PatchStage(ReducedPrecisionModule):
    """A stage that concatenates its input and output maps, as (batch_size, num_patches * width) patches."""

    def __init__(self, blocks: nn.Module, pool_size: int) -> None:
        super().__init__()
        self.blocks = blocks
        self._pool_size = pool_size

    def forward(self, inputs: Tensor) -> Tensor:
        feature_maps = torch.cat([inputs, self.blocks(inputs)], dim=1)
        if self._pool_size > 1:
            feature_maps = functional.max_pool2d(feature_maps, self._pool_size, ceil_mode=True)
        return feature_maps.permute(0, 2, 3, 1).flatten(1).to(self._output_dtype)


class ShallowMobileNet(Classifier):
    """The first five of MobileNetV3's seven stages, followed by patch units and a linear head."""

    def __init__(
        self, network: Any, units: int, num_classes: int, preprocessing: Preprocessing, pretrained: bool
    ) -> None:
        grid_shape = [math.ceil(length / _STRIDE) for length in preprocessing.shape[:2]]
        pool_size = math.ceil(math.sqrt(math.prod(grid_shape)) / _MAX_GRID_SIZE)
        stem = nn.Sequential(network.conv_stem, network.bn1, network.blocks[0])
        trunk = nn.Sequential(stem, *network.blocks[1:4], _PatchStage(network.blocks[4], pool_size))
        patch_units = PatchUnits(
            math.prod(math.ceil(length / pool_size) for length in grid_shape),
            sum(stage[-1].bn3.num_features for stage in network.blocks[3:5]),
            units,
            mean_pooling=True,
            standardize=True,
        )
        super().__init__(
            nn.Sequential(OrderedDict(trunk=trunk, units=patch_units)),
            nn.Sequential(nn.Dropout(_DROPOUT_RATE), nn.Linear(patch_units.output_width, num_classes)),
            stages=[[module] for module in (*trunk, patch_units)],
            preprocessing=preprocessing,
            pretrained=pretrained,
            new_stages=1,
        )

    @property
    def branches(self) -> list[nn.Module]:
        return [self.backbone.get_submodule("trunk")]

    @property
    def units(self) -> nn.Module:
        return self.backbone.get_submodule("units")

    @property
    def feature_slices(self) -> list[slice]:
        return []

    @property
    def prunable_modules(self) -> list[nn.Module]:
        return [block for block in self.backbone.modules() if hasattr(block, "conv_pwl")]

    def compute_pooled_features(self, branch_outputs: Sequence[Tensor]) -> Tensor:
        return self.units(branch_outputs[0])


@register("model", "mobilenet_shallow")
def create_shallow_mobilenet(
    num_classes: int,
    in_channels: int = 3,
    image_size: int = 224,
    image_width: int | None = None,
    units: int = 320,
    pretrained: bool = True,
    freeze: bool | int = True,
) -> ShallowMobileNet:
    """Create a patch classifier on MobileNetV3's first five stages, for textures, counts and areas.

    Args:
        image_width: The width of a non-square input; `image_size` is then its height.
        units: The number of learned patch detectors, each max-pooled and mean-pooled over all patches.
    """
    require_positive_integers(num_classes=[num_classes], units=[units])
    network, preprocessing, licences = build_mobilenet(in_channels, image_size, image_width, pretrained)
    model = ShallowMobileNet(network, units, num_classes, preprocessing, pretrained)
    model.licences = licences
    return model.freeze(freeze)
