"""Workarounds for operators that are missing or incorrect on Apple's MPS backend in torch 2.9 and later."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# Unless each input size is a multiple of the output size, average pooling raises (pytorch#96056) and
# max pooling is incorrect (pytorch#190064).
_ADAPTIVE_POOL_DIMENSIONS = {
    functional.adaptive_avg_pool1d: 1,
    functional.adaptive_avg_pool2d: 2,
    functional.adaptive_max_pool1d: 1,
    functional.adaptive_max_pool2d: 2,
}
# On non-contiguous tensors, these return incorrect values or gradients, or abort (pytorch#174345,
# #175189, #175190 and #180984).
_CONTIGUOUS_ONLY_FUNCTIONS = {
    functional.avg_pool2d,
    functional.batch_norm,
    functional.conv2d,
    functional.max_pool2d,
    *_ADAPTIVE_POOL_DIMENSIONS,
}


def use_mps_fallbacks(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Return a context manager that applies the workarounds if `device` is MPS. No model is modified."""
    return _MpsFallbackMode() if device.type == "mps" else contextlib.nullcontext()


class _MpsFallbackMode(TorchFunctionMode):
    """A torch function mode, because replacing layers would miss direct calls to these functions."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function not in _CONTIGUOUS_ONLY_FUNCTIONS or not args or not args[0].is_mps:
            return function(*args, **kwargs)
        inputs, *extra_args = (value.contiguous() if isinstance(value, Tensor) else value for value in args)
        axis_count = _ADAPTIVE_POOL_DIMENSIONS.get(function)
        if axis_count and not _is_divisible(inputs.shape[-axis_count:], *args[1:], **kwargs):
            return function(inputs.cpu(), *extra_args, **kwargs).to(inputs.device)
        return function(inputs, *extra_args, **kwargs)


def _is_divisible(input_shape: Sequence[int], output_size: int | Sequence[int | None], **_: Any) -> bool:
    output_shape = output_size if isinstance(output_size, Sequence) else [output_size] * len(input_shape)
    return all(not size or length % size == 0 for length, size in zip(input_shape, output_shape, strict=True))
