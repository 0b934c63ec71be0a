"""Factories of the patch classifiers, which are the planner's candidate models."""

from dataclasses import replace
from typing import Literal

from visionkit.errors import OptionError
from visionkit.models.architectures.patch_classifier import PatchClassifier
from visionkit.models.backbones.feature_extractors import ConvFeatureExtractor, TransformerFeatureExtractor
from visionkit.models.backbones.pretrained import (
    DINOV2_PATCH_SIZE,
    MOBILENET_NAME,
    build_backbone,
    build_dinov2,
    build_mobilenet,
    resolve_preprocessing,
)
from visionkit.models.backbones.timm_source import TimmSource
from visionkit.models.heads import require_positive_integers
from visionkit.models.lora import add_lora
from visionkit.registry import register


@register("model", "dinov2_patches")
def create_dinov2_patch_classifier(
    num_classes: int,
    in_channels: int = 3,
    image_size: int = 224,
    image_width: int | None = None,
    size: Literal["small", "base"] = "small",
    scale: float = 0.75,
    units: int = 320,
    pretrained: bool = True,
    freeze: bool | int = True,
    lora_rank: int = 0,
    drop_path_rate: float = 0.0,
    auxiliary: bool = True,
    layout_size: int = 0,
) -> PatchClassifier:
    """Create a patch classifier on DINOv2 tokens from three depths and MobileNetV3 features.

    Args:
        image_width: The width of a non-square input; `image_size` is then its height.
        size: The DINOv2 variant.
        scale: The factor by which the input is resized for DINOv2, which dominates the compute cost.
        units: The number of learned patch detectors, each max-pooled over all patches.
        lora_rank: The rank of DINOv2's LoRA updates, which are trained instead of its weights; 0 for none.
        drop_path_rate: The stochastic depth rate of DINOv2's last block.
        auxiliary: Whether to include MobileNetV3's features.
        layout_size: The number of regions along each axis whose mean patches are features too, for classes
            that depend on where something is; 0 for none.
    """
    if size not in ("small", "base") or not 0 < scale <= 4:
        raise OptionError(
            f"`size` must be 'small' or 'base', and `scale` > 0 and <= 4; got {size!r} and {scale}."
        )
    require_positive_integers(num_classes=[num_classes], units=[units])
    if not 0 <= drop_path_rate < 1:
        raise OptionError(f"`drop_path_rate` must be >= 0 and < 1; got {drop_path_rate}.")
    if layout_size < 0:
        raise OptionError(f"`layout_size` must be >= 0; got {layout_size}.")
    dino_options = {"drop_path_rate": drop_path_rate} if drop_path_rate else {}
    dino_source = TimmSource(f"vit_{size}_patch14_dinov2.lvd142m", **dino_options)
    mobilenet_source = TimmSource(MOBILENET_NAME)
    preprocessing = replace(resolve_preprocessing(dino_source, in_channels, image_size), width=image_width)
    transformer, grid_shape = build_dinov2(dino_source, preprocessing, scale, pretrained)
    add_lora(transformer, lora_rank)
    auxiliary_backbone = None
    if auxiliary:
        state_dict = mobilenet_source.download_weights() if pretrained else None
        auxiliary_backbone = build_backbone(mobilenet_source, preprocessing, state_dict)
    extractor = TransformerFeatureExtractor(transformer, grid_shape, DINOV2_PATCH_SIZE)
    model = PatchClassifier(
        extractor, auxiliary_backbone, units, num_classes, preprocessing, pretrained, layout_size
    )
    sources = [dino_source, mobilenet_source] if auxiliary else [dino_source]
    model.licences = {source.name: source.licence for source in sources}
    return model.freeze(freeze)


@register("model", "mobilenet_patches")
def create_mobilenet_patch_classifier(
    num_classes: int,
    in_channels: int = 3,
    image_size: int = 224,
    image_width: int | None = None,
    units: int = 320,
    pretrained: bool = True,
    freeze: bool | int = True,
) -> PatchClassifier:
    """Create a patch classifier on MobileNetV3, with a low compute cost that suits very large inputs.

    Args:
        image_width: The width of a non-square input; `image_size` is then its height.
        units: The number of learned patch detectors, each max-pooled over all patches.
    """
    require_positive_integers(num_classes=[num_classes], units=[units])
    network, preprocessing, licences = build_mobilenet(in_channels, image_size, image_width, pretrained)
    extractor = ConvFeatureExtractor(network, *preprocessing.shape[:2])
    model = PatchClassifier(extractor, None, units, num_classes, preprocessing, pretrained)
    model.licences = licences
    return model.freeze(freeze)
