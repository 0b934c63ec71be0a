"""Factories of pretrained models: all timm and torchvision classifiers, and aliases for common ones."""

import bisect
import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import Any

from torch import nn

from visionkit.errors import ModelError, OptionError, UnknownNameError
from visionkit.images import Preprocessing
from visionkit.models.backbones.stages import find_stages
from visionkit.models.backbones.timm_source import TimmSource
from visionkit.models.backbones.torchvision_source import TorchvisionSource
from visionkit.models.backbones.weights import NanInitMode, StateDict, load_module_state, read_weights
from visionkit.models.builder import build_classifier
from visionkit.models.classifier import Classifier
from visionkit.models.heads import HeadConfig, HeadKind, HiddenWidths, require_positive_integers
from visionkit.models.layers import run_dummy_input
from visionkit.models.lora import add_lora, merge_lora_state
from visionkit.registry import register

ClassifierFactory = Callable[..., Classifier]
BackboneSource = TimmSource | TorchvisionSource

MOBILENET_NAME = "mobilenetv3_large_100.ra_in1k"
DINOV2_PATCH_SIZE = 14
_FALLBACK_IMAGE_SIZE = 224
_MAX_DEFAULT_IMAGE_SIZE = 384
# The exception types that timm and torchvision raise for an invalid image size or weights file.
_LIBRARY_ERRORS = (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError)


def _register_library(prefix: str, source_type: type[BackboneSource], description: str) -> ClassifierFactory:
    def create_model(
        name: str,
        /,
        num_classes: int,
        in_channels: int = 3,
        image_size: int | None = None,
        pretrained: bool = True,
        weights: str | None = None,
        freeze: bool | int = False,
        head: HeadKind = "linear",
        hidden: HiddenWidths = None,
        dropout: float = 0.0,
        lora_rank: int = 0,
        **library_options: Any,
    ) -> Classifier:
        if dropout and "drop_rate" in library_options:
            raise OptionError(
                f"`drop_rate` is timm's name for `dropout`; got {library_options['drop_rate']} and "
                f"{dropout}. Pass only one of them."
            )
        # Pass `drop_rate` to `HeadConfig`, because timm's head, which would apply it, is replaced.
        head_config = HeadConfig(num_classes, head, hidden, library_options.pop("drop_rate", dropout))
        source = source_type(name, **library_options)
        preprocessing = resolve_preprocessing(source, in_channels, image_size)
        if weights is not None:
            state_dict: StateDict | None = read_weights(weights)
        else:
            state_dict = source.download_weights() if pretrained else None
        try:
            backbone, width = build_backbone(source, preprocessing, state_dict)
        except _LIBRARY_ERRORS as error:
            _validate_image_size(source, preprocessing)
            if state_dict is None:
                raise
            raise ModelError(
                f"The weights {weights or 'that were downloaded'} do not match {prefix}{name}: "
                f"{' '.join(str(error).split())[:200]}... Use the architecture they were trained with."
            ) from error
        add_lora(backbone, lora_rank)
        stages = find_stages(backbone)
        model = build_classifier(
            backbone, stages, width, head_config, preprocessing, freeze=freeze, pretrained=bool(state_dict)
        )
        model.licences = {} if weights else {source.name: source.licence}
        if isinstance(source, TimmSource):
            model.timm_arguments = source.get_model_arguments(in_channels, preprocessing.size)
        return model

    def has_model(name: str) -> bool:
        with contextlib.suppress(UnknownNameError):
            return bool(source_type(name))
        return False

    create_model.__doc__ = description
    vars(create_model).update(
        knows=has_model, further_options=lambda name: source_type(name).list_option_names()
    )
    return register("model", prefix)(create_model)


def resolve_preprocessing(source: BackboneSource, channels: int, image_size: int | None) -> Preprocessing:
    if image_size is None:
        is_too_large = source.image_size > _MAX_DEFAULT_IMAGE_SIZE
        image_size = _FALLBACK_IMAGE_SIZE if is_too_large else source.image_size
    require_positive_integers(in_channels=[channels], image_size=[image_size])
    if channels == len(source.mean):
        return Preprocessing(image_size, channels, source.mean, source.std)
    return Preprocessing(image_size, channels, (fmean(source.mean),), (fmean(source.std),))


def build_backbone(
    source: BackboneSource, preprocessing: Preprocessing, state_dict: StateDict | None
) -> tuple[nn.Module, int]:
    """Return the backbone and its feature width, measured because libraries do not report it reliably."""
    channels = preprocessing.channels
    size = preprocessing.shape[:2] if preprocessing.width else preprocessing.size
    backbone_weights = _extract_backbone_weights(state_dict or {})
    with contextlib.nullcontext() if state_dict is None else NanInitMode():
        backbone = source.create_backbone(channels, size, None if backbone_weights else state_dict)
    if backbone_weights:
        load_module_state(backbone, backbone_weights)
    if state_dict is not None and (missing_keys := _find_uninitialized_parameters(backbone)):
        raise ValueError(f"missing weights for {', '.join(missing_keys)}")
    return backbone, run_dummy_input(backbone, channels, preprocessing.size, preprocessing.width).shape[1]


