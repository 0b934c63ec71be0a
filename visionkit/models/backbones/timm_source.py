"""Backbones and weights from timm."""

import json
from collections import OrderedDict
from typing import Any

import timm
import torch
from timm.models import VGG, DenseNet, EfficientNet, MobileNetV3, ResNet, VisionTransformer
from timm.models.vision_transformer import global_pool_nlc
from torch import Tensor, nn

from visionkit.errors import ModelError, OptionError, UnknownNameError, format_suggestion
from visionkit.models.backbones.downloads import load_hub_weights, load_url_weights
from visionkit.models.backbones.weights import NanInitMode, StateDict, drop_prefixed_keys
from visionkit.registry.core import get_signature

# Each architecture's child modules in forward order, to build an `nn.Sequential` that supports `split_at`.
_SEQUENTIAL_LAYER_NAMES: dict[type, str] = {
    ResNet: "conv1 bn1 act1 maxpool layer1 layer2 layer3 layer4 global_pool",
    DenseNet: "features global_pool",
    EfficientNet: "conv_stem bn1 blocks conv_head bn2 global_pool",
    MobileNetV3: "conv_stem bn1 blocks global_pool conv_head norm_head act2 flatten",
}
# Constructor arguments of timm models that visionkit controls and that users cannot pass as options.
_RESERVED_ARGUMENTS = ("self", "num_classes", "in_chans", "img_size", "device", "dtype")


class TimmSource:
    """A timm architecture, with an optional pretrained tag, such as `resnet18.tv_in1k`.

    Args:
        options: Keyword arguments for the architecture's class, such as `drop_path_rate`.
    """

    def __init__(self, name: str, /, **options: Any) -> None:
        architecture, _, tag = name.partition(".")
        if not timm.is_model(architecture) or (tag and not _has_tag(name)):
            model_names = timm.list_models(include_tags=bool(tag))
            raise UnknownNameError(
                f"timm has no model named {name!r}.{format_suggestion(name, model_names)} "
                "timm.list_pretrained() lists the available models."
            )
        self.name = name
        self._config = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
        self.image_size: int = self._config.input_size[-1]
        self.mean: tuple[float, ...] = tuple(self._config.mean)
        self.std: tuple[float, ...] = tuple(self._config.std)
        self.licence: str = self._config.license or "not stated"
        self._options = options
        if options:
            self._validate_options()

    def list_option_names(self) -> list[str]:
        """Return the options that the architecture's class declares explicitly.

        Some classes silently accept any keyword, and the options of `timm.create_model` could open files.
        """
        model = self._create_uninitialized_model()
        classes = (base for base in type(model).__mro__ if base.__module__.startswith("timm."))
        parameters = (parameter for base in classes for parameter in get_signature(base).parameters.values())
        names = [parameter.name for parameter in parameters if parameter.default is not parameter.empty]
        if isinstance(model, EfficientNet | MobileNetV3):
            names += ["bn_momentum", "bn_eps"]  # options of timm's block builder
        return [name for name in dict.fromkeys(names) if name not in _RESERVED_ARGUMENTS]

    def _create_uninitialized_model(self, **options: Any) -> nn.Module:
        with torch.random.fork_rng(devices=[]), NanInitMode():
            return timm.create_model(self.name, num_classes=0, **options)

    def _validate_options(self) -> None:
        try:
            json.dumps(self._options)
        except TypeError:
            raise OptionError(
                "Model options are stored as JSON, so they must be numbers, strings or lists, such as "
                f"act_layer='gelu'; got {self._options}."
            ) from None
        if self._options.get("global_pool") == "":
            raise OptionError("`global_pool` must not be empty; got ''. The head requires pooled features.")
        try:
            self._create_uninitialized_model(**self._options)
        except Exception as error:  # the exception type depends on the architecture
            raise OptionError(f"timm cannot create {self.name} with {self._options}: {error!r}.") from error

    def download_weights(self) -> StateDict:
        config = self._config
        if config.hf_hub_id:
            return load_hub_weights(config.hf_hub_id, config.hf_hub_filename or "model.safetensors")
        if isinstance(config.url, str) and config.url:
            return load_url_weights(config.url)
        raise ModelError(f"timm has no weights for {self.name}. Pass weights=PATH or pretrained=False.")

    def get_model_arguments(self, in_channels: int, image_size: int | tuple[int, int]) -> dict[str, Any]:
        """Return the arguments of `timm.create_model` that determine the backbone's layers."""
        size_arguments = {"img_size": image_size} if self._config.fixed_input_size else {}
        return {"model_name": self.name, **self._options, "in_chans": in_channels, **size_arguments}

    def create_backbone(
        self, in_channels: int, image_size: int | tuple[int, int], state_dict: StateDict | None
    ) -> nn.Module:
        options = self.get_model_arguments(in_channels, image_size)
        is_vgg = timm.models.is_model_in_modules(self.name, ["vgg"])
        if is_vgg:
            # Reduce the two 4096-wide linear layers, which are discarded, to a width of 1.
            options |= {"mlp_ratio": 1 / 4096, "pretrained_strict": False}
        if state_dict is not None:
            heads = self._config.classifier or ()
            head_prefixes = [f"{name}." for name in ([heads] if isinstance(heads, str) else heads)]
            if is_vgg:
                head_prefixes += ["pre_logits.", "classifier."]
            state_dict = drop_prefixed_keys(state_dict, *head_prefixes)
            if not state_dict:  # timm would download weights for an empty state dict
                raise ValueError(
                    f"the file contains no backbone weights, only keys that start with {head_prefixes}"
                )
            options["pretrained"] = True
            options["pretrained_cfg_overlay"] = {"state_dict": state_dict, "custom_load": False}
        model: Any = timm.create_model(num_classes=0, **options)
        model.pretrained_cfg.pop("state_dict", None)
        return _rebuild_as_sequential(model)


