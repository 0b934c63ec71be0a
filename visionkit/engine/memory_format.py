"""Selection of the memory format and numeric precision for a device."""

from typing import Literal

import torch
from torch import Tensor, nn

from visionkit.errors import DataError, OptionError
from visionkit.models.runtime.batching import (
    has_cpu_bfloat16,
    has_grouped_convolution,
    select_memory_format,
    to_memory_format,
)
from visionkit.models.runtime.devices import raise_if_device_error
from visionkit.models.runtime.mps import use_mps_fallbacks
from visionkit.registry import get_spec

Precision = Literal["auto", "mixed", "fp32"]
# Below this image size, the cost of casting on a CPU offsets the bfloat16 speedup.
_MIN_AUTOCAST_IMAGE_SIZE = 64


def apply_memory_format(network: nn.Module, sample: Tensor) -> tuple[torch.memory_format, int]:
    """Convert `network` to its fastest memory format. Return that format and the number of logits.

    A module that calls `.view` on a feature map fails with channels-last, which only a forward pass on
    the (batch_size, ...) `sample` reveals.
    """
    network.eval()
    image_formats = dict.fromkeys([select_memory_format(network, sample.device), torch.contiguous_format])
    for memory_format in image_formats if sample.ndim == 4 else [torch.preserve_format]:
        try:
            with torch.no_grad(), use_mps_fallbacks(sample.device):
                if _has_lazy_parameters(network):  # this forward pass initializes their shapes
                    network(to_memory_format(sample, torch.contiguous_format))
                logits = network.to(memory_format=memory_format)(to_memory_format(sample, memory_format))
        except RuntimeError as error:
            last_error = error
            continue
        if not isinstance(logits, Tensor) or logits.ndim != 2:
            actual_output = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise OptionError(f"`model` must return (batch_size, num_classes) logits; got {actual_output}.")
        return memory_format, logits.shape[1]
    raise_if_device_error(last_error)
    raise DataError(
        f"`model` does not accept inputs of shape {tuple(sample.shape[1:])}: {last_error} "
        "Pass the Engine a `preprocessing` with the size and channels that the model requires."
    ) from last_error


def restore_contiguous_format(model: nn.Module) -> None:
    if not _has_lazy_parameters(model):
        model.to(memory_format=torch.contiguous_format)


def _has_lazy_parameters(network: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, network.parameters()))


def align_optimizer_state(optimizer: torch.optim.Optimizer) -> None:
    """Match state strides to parameter strides; a mismatch silently corrupts a fused optimizer's update."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape:
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def select_autocast_dtype(
    precision: Precision, device: torch.device, sample: Tensor, model: nn.Module
) -> torch.dtype | None:
    """Return the autocast dtype for training on inputs like the (batch_size, ...) `sample`; None is float32.

    On a CPU, `auto` keeps a user-defined module in float32, because its bfloat16 speedup is unknown.
    """
    if precision == "fp32" or device.type == "mps":
        return None
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    is_large = sample.ndim == 4 and sample.shape[2] >= _MIN_AUTOCAST_IMAGE_SIZE
    # On a CPU, depthwise convolutions take twice as long in bfloat16.
    has_depthwise = has_grouped_convolution(model)
    use_bfloat16 = precision == "mixed" or (get_spec(model) is not None and is_large and not has_depthwise)
    return torch.bfloat16 if use_bfloat16 and has_cpu_bfloat16() else None
