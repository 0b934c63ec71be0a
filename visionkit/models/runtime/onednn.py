"""oneDNN's CPU kernels: faster linear layers, and a guard against a buffer overflow in a weight gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from visionkit.models.runtime.batching import has_cpu_bfloat16

# The channel block size of the AVX-512 kernel. The AVX2 kernel uses 8.
_MIN_SAFE_CHANNELS = 16


def use_onednn_linear(module: nn.Module) -> None:
    """Replace MKL, which runs at down to half the speed on AMD, in the linear layers of `module`."""
    if torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available():
        for layer in module.modules():
            if type(layer) is nn.Linear:
                layer.__class__ = _OneDnnLinear  # preserves its hooks, and the weights that parents read


class _OneDnnLinear(nn.Linear):
    """A linear layer that maps (batch_size, ..., in_features) tokens with a 1x1 convolution."""

    def forward(self, input: Tensor) -> Tensor:
        has_kernel = input.dtype == torch.float32 or (input.dtype == torch.bfloat16 and has_cpu_bfloat16())
        if input.ndim < 3 or not (has_kernel and input.numel()):
            return super().forward(input)
        feature_maps = input.reshape(len(input), -1, 1, self.in_features).permute(0, 3, 1, 2)
        weight = self.weight[:, None, None].permute(0, 3, 1, 2)  # both are channels-last views
        outputs = torch.mkldnn_convolution(feature_maps, weight, self.bias, (0, 0), (1, 1), (1, 1), 1)
        return outputs.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1).contiguous()


class NarrowConvolutionGuard(TorchFunctionMode):
    """A torch function mode that forces NCHW layout for strided 1x1 CPU convolutions of < 16 channels.

    In channels-last, their backward pass writes past its workspace (oneDNN#6035): it hangs, crashes or
    returns wrong gradients, with any number of threads.

    Attributes:
        triggered: Whether such a convolution has run.
    """

    triggered = False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function not in (torch.conv2d, torch.conv_transpose2d):
            return function(*args, **kwargs)
        arguments = dict(zip(("input", "weight", "bias", "stride"), args, strict=False)) | kwargs
        weight = arguments["weight"]
        stride = arguments.get("stride", 1)
        is_strided = max(stride if isinstance(stride, Sequence) else [stride]) > 1
        is_narrow = weight.shape[1] < _MIN_SAFE_CHANNELS and weight.shape[2:] == (1, 1)
        if not (weight.is_cpu and is_strided and is_narrow):
            return function(*args, **kwargs)
        self.triggered = True
        # Unlike `contiguous`, `to` also resets the strides of a tensor that is valid in both layouts.
        operands = [arguments[name].to(memory_format=torch.contiguous_format) for name in ("input", "weight")]
        options = {name: value for name, value in kwargs.items() if name not in ("input", "weight")}
        return function(*operands, *args[2:], **options)
