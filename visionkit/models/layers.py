"""Utilities for inspecting and running torch modules."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from visionkit.models.runtime.mps import use_mps_fallbacks
from visionkit.models.runtime.precision import disable_tf32
from visionkit.shapes import Window


def is_sequential(module: nn.Module) -> bool:
    """Return whether `module` is an `nn.Sequential` that does not override `forward`."""
    return isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward


def flatten_sequential(module: nn.Module) -> list[nn.Module]:
    """Return the layers of `module` in forward order, expanding nested `nn.Sequential` modules."""
    if isinstance(module, nn.Sequential) and is_sequential(module):
        return [layer for child in module for layer in flatten_sequential(child)]
    return [module]


def list_sliding_windows(module: nn.Module) -> list[Window]:
    """Return the vertical kernel geometry of each convolution and pooling layer in `module`."""
    return [
        Window(
            _get_height(layer.kernel_size),
            _get_height(layer.stride),
            0 if isinstance(layer.padding, str) else _get_height(layer.padding),
            _get_height(getattr(layer, "dilation", 1)),
            getattr(layer, "ceil_mode", False),
        )
        for layer in flatten_sequential(module)
        if isinstance(layer, nn.Conv2d | nn.MaxPool2d | nn.AvgPool2d)
    ]


@contextlib.contextmanager
def use_eval_mode(module: nn.Module) -> Iterator[None]:
    """Run `module` in eval mode without gradients, then restore the mode of each submodule."""
    training_modes = [(submodule, submodule.training) for submodule in module.modules()]
    device = next(module.parameters(), torch.empty(0)).device
    try:
        module.eval()
        with torch.no_grad(), use_mps_fallbacks(device), disable_tf32():
            yield
    finally:
        for submodule, is_training in training_modes:
            submodule.training = is_training


@contextlib.contextmanager
def attach_forward_hooks(module: nn.Module, hook: Callable[[nn.Module, Any, Any], Any]) -> Iterator[None]:
    """Call `hook(submodule, inputs, output)` after each forward call of `module` or a submodule."""
    with contextlib.ExitStack() as hooks:
        for submodule in module.modules():
            hooks.enter_context(submodule.register_forward_hook(hook))
        yield


def cast_like_weights(inputs: torch.Tensor, module: nn.Module) -> torch.Tensor:
    """Return `inputs` (any shape) with the device and dtype of the weights of `module`."""
    weight = next((weight for weight in module.parameters() if weight.is_floating_point()), inputs)
    return inputs.to(weight.device, weight.dtype)


def run_dummy_input(module: nn.Module, channels: int, size: int, width: int | None = None) -> torch.Tensor:
    """Return the output for a zero input of shape (1, channels, size, width), without modifying `module`."""
    with use_eval_mode(module):
        return module(cast_like_weights(torch.zeros(1, channels, size, width or size), module))


def _get_height(value: int | tuple[int, ...]) -> int:
    return value if isinstance(value, int) else value[0]