class TokenEmbedding(nn.Module):
    """A vision transformer without its blocks, which maps images to (batch_size, num_tokens, width)."""

    def __init__(self, transformer: VisionTransformer) -> None:
        super().__init__()
        self.transformer = transformer

    def forward(self, images: Tensor) -> Tensor:
        return self.transformer.forward_features(images)


class TokenPooling(nn.Module):
    """A layer that pools tokens (batch_size, num_tokens, width) into features (batch_size, width)."""

    def __init__(self, pool_type: str, prefix_token_count: int, include_prefix: bool) -> None:
        super().__init__()
        self.pooling_arguments = (pool_type, prefix_token_count, include_prefix)

    def forward(self, tokens: Tensor) -> Tensor:
        return global_pool_nlc(tokens, *self.pooling_arguments)


def restore_timm_keys(state_dict: StateDict) -> dict[str, Tensor]:
    """Return the weights of a backbone from `create_backbone` under the keys of the original timm model."""
    return {key.removeprefix("embedding.transformer."): tensor for key, tensor in state_dict.items()}


def _has_tag(name: str) -> bool:
    try:
        return timm.get_pretrained_cfg(name) is not None
    except RuntimeError:
        return False


def _rebuild_as_sequential(model: Any) -> nn.Module:
    layers: dict[str, nn.Module]
    if type(model) in _SEQUENTIAL_LAYER_NAMES:
        layers = {name: getattr(model, name) for name in _SEQUENTIAL_LAYER_NAMES[type(model)].split()}
    elif type(model) is VGG:
        layers = {"features": model.features, "global_pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten()}
    elif type(model) is VisionTransformer and model.attn_pool is None:
        pool = TokenPooling(model.global_pool, model.num_prefix_tokens, model.pool_include_prefix)
        layers = {"blocks": model.blocks, "norm": model.norm, "pool": pool, "fc_norm": model.fc_norm}
        for name in ("blocks", "norm", "fc_norm"):
            setattr(model, name, nn.Identity())
        layers = {"embedding": TokenEmbedding(model), **layers}
    else:
        return model
    return nn.Sequential(OrderedDict(layers))
