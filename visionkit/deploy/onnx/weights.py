"""Selection of an ONNX graph's quantizable layers, and weight-only quantization."""

import copy
import math

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_UNQUANTIZED_FRACTION = 0.03


def find_quantizable_layers(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Return the convolution and linear layers in execution order, except the quantization-sensitive head."""
    weight_ranks = {tensor.name: len(tensor.dims) for tensor in model.graph.initializer}
    layers = [
        node
        for node in model.graph.node
        if node.op_type in ("Conv", "Gemm", "MatMul") and weight_ranks.get(node.input[1], 0) >= 2
    ]
    return layers[:-1] or layers


def find_dominant_linear_layers(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Return the layers that are applied to each token, or none unless they hold most of the weights."""
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    layers = find_quantizable_layers(model)
    linear_layers = [
        layer for layer in layers if layer.op_type == "MatMul" and len(shapes[layer.input[1]]) == 2
    ]
    linear_size, total_size = (
        sum(math.prod(shapes[layer.input[1]]) for layer in subset) for subset in (linear_layers, layers)
    )
    return linear_layers if 2 * linear_size > total_size else []


def quantize_weights(model: onnx.ModelProto, dtype: type[np.int8 | np.float16]) -> onnx.ModelProto:
    """Return a copy with the large weights stored in `dtype`. The runtime dequantizes them at load time."""
    quantized_model = copy.deepcopy(model)
    graph = quantized_model.graph
    layer_by_weight = {layer.input[1]: layer for layer in _find_large_layers(model)}
    dequantize_nodes = []
    for tensor in list(graph.initializer):
        name = tensor.name
        if (layer := layer_by_weight.get(name)) is None or tensor.data_type != TensorProto.FLOAT:
            continue
        weights = numpy_helper.to_array(tensor)
        reduction_axes = tuple(
            axis for axis in range(weights.ndim) if axis != _get_output_axis(layer) % weights.ndim
        )
        scale = np.maximum(np.abs(weights).max(axis=reduction_axes, keepdims=True), 1e-20) / np.float32(127)
        quantized_weights = np.rint(weights / scale) if dtype is np.int8 else weights / scale
        tensor.CopyFrom(numpy_helper.from_array(quantized_weights.astype(dtype), f"{name}.stored"))
        graph.initializer.append(numpy_helper.from_array(scale, f"{name}.scale"))
        # ONNX Runtime constant-folds Cast and Mul, but would recompute DequantizeLinear for every batch.
        dequantize_nodes += [
            helper.make_node("Cast", [f"{name}.stored"], [f"{name}.wide"], to=TensorProto.FLOAT),
            helper.make_node("Mul", [f"{name}.wide", f"{name}.scale"], [name]),
        ]
    nodes = [*dequantize_nodes, *graph.node]
    graph.ClearField("node")
    graph.node.extend(nodes)
    return quantized_model


def _find_large_layers(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Return all but the smallest layers, which save little space and add the most quantization error."""
    weight_sizes = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
    layers = sorted(find_quantizable_layers(model), key=lambda layer: weight_sizes[layer.input[1]])
    cumulative_sizes = np.cumsum([0, *(weight_sizes[layer.input[1]] for layer in layers)])
    return layers[int(np.sum(cumulative_sizes[1:] <= _UNQUANTIZED_FRACTION * cumulative_sizes[-1])) :]


def _get_output_axis(layer: onnx.NodeProto) -> int:
    is_transposed = any(attribute.name == "transB" and attribute.i for attribute in layer.attribute)
    return 0 if layer.op_type == "Conv" or is_transposed else -1
