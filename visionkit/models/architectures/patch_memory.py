"""An anomaly detector that compares each patch of an image with a fixed-size memory of normal patches."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from visionkit.errors import OptionError
from visionkit.images import Preprocessing
from visionkit.models.backbones.feature_extractors import TransformerFeatureExtractor
from visionkit.models.backbones.pretrained import (
    DINOV2_PATCH_SIZE,
    build_dinov2,
    build_mobilenet,
    resolve_preprocessing,
)
from visionkit.models.backbones.timm_source import TimmSource
from visionkit.models.classifier import Classifier
from visionkit.models.heads import require_positive_integers
from visionkit.models.layers import cast_like_weights, use_eval_mode
from visionkit.models.runtime.inference import ReducedPrecisionModule
from visionkit.registry import register

_DINOV2_NAME = "vit_small_patch14_dinov2.lvd142m"
_DINOV2_DEPTHS = (7, 9)
_MOBILENET_STRIDE = 16


class _DinoPatches(ReducedPrecisionModule):
    """The tokens of two DINOv2 blocks, as (batch_size, num_patches * width) patches."""

    top_patch_count = 4

    def __init__(self, transformer: nn.Module, grid_shape: tuple[int, int]) -> None:
        super().__init__()
        self.tokens = TransformerFeatureExtractor(transformer, grid_shape, DINOV2_PATCH_SIZE, _DINOV2_DEPTHS)
        self.grid_shape = grid_shape
        self.width = self.tokens.patch_width

    def forward(self, images: Tensor) -> Tensor:
        return self.tokens(images)[1].flatten(1).to(self._output_dtype)


class _MobileNetPatches(nn.Module):
    """The outputs of three MobileNetV3 stages, as (batch_size, num_patches * width) patches."""

    top_patch_count = 16

    def __init__(self, network: Any, preprocessing: Preprocessing) -> None:
        super().__init__()
        # With zero padding, the patches at the border would be the most unusual ones of most images.
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d) and layer.padding != (0, 0):
                layer.padding_mode = "replicate"
        self.stem = nn.Sequential(network.conv_stem, network.bn1, *network.blocks[:2])
        self.stages = nn.ModuleList(network.blocks[2:5])
        self.grid_shape = tuple(math.ceil(length / _MOBILENET_STRIDE) for length in preprocessing.shape[:2])
        self.width = sum(stage[-1].bn3.num_features for stage in network.blocks[2:5])

    def forward(self, images: Tensor) -> Tensor:
        feature_maps = [self.stem(images)]
        for stage in self.stages:
            feature_maps.append(stage(feature_maps[-1]))
        feature_maps[1] = functional.avg_pool2d(feature_maps[1], 2, ceil_mode=True)
        return torch.cat(feature_maps[1:], dim=1).permute(0, 2, 3, 1).flatten(1)


def compare_with_prototypes(patches: Tensor, prototypes: Tensor) -> Tensor:
    """Map (..., width) `patches` to (..., num_prototypes) squared distances, less their own squared norm."""
    return prototypes.square().sum(1) - 2 * (patches @ prototypes.T)


class PatchMemory(nn.Module):
    """Prototypes of normal patches, relative to the mean patch, which limits the rounding error.

    The score is the mean of the `top_patch_count` largest distances, which is less noisy than the maximum.
    """

    mean: Tensor
    prototypes: Tensor

    def __init__(self, width: int, size: int, top_patch_count: int) -> None:
        super().__init__()
        self.top_patch_count = top_patch_count
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("prototypes", torch.zeros(size, width))

    def compute_distances(self, patches: Tensor) -> Tensor:
        """Map (batch_size, num_patches, width) to the (batch_size, num_patches) distances from the memory."""
        patches = patches - self.mean
        offsets = compare_with_prototypes(patches, self.prototypes).amin(2)
        return (patches.square().sum(2) + offsets).clamp(min=0).sqrt()

    def forward(self, patch_values: Tensor) -> Tensor:
        """Map (batch_size, num_patches * width) to (batch_size, 1 + width): the score and the mean patch."""
        patches = patch_values.unflatten(1, (-1, len(self.mean)))
        distances = self.compute_distances(patches)
        scores = distances.topk(min(self.top_patch_count, distances.shape[1])).values.mean(1, keepdim=True)
        return torch.cat([scores, patches.mean(1)], dim=1)


class PatchMemoryDetector(Classifier):
    """A frozen patch extractor and a `PatchMemory`. The head divides the score by the threshold."""

    def __init__(
        self,
        extractor: Any,
        memory_size: int,
        num_classes: int,
        preprocessing: Preprocessing,
        pretrained: bool,
    ) -> None:
        memory = PatchMemory(extractor.width, memory_size, extractor.top_patch_count)
        super().__init__(
            nn.Sequential(OrderedDict(extractor=extractor, memory=memory)),
            nn.Sequential(nn.Linear(1 + extractor.width, num_classes)),
            stages=[[extractor], [memory]],
            preprocessing=preprocessing,
            pretrained=pretrained,
        )

    @property
    def branches(self) -> list[nn.Module]:
        return [self.backbone.get_submodule("extractor")]

    @property
    def memory(self) -> PatchMemory:
        return self.backbone.get_submodule("memory")  # type: ignore[return-value]

    def compute_pooled_features(self, branch_outputs: Sequence[Tensor]) -> Tensor:
        return self.memory(branch_outputs[0])

    def select_embedding(self, features: Tensor) -> Tensor:
        return features[:, 1:]

    @torch.no_grad()
    def set_threshold(self, threshold: float) -> None:
        """Make the two logits 1 and `score / threshold`."""
        weight, bias = (parameter.zero_() for parameter in self.head[-1].parameters())
        weight[1, 0] = 1 / threshold
        bias[0] = 1

    @torch.no_grad()
    def compute_patch_attribution(
        self, images: Tensor, classes: Tensor | None, is_multiclass: bool = True
    ) -> Tensor:
        """Return the (batch_size, 1, *grid_shape) distances above each image's median, for any class."""
        extractor: Any = self.branches[0]
        with use_eval_mode(self):
            patches = extractor(cast_like_weights(images, self)).unflatten(1, (-1, extractor.width))
            distances = self.memory.compute_distances(patches)
        # Squaring suppresses the background.
        excess = (distances - distances.median(1, keepdim=True).values).relu().square()
        return excess.unflatten(1, (1, *extractor.grid_shape))


