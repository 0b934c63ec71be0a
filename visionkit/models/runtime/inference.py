"""Inference-optimized copies of a model, for prediction and feature extraction."""

import copy
import itertools

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from visionkit.models.layers import is_sequential
from visionkit.models.lora import merge_lora
from visionkit.models.runtime.batching import select_memory_format
from visionkit.models.runtime.onednn import use_onednn_linear

# An allowlist of (convolution, batch norm) attribute pairs in which only the batch norm consumes the
# convolution's output. The data flow of other block types cannot be inferred from their attribute order.
_RESIDUAL_BLOCK_PAIRS = ("conv1 bn1", "conv2 bn2", "conv3 bn3")
_FUSABLE_PAIRS = {
    "timm.BasicBlock": _RESIDUAL_BLOCK_PAIRS,
    "timm.Bottleneck": _RESIDUAL_BLOCK_PAIRS,
    "timm.ConvBnAct": ("conv bn1",),
    "timm.ConvNormAct": ("conv bn",),
    "timm.DenseLayer": ("conv1 norm2",),
    "timm.DepthwiseSeparableConv": ("conv_dw bn1", "conv_pw bn2"),
    "timm.EdgeResidual": ("conv_exp bn1", "conv_pwl bn2"),
    "timm.InvertedResidual": ("conv_pw bn1", "conv_dw bn2", "conv_pwl bn3"),
    "torchvision.BasicBlock": _RESIDUAL_BLOCK_PAIRS,
    "torchvision.Bottleneck": _RESIDUAL_BLOCK_PAIRS,
}


class ReducedPrecisionModule(nn.Module):
    """A module that casts its outputs to `_output_dtype`, which reduced precision makes float16."""

    def __init__(self) -> None:
        super().__init__()
        self._output_dtype = torch.float32

    def optimize_for_inference(self, reduced_precision: bool) -> None:
        self._output_dtype = torch.float16 if reduced_precision else torch.float32


def copy_without_training_layers(module: nn.Module) -> nn.Module:
    """Return an equivalent eval-mode copy, with its LoRA updates merged and without drop-path layers."""
    module = copy.deepcopy(module)
    merge_lora(module)
    for name, layer in [*module.named_modules()]:
        if name and _get_type_name(layer) == "timm.DropPath":
            module.set_submodule(name, nn.Identity())
        # timm records its constructor arguments, which are part of the feature cache key.
        vars(layer).get("_model_args", {}).pop("drop_path_rate", None)
    return module.eval()


def for_inference(module: nn.Module, device: torch.device | None = None) -> nn.Module:
    """Return an eval-mode copy in the fastest memory format, with batch norms fused where that is safe.

    The copy's outputs match those of `module` within rounding error. It must not be trained or saved.
    LoRA updates are merged. The copy is on `device`, which defaults to the device of `module`.
    """
    optimized_module = copy_without_training_layers(module)
    for parent in list(optimized_module.modules()):
        for conv_name, norm_name in _list_fusable_pairs(parent):
            _fuse_batch_norm(parent, conv_name, norm_name)
    for weight in optimized_module.to(device).requires_grad_(False).parameters():
        if weight.ndim == 4:
            weight.data = weight.data.to(memory_format=select_memory_format(module, weight.device))
    return optimized_module


def optimize_for_inference(
    module: nn.Module, device: torch.device, *, reduced_precision: bool = False
) -> nn.Module:
    """Return `for_inference(module)` with its submodules' device-specific optimizations applied.

    With `reduced_precision`, those submodules may compute in bfloat16 and return float16.
    """
    optimized_module = for_inference(module, device)
    if device.type == "cpu":
        use_onednn_linear(optimized_module)
    for submodule in reversed([*optimized_module.modules()]):  # children first
        if optimize := getattr(submodule, "optimize_for_inference", None):
            optimize(reduced_precision)
    return optimized_module


def supports_reduced_precision(module: nn.Module) -> bool:
    return any(hasattr(submodule, "optimize_for_inference") for submodule in module.modules())


def _list_fusable_pairs(parent: nn.Module) -> list[tuple[str, ...]]:
    if is_sequential(parent):
        return list(itertools.pairwise(parent._modules))
    return [tuple(pair.split()) for pair in _FUSABLE_PAIRS.get(_get_type_name(parent), ())]


def _fuse_batch_norm(parent: nn.Module, conv_name: str, norm_name: str) -> None:
    convolution, norm = getattr(parent, conv_name, None), getattr(parent, norm_name, None)
    if not (isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)):
        return
    # Subclasses and hooks may transform the weights or the output in ways that fusion would change.
    if (
        _get_type_name(convolution) in ("torch.Conv2d", "timm.Conv2dSame")
        and _get_type_name(norm) in ("torch.BatchNorm2d", "timm.BatchNormAct2d")
        and norm.running_var is not None
        and not any(layer._forward_hooks or layer._forward_pre_hooks for layer in (convolution, norm))
    ):
        setattr(parent, conv_name, fuse_conv_bn_eval(convolution, norm))
        setattr(parent, norm_name, getattr(norm, "act", nn.Identity()).eval())


def _get_type_name(module: nn.Module) -> str:
    return f"{type(module).__module__.partition('.')[0]}.{type(module).__name__}"
