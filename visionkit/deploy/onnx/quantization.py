"""Quantization of an fp32 ONNX graph to fp16 or int8, with progressively more conservative fallbacks."""

import copy
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxscript import ir

from visionkit.deploy.exporter import Candidate
from visionkit.deploy.onnx.linear_quantization import LinearQuantizer
from visionkit.deploy.onnx.runtime import OnnxSession
from visionkit.deploy.onnx.weights import (
    find_dominant_linear_layers,
    find_quantizable_layers,
    quantize_weights,
)
from visionkit.utils import progress

_CALIBRATION_BATCH_SIZE = 4
_SENSITIVITY_IMAGE_COUNT = 16
_MAX_BLOCK_COUNT = 8
# These operators are quantized if all their inputs are quantized, to avoid dequantizing between layers.
_PASSTHROUGH_OP_TYPES = ("Relu", "Clip", "MaxPool", "Add")


def generate_fp16_candidates(model: onnx.ModelProto) -> Iterator[Candidate]:
    fp16_model = convert_float_to_float16(copy.deepcopy(model), keep_io_types=True)
    yield Candidate(_sort_and_serialize_graph(fp16_model))
    yield Candidate(
        quantize_weights(model, np.float16).SerializeToString(),
        "Arithmetic in fp16 changed the predictions, so the export stores fp16 weights and computes in fp32.",
    )


def generate_int8_candidates(model: onnx.ModelProto, samples: np.ndarray) -> Iterator[Candidate]:
    """Yield candidates that quantize all layers, then all but the most sensitive, then only the weights.

    `samples` holds the calibration inputs, of shape (num_samples, ...).
    """
    if layers := find_quantizable_layers(model):
        linear_layers = find_dominant_linear_layers(model)
        layer_names = [layer.name for layer in linear_layers or layers]
        quantizer = (
            LinearQuantizer(model, linear_layers, samples) if linear_layers else _Quantizer(model, samples)
        )
        yield Candidate(quantizer.quantize_layers(layer_names))
        layer_blocks = quantizer.rank_blocks_by_sensitivity(
            layer_names, min(_MAX_BLOCK_COUNT, len(layer_names))
        )
        for skip_count in (count for count in (1, 3) if count < len(layer_blocks)):
            quantized_names = [name for block in layer_blocks[skip_count:] for name in block]
            yield Candidate(
                quantizer.quantize_layers(quantized_names),
                "To preserve the predictions, the most sensitive "
                f"{len(layer_names) - len(quantized_names)} of {len(layer_names)} layers were not quantized.",
            )
    yield Candidate(
        quantize_weights(model, np.int8).SerializeToString(),
        "Arithmetic in int8 changed the predictions, so the export stores int8 weights and computes in fp32: "
        "it is smaller than an fp32 export, but no faster.",
    )


def _sort_and_serialize_graph(model: onnx.ModelProto) -> bytes:
    """Sort `model` topologically and serialize it. ONNX Runtime's sort ignores the inputs of loop bodies."""
    ir_model = ir.from_proto(model)
    ir_model.graph.sort()
    return ir.to_proto(ir_model).SerializeToString()


class _CalibrationReader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, samples: np.ndarray) -> None:
        self._batches = iter(np.array_split(samples, max(1, len(samples) // _CALIBRATION_BATCH_SIZE)))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(({"images": batch} for batch in self._batches), None)


class _Quantizer:
    """A static int8 quantizer that calibrates activation ranges once, for any subset of layers."""

    def __init__(self, model: onnx.ModelProto, samples: np.ndarray) -> None:
        self._sensitivity_samples = samples[:_SENSITIVITY_IMAGE_COUNT]
        self._model = onnx.shape_inference.infer_shapes(model)
        self._op_types = [*{node.op_type for node in find_quantizable_layers(model)}, *_PASSTHROUGH_OP_TYPES]
        with tempfile.TemporaryDirectory() as directory:
            onnx.save(self._model, model_path := Path(directory, "model.onnx"))
            augmented_path = str(Path(directory, "augmented.onnx"))
            # Average each batch's min and max, because one outlier would increase the quantization step.
            calibrator = quantization.create_calibrator(
                model_path, self._op_types, augmented_path, extra_options={"moving_average": True}
            )
            calibrator.collect_data(_CalibrationReader(samples))
            self._activation_ranges = calibrator.compute_data()

    def quantize_layers(self, layers: Sequence[str]) -> bytes:
        quantizer = quantization.QDQQuantizer(
            copy.deepcopy(self._model),
            per_channel=True,
            # Use 7-bit weights: 8-bit weights can saturate the accumulator on AVX2 CPUs without VNNI.
            reduce_range=True,
            weight_qType=quantization.QuantType.QInt8,
            activation_qType=quantization.QuantType.QUInt8,
            tensors_range=copy.deepcopy(self._activation_ranges),
            nodes_to_quantize=self._add_passthrough_nodes(layers),
            nodes_to_exclude=[],
            op_types_to_quantize=self._op_types,
            # Do not quantize MatMul outputs: in a transformer, the next operator computes in floating point.
            extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"]},
        )
        quantizer.quantize_model()
        return _sort_and_serialize_graph(quantizer.model.model)

    def rank_blocks_by_sensitivity(self, layers: list[str], block_count: int) -> list[list[str]]:
        """Return `block_count` runs of `layers`, by descending logit error when quantized individually."""
        samples = self._sensitivity_samples
        blocks = [block.tolist() for block in np.array_split(layers, block_count)]
        expected_logits = OnnxSession(self._model.SerializeToString())(samples)[0]
        errors = []
        with progress.ProgressBar("Finding sensitive layers", len(blocks), unit="block") as progress_bar:
            for block in blocks:
                logits = OnnxSession(self.quantize_layers(block))(samples)[0]
                errors.append(np.square(logits - expected_logits).mean())
                progress_bar.update_progress(1)
        return [blocks[index] for index in np.argsort(errors, kind="stable")[::-1]]

    def _add_passthrough_nodes(self, layers: Sequence[str]) -> list[str]:
        node_names = []
        quantized_tensors: set[str] = set()
        for node in self._model.graph.node:
            inputs = node.input if node.op_type == "Add" else node.input[:1]
            is_passthrough = node.op_type in _PASSTHROUGH_OP_TYPES and quantized_tensors.issuperset(inputs)
            if node.name in layers or is_passthrough:
                node_names.append(node.name)
                if node.op_type != "MatMul":
                    quantized_tensors.add(node.output[0])
        return node_names
