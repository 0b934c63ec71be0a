import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from visionkit import shapes
from visionkit.errors import OptionError
from visionkit.shapes import Window


@st.composite
def generate_layer(draw, kinds=("conv", "max", "average")):
    """Generate a `Window` and the equivalent torch layer."""
    kind = draw(st.sampled_from(kinds))
    kernel = draw(st.integers(1, 5))
    stride = draw(st.integers(1, 4))
    dilation = 1 if kind == "average" else draw(st.integers(1, 3))
    padding = draw(st.integers(0, 4 if kind == "conv" else kernel // 2))
    ceil_mode = kind != "conv" and draw(st.booleans())
    if kind == "conv":
        layer = nn.Conv2d(1, 1, kernel, stride, padding, dilation)
    elif kind == "max":
        layer = nn.MaxPool2d(kernel, stride, padding, dilation, ceil_mode=ceil_mode)
    else:
        layer = nn.AvgPool2d(kernel, stride, padding, ceil_mode)
    return Window(kernel, stride, padding, dilation, ceil_mode), layer


def measure_output_size(input_size, *layers):
    """Return the output width of the torch `layers`, or None if `input_size` is too small."""
    try:
        with torch.no_grad():
            return nn.Sequential(*layers)(torch.zeros(1, 1, input_size, input_size)).shape[-1]
    except RuntimeError:
        return None


def compute_output_size(function, *arguments):
    """Return `function(*arguments)`, or None if it raises `OptionError`."""
    try:
        return function(*arguments)
    except OptionError:
        return None


@settings(max_examples=150)
@given(st.integers(1, 20), generate_layer(["conv"]))
def test_convolution_size_matches_torch(input_size, window_and_layer):
    window, layer = window_and_layer
    actual = compute_output_size(
        shapes.conv_output_size, input_size, window.kernel, window.stride, window.padding, window.dilation
    )
    assert actual == measure_output_size(input_size, layer)


@settings(max_examples=300)
@given(st.integers(1, 20), generate_layer(["max", "average"]))
def test_pooling_size_matches_torch(input_size, window_and_layer):
    window, layer = window_and_layer
    actual = compute_output_size(shapes.pool_output_size, input_size, *vars(window).values())
    assert actual == measure_output_size(input_size, layer)


def test_pooling_stride_defaults_to_kernel_size():
    assert shapes.pool_output_size(14, 3) == measure_output_size(14, nn.MaxPool2d(3))


@settings(max_examples=150)
@given(st.integers(1, 80), st.lists(generate_layer(), min_size=1, max_size=3))
def test_stack_output_size_and_minimum_input_size_match_torch(input_size, window_layer_pairs):
    windows, layers = zip(*window_layer_pairs, strict=True)
    actual = compute_output_size(shapes.output_size, input_size, windows)
    assert actual == measure_output_size(input_size, *layers)
    min_size = shapes.smallest_input(windows)
    assert measure_output_size(min_size, *layers) is not None
    if min_size > 1:
        assert measure_output_size(min_size - 1, *layers) is None
        with pytest.raises(OptionError, match=f"`size` must be >= {min_size} px"):
            shapes.output_size(min_size - 1, windows)


@given(st.lists(generate_layer(["conv"]), min_size=1, max_size=3))
def test_receptive_field_matches_nonzero_gradient_span(window_layer_pairs):
    windows = [window for window, _ in window_layer_pairs]
    inputs = torch.ones(1, 1, 1500, requires_grad=True)
    output = inputs
    for window in windows:
        output = torch.conv1d(
            output, torch.ones(1, 1, window.kernel), None, window.stride, window.padding, window.dilation
        )
    output[0, 0, output.shape[-1] // 2].backward()
    nonzero_indices = inputs.grad.flatten().nonzero()
    assert shapes.receptive_field(windows) == nonzero_indices.max() - nonzero_indices.min() + 1


@given(st.integers(1, 6), st.integers(1, 6), st.integers(1, 5), st.integers(1, 3), st.booleans())
def test_parameter_counts_match_torch(in_features, out_features, kernel, groups, bias):
    def count_parameters(layer):
        return sum(parameter.numel() for parameter in layer.parameters())

    in_channels = in_features * groups
    out_channels = out_features * groups
    conv = nn.Conv2d(in_channels, out_channels, kernel, groups=groups, bias=bias)
    assert shapes.conv_parameters(in_channels, out_channels, kernel, groups, bias) == count_parameters(conv)
    linear = nn.Linear(in_features, out_features, bias)
    assert shapes.linear_parameters(in_features, out_features, bias) == count_parameters(linear)


def test_invalid_stride_and_groups_are_rejected():
    with pytest.raises(OptionError, match="stride"):
        Window(3, stride=0)
    with pytest.raises(OptionError, match="must divide"):
        shapes.conv_parameters(3, 8, 3, groups=2)
