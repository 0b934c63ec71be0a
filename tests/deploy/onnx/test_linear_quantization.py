import numpy as np
import onnx
import onnx.parser
import pytest

from visionkit.deploy.onnx.linear_quantization import _round_weights
from visionkit.deploy.onnx.quantization import generate_int8_candidates
from visionkit.deploy.onnx.runtime import OnnxSession


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected - expected.mean(axis=0))


@pytest.fixture(scope="module")
def token_model():
    """Return a graph with a shared weight, and inputs with outlier, constant and unused channels."""
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 20]>
        tokens (float[N, 5, 16] images) => (float[N, 3] logits, float[N, 80] features) {
            [first] product = MatMul(images, input_weight)
            hidden = Add(product, bias)
            [second] mixed = MatMul(hidden, shared_weight)
            [third] mixed_twice = MatMul(mixed, shared_weight)
            features = Flatten(mixed_twice)
            [head] logits = MatMul(features, head_weight)
        }""")
    rng = np.random.default_rng(0)
    shapes = {"input_weight": (16, 16), "bias": 16, "shared_weight": (16, 16), "head_weight": (80, 3)}
    tensors = {name: rng.normal(0, 0.25, shape).astype(np.float32) for name, shape in shapes.items()}
    samples = rng.normal(size=(32, 5, 16)).astype(np.float32)
    samples[..., :3] = samples[..., :3] * [300, 1, 0] + [0, 500, 7]
    tensors["input_weight"][[0, 3]] *= [[1 / 300], [0]]
    tensors["bias"] -= 500 * tensors["input_weight"][1]
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(value, name) for name, value in tensors.items()
    )
    return model, samples


def test_int8_linear_layers_tolerate_outlier_channels(token_model):
    model, samples = token_model
    expected_logits = OnnxSession(model.SerializeToString())(samples)[0]
    *candidates, _ = generate_int8_candidates(model, samples)
    for candidate, expected_count in zip(candidates, (3, 2), strict=True):
        onnx.checker.check_model(candidate.model, full_check=True)
        graph = onnx.load_from_string(candidate.model).graph
        assert sum(node.op_type == "QuantizeLinear" for node in graph.node) == expected_count
        for tensor in graph.initializer:
            if tensor.data_type == onnx.TensorProto.INT8:  # larger weights can saturate on AVX2
                assert np.abs(onnx.numpy_helper.to_array(tensor).astype(int)).max() <= 64
        session = OnnxSession(candidate.model)
        logits = session(samples)[0]
        assert compute_relative_error(logits, expected_logits) < 0.05
        assert session(samples[:1])[0] == pytest.approx(logits[:1], abs=1e-3)


def test_error_compensation_reduces_output_error_for_correlated_inputs():
    rng = np.random.default_rng(0)
    inputs = 10 * rng.normal(size=(500, 20)) @ rng.normal(size=(20, 100))
    weights = rng.uniform(-60, 60, (100, 8))
    compensated_error, nearest_error = (
        np.linalg.norm(inputs @ (rounded_weights - weights))
        for rounded_weights in (_round_weights(weights, np.cov(inputs.T)), np.rint(weights))
    )
    assert compensated_error < 0.5 * nearest_error
