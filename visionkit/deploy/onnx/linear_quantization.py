"""int8 quantization of the linear layers of a transformer, whose activations have outlier channels.

Each input channel is centered and rescaled before it is quantized, and the weights absorb the inverse
(SmoothQuant). The rounding error of each weight is then compensated in the remaining ones (GPTQ).
"""

import copy
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from visionkit.deploy.onnx.runtime import OnnxSession
from visionkit.deploy.onnx.weights import quantize_weights
from visionkit.utils import progress

_MAX_CALIBRATION_COUNT = 64
_CALIBRATION_BATCH_SIZE = 4
# 7-bit weights: 8-bit weights can saturate the accumulator on AVX2 CPUs without VNNI.
_MAX_WEIGHT = 64
# The exponent of a channel's range in its scale. 1 minimizes the activation error, and 0 the weight error.
_SMOOTHING_STRENGTH = 0.75
_COVARIANCE_DAMPING = 0.01
_ROUNDING_BLOCK_SIZE = 64


class _InputStatistics:
    """The running moments and range of each input channel of a layer."""

    def __init__(self, channel_count: int) -> None:
        self.row_count = 0
        self.sums = np.zeros(channel_count)
        self.products = np.zeros((channel_count, channel_count))
        self.minima = np.full(channel_count, np.inf)
        self.maxima = np.full(channel_count, -np.inf)

    def add_inputs(self, inputs: np.ndarray) -> None:
        """Include `inputs` of shape (..., channel_count)."""
        rows = inputs.reshape(-1, inputs.shape[-1])
        self.row_count += len(rows)
        self.sums += rows.sum(axis=0)
        self.products += rows.T @ rows
        self.minima = np.minimum(self.minima, rows.min(axis=0))
        self.maxima = np.maximum(self.maxima, rows.max(axis=0))


class _QuantizedLayer(NamedTuple):
    """The constants of `round((inputs - input_mean) * input_factor) @ weights * weight_scale + bias`."""

    input_mean: np.ndarray
    input_factor: np.ndarray
    zero_point: np.ndarray
    weights: np.ndarray
    weight_scale: np.ndarray
    bias: np.ndarray


class LinearQuantizer:
    """A quantizer of the MatMul `layers`, calibrated once on the (num_samples, ...) `samples`.

    Its ranges are static, so that a prediction does not depend on the other images of its batch.
    """

    def __init__(self, model: onnx.ModelProto, layers: list[onnx.NodeProto], samples: np.ndarray) -> None:
        self._model = model
        self._weight_names = {layer.name: layer.input[1] for layer in layers}
        self._tensors = {tensor.name: tensor for tensor in model.graph.initializer}
        self._quantized_layers = {}
        self._errors = {}
        for name, statistics in self._collect_statistics(layers, samples).items():
            weights = numpy_helper.to_array(self._tensors[name])
            self._quantized_layers[name], self._errors[name] = _quantize_layer(weights, statistics)

    def rank_blocks_by_sensitivity(self, layers: list[str], block_count: int) -> list[list[str]]:
        """Return the names `layers` in `block_count` groups, by descending estimated error."""
        ranked_layers = sorted(layers, key=lambda name: -self._errors[self._weight_names[name]])
        return [block.tolist() for block in np.array_split(ranked_layers, block_count)]

    def quantize_layers(self, layers: Sequence[str]) -> bytes:
        """Return a model that computes `layers` in int8, and stores the other large weights in fp16."""
        bias_nodes = self._find_bias_nodes(layers)
        constants = {"unit_scale": np.array(1, np.float32)}
        nodes = []
        for node in self._model.graph.node:
            if node.name in layers:
                layer_constants = self._quantized_layers[node.input[1]]._asdict()
                bias = layer_constants.pop("bias")
                if bias_node := bias_nodes.get(node.output[0]):  # merging saves a pass over the outputs
                    bias = bias + numpy_helper.to_array(self._tensors[bias_node.input[1]])
                constants |= {f"{node.input[1]}.{field}": value for field, value in layer_constants.items()}
                constants[f"{node.name}.bias"] = bias
                nodes += _create_layer_nodes(node, (bias_node or node).output[0])
            elif bias_nodes.keys().isdisjoint(node.input):
                nodes.append(node)
        unused_names = self._quantized_layers.keys() - {name for node in nodes for name in node.input}
        model = copy.deepcopy(self._model)
        model.graph.ClearField("node")
        model.graph.node.extend(nodes)
        model.graph.ClearField("initializer")
        model.graph.initializer.extend(
            tensor for name, tensor in self._tensors.items() if name not in unused_names
        )
        model.graph.initializer.extend(
            numpy_helper.from_array(value, name) for name, value in constants.items()
        )
        return quantize_weights(model, np.float16).SerializeToString()

    def _find_bias_nodes(self, layers: Sequence[str]) -> dict[str, onnx.NodeProto]:
        """Map each output of `layers` to its only consumer, if that node adds a constant."""
        graph = self._model.graph
        layer_outputs = {node.output[0] for node in graph.node if node.name in layers}
        layer_outputs -= {output.name for output in graph.output}
        use_counts = Counter(name for node in graph.node for name in node.input)
        return {
            node.input[0]: node
            for node in graph.node
            if node.op_type == "Add"
            and node.input[0] in layer_outputs
            and use_counts[node.input[0]] == 1
            and node.input[1] in self._tensors
        }

    def _collect_statistics(
        self, layers: list[onnx.NodeProto], samples: np.ndarray
    ) -> dict[str, _InputStatistics]:
        """Return the statistics by weight name, since layers share weights under `mirror_average`."""
        input_names = [*dict.fromkeys(layer.input[0] for layer in layers)]
        model = copy.deepcopy(self._model)
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, input_names))
        session = OnnxSession(model.SerializeToString())
        statistics = {
            name: _InputStatistics(self._tensors[name].dims[0]) for name in self._weight_names.values()
        }
        samples = samples[:: math.ceil(len(samples) / _MAX_CALIBRATION_COUNT)]
        with progress.ProgressBar("Calibrating", len(samples)) as progress_bar:
            for batch in np.array_split(samples, math.ceil(len(samples) / _CALIBRATION_BATCH_SIZE)):
                inputs = dict(zip(input_names, session.compute_outputs(batch, input_names), strict=True))
                for layer in layers:
                    statistics[layer.input[1]].add_inputs(inputs[layer.input[0]])
                progress_bar.update_progress(len(batch))
        return statistics


