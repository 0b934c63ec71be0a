"""Saving and loading of model weights and architectures. Stored files are never executed as code."""

import contextlib
import dataclasses
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from visionkit.errors import ModelError, UnknownNameError
from visionkit.images import Preprocessing
from visionkit.model_card import Architecture
from visionkit.models.backbones.weights import NanInitMode
from visionkit.models.lora import RANK_AXES
from visionkit.registry import build, get_registry, get_spec
from visionkit.registry.core import BUILT_IN_PROVIDER

# Factory overrides: trained weights replace the initial ones, and `weights` may contain a private path.
_UNTRAINED_OPTIONS = {"pretrained": False, "weights": None}
_RESIZED_LAYERS_ATTRIBUTE = "_resized_layers"
_WINDOW_ATTRIBUTE = "_trained_window"


def copy_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return a contiguous CPU copy of the weights: safetensors rejects channels-last and shared tensors."""
    return {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in model.state_dict().items()
    }


def serialize_weights(model: nn.Module) -> bytes:
    """Return the safetensors content of `copy_weights(model)`, copying only the tensors that require it."""
    tensors = {}
    used_addresses = set()
    for name, tensor in model.state_dict().items():
        address = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.to("cpu", copy=address in used_addresses).contiguous()
        used_addresses.add(address)
    return safetensors.torch.save(tensors)


def load_weights(model: nn.Module, content: bytes, path: Path) -> None:
    try:
        model.load_state_dict(safetensors.torch.load(content))
    except safetensors.SafetensorError as error:
        raise ModelError(f"{path} is corrupt ({error}). Restore it from a backup, or retrain.") from error
    except RuntimeError as error:
        raise ModelError(f"The weights in {path} do not match the model: {str(error)[:400]}") from error


def get_untrained_options(parameter_names: Container[str]) -> dict[str, Any]:
    """Return the options in `parameter_names` that stop a factory from loading pretrained weights."""
    return {name: value for name, value in _UNTRAINED_OPTIONS.items() if name in parameter_names}


def get_architecture(model: nn.Module) -> Architecture | None:
    if (spec := get_spec(model)) is None:
        return None
    overrides = get_untrained_options(get_registry("model").get_parameters(spec.name))
    resized_names = getattr(model, _RESIZED_LAYERS_ATTRIBUTE, ())
    shapes = {name: _get_weight_shape(model.get_submodule(name)) for name in resized_names}
    return Architecture(spec.name, {**spec.options, **overrides}, spec.provider, shapes or None)


def rebuild_model(architecture: Architecture) -> nn.Module:
    """Build the model for `architecture` without loading or downloading weights."""
    overrides = get_untrained_options(architecture.options)
    try:
        # `NanInitMode` skips random initialization, which is slower than loading a large model's weights.
        init_mode = NanInitMode() if architecture.provider == BUILT_IN_PROVIDER else contextlib.nullcontext()
        with torch.random.fork_rng(devices=[]), init_mode:
            return build("model", architecture.name, **{**architecture.options, **overrides})
    except UnknownNameError as error:
        hint = (
            f"Install or upgrade the package {architecture.provider}, which provides it."
            if architecture.provider
            else "Import the code that registers it first, or pass the module: load(run, model=...)."
        )
        raise ModelError(
            f"This run requires the model {architecture.name!r}, which is not registered. {hint}"
        ) from error


def record_resized_layers(model: nn.Module, names: Iterable[str]) -> None:
    """Record the `names` of layers resized since construction, so that their shapes are saved."""
    recorded_names = getattr(model, _RESIZED_LAYERS_ATTRIBUTE, ())
    setattr(model, _RESIZED_LAYERS_ATTRIBUTE, sorted({*recorded_names, *names}))


def record_intensity_window(model: nn.Module, preprocessing: Preprocessing | None) -> None:
    """Record the training intensity window on `model`, so that any later `Engine` reuses it."""
    if preprocessing is not None:
        setattr(model, _WINDOW_ATTRIBUTE, preprocessing.window)


def apply_recorded_window(preprocessing: Preprocessing, model: nn.Module) -> Preprocessing:
    if preprocessing.window != "auto":
        return preprocessing
    return dataclasses.replace(preprocessing, window=getattr(model, _WINDOW_ATTRIBUTE, "auto"))


def resize_layers(model: nn.Module, shapes: Mapping[str, list[int]]) -> None:
    """Resize the layers of a newly built `model` to `shapes`, so that pruned weights can be loaded."""
    for name, shape in shapes.items():
        try:
            _narrow_layer(model.get_submodule(name), shape)
        except (AttributeError, TypeError, ValueError, RuntimeError, IndexError) as error:
            raise ModelError(f"Cannot resize layer {name} to the pruned shape {shape}: {error}") from error
    record_resized_layers(model, shapes)


def _get_weight_shape(layer: nn.Module) -> list[int]:
    return list(next(iter(layer.state_dict().values())).shape)


def _narrow_layer(layer: nn.Module, shape: list[int]) -> None:
    for name, tensor in (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)):
        for axis, length in enumerate(shape[: tensor.ndim]):
            if (name, axis) not in RANK_AXES:
                tensor.data = tensor.data.narrow(axis, 0, length).clone(memory_format=torch.contiguous_format)
    if isinstance(layer, nn.Conv2d):
        layer.groups = shape[0] if layer.groups > 1 else 1  # a pruned grouped convolution is depthwise
        layer.out_channels, layer.in_channels = shape[0], shape[1] * layer.groups
    elif isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = shape
    elif isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
        (layer.num_features,) = shape