@register("model", "patch_memory")
def create_patch_memory(
    num_classes: int,
    in_channels: int = 3,
    image_size: int = 224,
    image_width: int | None = None,
    network: Literal["dinov2", "mobilenet"] = "dinov2",
    memory_size: int = 256,
    pretrained: bool = True,
) -> PatchMemoryDetector:
    """Create the model of the anomaly task, which compares patches with a memory of normal ones.

    Args:
        image_width: The width of a non-square input; `image_size` is then its height.
        network: The patch extractor: DINOv2-Small, or the smaller and less accurate MobileNetV3.
        memory_size: The number of prototypes of normal patches.
    """
    require_positive_integers(num_classes=[num_classes], memory_size=[memory_size])
    extractor: nn.Module
    if network == "mobilenet":
        mobilenet, preprocessing, licences = build_mobilenet(in_channels, image_size, image_width, pretrained)
        extractor = _MobileNetPatches(mobilenet, preprocessing)
    elif network == "dinov2":
        source = TimmSource(_DINOV2_NAME)
        preprocessing = replace(resolve_preprocessing(source, in_channels, image_size), width=image_width)
        extractor = _DinoPatches(*build_dinov2(source, preprocessing, 1.0, pretrained))
        licences = {source.name: source.licence}
    else:
        raise OptionError(f"`network` must be 'dinov2' or 'mobilenet'; got {network!r}.")
    model = PatchMemoryDetector(extractor, memory_size, num_classes, preprocessing, pretrained)
    model.licences = licences
    return model
