"""Shape arithmetic for convolution and pooling along one spatial dimension, without torch.

Example:
    >>> stack = [Window(3, padding=1), Window(2, stride=2), Window(3), Window(2, stride=2)]
    >>> output_size(28, stack), receptive_field(stack), smallest_input(stack)
    (6, 10, 8)
"""

from collections.abc import Sequence
from dataclasses import dataclass

from visionkit.errors import OptionError

__all__ = [
    "Window",
    "conv_output_size",
    "conv_parameters",
    "linear_parameters",
    "output_size",
    "pool_output_size",
    "receptive_field",
    "smallest_input",
]


@dataclass(frozen=True)
class Window:
    """The geometry of a convolution or pooling layer. The arguments have the same meaning as in torch.

    Attributes:
        ceil_mode: Include a final window that extends past the input, as in torch's pooling layers.
    """

    kernel: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    ceil_mode: bool = False

    def __post_init__(self) -> None:
        if min(self.kernel, self.stride, self.dilation) < 1 or self.padding < 0:
            raise OptionError(f"`kernel`, `stride`, `dilation` must be >= 1 and `padding` >= 0; got {self}.")

    @property
    def span(self) -> int:
        """The effective kernel size in input pixels, including dilation."""
        return self.dilation * (self.kernel - 1) + 1

    def input_for(self, outputs: int) -> int:
        """Return the minimum input size that produces at least `outputs` outputs."""
        last_start = (outputs - 1) * self.stride - self.padding
        min_size = last_start + self.span - self.padding
        if self.ceil_mode:
            min_size = max(min_size - self.stride + 1, last_start + 1)
        return max(min_size, 1)


def conv_output_size(size: int, kernel: int, stride: int = 1, padding: int = 0, dilation: int = 1) -> int:
    """Return `floor((size - kernel + 2 * padding) / stride) + 1`, where `kernel` includes dilation."""
    return output_size(size, [Window(kernel, stride, padding, dilation)])


def pool_output_size(
    size: int,
    kernel: int,
    stride: int | None = None,
    padding: int = 0,
    dilation: int = 1,
    ceil_mode: bool = False,
) -> int:
    """Return the output size of max or average pooling. `stride` defaults to `kernel`."""
    stride = kernel if stride is None else stride
    return output_size(size, [Window(kernel, stride, padding, dilation, ceil_mode)])


def output_size(size: int, stack: Sequence[Window]) -> int:
    """Return the output size of the layers in `stack` for an input of `size` pixels.

    Raises:
        OptionError: `size` is too small. The message states the minimum.
    """
    if size < (min_size := smallest_input(stack)):
        raise OptionError(f"The input `size` must be >= {min_size} px for these layers; got {size}.")
    for window in stack:
        max_offset = size + 2 * window.padding - window.span
        if window.ceil_mode:
            # A window may extend past the input, but must not start past it.
            size = min(max_offset + window.stride - 1, size + window.padding - 1) // window.stride + 1
        else:
            size = max_offset // window.stride + 1
    return size


def smallest_input(stack: Sequence[Window]) -> int:
    """Return the minimum input size that the layers in `stack` accept."""
    size = 1
    for window in reversed(stack):
        size = window.input_for(size)
    return size


def receptive_field(stack: Sequence[Window]) -> int:
    """Return the size of the input region that one output of `stack` depends on."""
    size = 1
    for window in reversed(stack):
        size = (size - 1) * window.stride + window.span
    return size


def conv_parameters(
    in_channels: int, out_channels: int, kernel: int, groups: int = 1, bias: bool = True
) -> int:
    """Return the parameter count of a convolution with a square kernel."""
    if groups < 1 or in_channels % groups or out_channels % groups:
        raise OptionError(
            f"`groups` must divide `in_channels` ({in_channels}) and `out_channels` ({out_channels}); "
            f"got {groups}."
        )
    return linear_parameters(in_channels // groups * kernel**2, out_channels, bias)


def linear_parameters(in_features: int, out_features: int, bias: bool = True) -> int:
    """Return the parameter count of a linear layer."""
    return in_features * out_features + (out_features if bias else 0)