def _create_layer_nodes(layer: onnx.NodeProto, output_name: str) -> list[onnx.NodeProto]:
    """Return standard operators. A runtime fuses the MatMul and its DequantizeLinear inputs."""
    input_name, weight = layer.input
    activation_parameters = ["unit_scale", f"{weight}.zero_point"]
    steps = [
        ("Sub", [f"{weight}.input_mean"]),
        ("Mul", [f"{weight}.input_factor"]),
        ("QuantizeLinear", activation_parameters),
        ("DequantizeLinear", activation_parameters),
        ("MatMul", [f"{layer.name}.dequantized"]),
        ("Add", [f"{layer.name}.bias"]),
    ]
    weight_inputs = [f"{weight}.weights", f"{weight}.weight_scale"]
    nodes = [helper.make_node("DequantizeLinear", weight_inputs, [f"{layer.name}.dequantized"], axis=1)]
    for op_type, operands in steps:
        result_name = output_name if op_type == "Add" else f"{layer.name}.{op_type}"
        nodes.append(helper.make_node(op_type, [input_name, *operands], [result_name]))
        input_name = result_name
    return nodes


def _quantize_layer(weights: np.ndarray, statistics: _InputStatistics) -> tuple[_QuantizedLayer, float]:
    """Quantize (num_inputs, num_outputs) `weights`, and estimate the relative squared output error."""
    mean = statistics.sums / statistics.row_count
    covariance = statistics.products / statistics.row_count - np.outer(mean, mean)
    minima, maxima = statistics.minima - mean, statistics.maxima - mean
    input_ranges = np.maximum(-minima, maxima)
    weight_norms = np.linalg.norm(weights / _clip_small_values(np.abs(weights).max(axis=0)), axis=1)
    input_scale = _clip_small_values(input_ranges) ** _SMOOTHING_STRENGTH
    input_scale /= _clip_small_values(weight_norms) ** (1 - _SMOOTHING_STRENGTH)
    low, high = min((minima / input_scale).min(), 0), (maxima / input_scale).max()
    step = max(high - low, 1e-6) / 255
    input_scale *= step
    scaled_weights = weights * input_scale[:, None]
    weight_scale = np.maximum(np.abs(scaled_weights).max(axis=0), 1e-20) / _MAX_WEIGHT
    layer = _QuantizedLayer(
        input_mean=mean.astype(np.float32),
        input_factor=(1 / input_scale).astype(np.float32),
        zero_point=np.array(round(-low / step), np.uint8),
        weights=_round_weights(
            scaled_weights / weight_scale, covariance / np.outer(input_scale, input_scale)
        ),
        weight_scale=weight_scale.astype(np.float32),
        bias=(mean @ weights).astype(np.float32),
    )
    output_variance = np.sum(weights * (covariance @ weights))
    return layer, float(np.square(scaled_weights).sum() / 12 / max(output_variance, 1e-20))


def _clip_small_values(values: np.ndarray) -> np.ndarray:
    """Bound `values` from below, so that a constant or unused channel gets a finite scale."""
    return np.maximum(values, 1e-4 * values.max() + 1e-12)


def _round_weights(weights: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Round (num_inputs, num_outputs) `weights`, given the (num_inputs, num_inputs) `covariance`."""
    variances = covariance.diagonal()
    damping = _COVARIANCE_DAMPING * variances.mean() + 1
    # Rows are rounded from last to first, so the input with the largest variance comes first.
    order = np.argsort(variances, kind="stable")
    factor = np.linalg.cholesky(covariance[np.ix_(order, order)] + damping * np.eye(len(order)))
    feedback = np.ascontiguousarray((factor / factor.diagonal()).T)
    targets = weights[order]
    errors = np.zeros_like(targets)
    rounded_weights = np.empty(weights.shape, np.int8)
    for end in range(len(order), 0, -_ROUNDING_BLOCK_SIZE):
        start = max(end - _ROUNDING_BLOCK_SIZE, 0)
        block = targets[start:end] + feedback[start:end, end:] @ errors[end:]
        for index in reversed(range(start, end)):
            row = block[index - start] + feedback[index, index + 1 : end] @ errors[index + 1 : end]
            rounded_weights[order[index]] = rounded_row = np.rint(row).clip(-_MAX_WEIGHT, _MAX_WEIGHT)
            errors[index] = targets[index] - rounded_row
    return rounded_weights