def build_mobilenet(
    in_channels: int, image_size: int, image_width: int | None, pretrained: bool
) -> tuple[nn.Module, Preprocessing, dict[str, str]]:
    """Return MobileNetV3's backbone, its preprocessing, and its license by model name."""
    source = TimmSource(MOBILENET_NAME)
    preprocessing = replace(resolve_preprocessing(source, in_channels, image_size), width=image_width)
    # A 32 px input speeds up the dummy forward pass in `build_backbone`; MobileNet accepts any input size.
    dummy_preprocessing = resolve_preprocessing(source, in_channels, 32)
    state_dict = source.download_weights() if pretrained else None
    network, _ = build_backbone(source, dummy_preprocessing, state_dict)
    return network, preprocessing, {source.name: source.licence}


def build_dinov2(
    source: TimmSource, preprocessing: Preprocessing, scale: float, pretrained: bool
) -> tuple[nn.Module, tuple[int, int]]:
    """Return the transformer for the input resized by `scale`, and its number of patch rows and columns."""
    rows, columns = (max(1, round(length * scale / DINOV2_PATCH_SIZE)) for length in preprocessing.shape[:2])
    preprocessing = replace(
        preprocessing, size=rows * DINOV2_PATCH_SIZE, width=columns * DINOV2_PATCH_SIZE, crop_from=None
    )
    state_dict = source.download_weights() if pretrained else None
    return build_backbone(source, preprocessing, state_dict)[0], (rows, columns)


def _extract_backbone_weights(state_dict: StateDict) -> StateDict:
    """Return the backbone weights in `state_dict`, or {} if it is not the state dict of a `Classifier`."""
    if not all(name.startswith(("backbone.", "head.")) for name in state_dict):
        return {}
    backbone_keys = (name for name in state_dict if not name.startswith(("head.", "backbone.separable.")))
    return merge_lora_state({name.removeprefix("backbone."): state_dict[name] for name in backbone_keys})


def _find_uninitialized_parameters(module: nn.Module) -> list[str]:
    """Return the names of the parameters that still have the NaN values of `NanInitMode`."""
    return [name for name, weight in module.named_parameters() if weight.detach().flatten()[:1].isnan().any()]


def _validate_image_size(source: BackboneSource, preprocessing: Preprocessing) -> None:
    """Raise `OptionError`, naming a valid size, if the backbone fails at `preprocessing.size`."""

    def is_valid_size(size: int) -> bool:
        try:
            with NanInitMode():
                backbone = source.create_backbone(preprocessing.channels, size, None)
            run_dummy_input(backbone, preprocessing.channels, size)
        except _LIBRARY_ERRORS:
            return False
        return True

    size = preprocessing.size
    native_size = source.image_size
    if is_valid_size(size) or not is_valid_size(native_size):
        return
    min_size = bisect.bisect_left(range(native_size), True, lo=min(size + 1, native_size), key=is_valid_size)
    if size < min_size and is_valid_size(min_size + 1):
        raise OptionError(f"`image_size` must be >= {min_size} for {source.name}; got {size}.")
    # Patch-based and window-based models may require a multiple of their patch size.
    candidate_sizes = (
        length for length in range(size + 1, native_size) if length % 14 == 0 or length % 16 == 0
    )
    valid_size = next(filter(is_valid_size, candidate_sizes), native_size)
    raise OptionError(f"{source.name} does not support image_size={size}. Use image_size={valid_size}.")


create_timm_model = _register_library(
    "timm/", TimmSource, "Any timm model, such as timm/efficientnet_b0.ra_in1k."
)
create_torchvision_model = _register_library(
    "torchvision/", TorchvisionSource, "Any torchvision classifier, such as torchvision/convnext_tiny."
)


def _register_alias(name: str, timm_name: str, description: str) -> ClassifierFactory:
    factory = functools.partial(create_timm_model, timm_name)
    vars(factory).update(__module__=__name__, __name__=name, __qualname__=name, __doc__=description)
    return register("model", name)(factory)


resnet18 = _register_alias("resnet18", "resnet18.tv_in1k", "ResNet-18 with torchvision's ImageNet weights.")
resnet50 = _register_alias("resnet50", "resnet50.tv_in1k", "ResNet-50 with torchvision's ImageNet weights.")
vgg16 = _register_alias(
    "vgg16", "vgg16.tv_in1k", "VGG-16's convolutions with torchvision's ImageNet weights."
)
densenet201 = _register_alias(
    "densenet201", "densenet201.tv_in1k", "DenseNet-201 with torchvision's ImageNet weights."
)
mobilenet_v3 = _register_alias(
    "mobilenet_v3", MOBILENET_NAME, "MobileNetV3-Large with ImageNet weights, fast on a CPU."
)
