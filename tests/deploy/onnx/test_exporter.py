import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from torch import nn

from visionkit import build
from visionkit.deploy import ExportSource
from visionkit.deploy.onnx.quantization import generate_fp16_candidates, generate_int8_candidates
from visionkit.deploy.onnx.runtime import OnnxSession
from visionkit.deploy.torch_backend import TorchBackend
from visionkit.deploy.torch_modules import ExportModule
from visionkit.errors import ModelError
from visionkit.images import Preprocessing
from visionkit.model_card import ModelCard


def create_export_source(model, preprocessing):
    samples = np.random.default_rng(0).integers(0, 256, (9, *preprocessing.shape), np.uint8)
    return ExportSource(ExportModule(model, preprocessing), samples)


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def count_initializer_elements(content, data_type):
    tensors = onnx.load_from_string(content).graph.initializer
    return sum(np.prod(tensor.dims) for tensor in tensors if tensor.data_type == data_type)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("simple_convnet", {"in_channels": 1}),
        ("densenet_custom", {"image_size": 32}),
        ("timm/test_resnet", {"image_size": 32, "pretrained": False, "head": "standardized"}),
        ("timm/test_vit", {"image_size": 32, "pretrained": False}),
    ],
)
def test_architecture_converts_in_every_precision(name, options):
    torch.manual_seed(0)
    model = build("model", name, num_classes=3, **options)
    exporter = build("exporter", "onnx")
    source = create_export_source(model, model.spec.preprocessing)
    expected_outputs = TorchBackend(model, ModelCard([], model.spec.preprocessing), "cpu")(source.samples)
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    for precision, tolerance, data_type in [
        ("fp32", 1e-5, onnx.TensorProto.FLOAT),
        ("fp16", 1e-2, onnx.TensorProto.FLOAT16),
        ("int8", 0.1, onnx.TensorProto.INT8),
    ]:
        content = next(exporter.convert(source, precision)).model
        onnx.checker.check_model(content, full_check=True)
        assert count_initializer_elements(content, data_type) > 0.8 * parameter_count
        session = OnnxSession(content)
        for batch_output, single_output, expected in zip(
            session(source.samples), session(source.samples[:1]), expected_outputs, strict=True
        ):
            assert compute_relative_error(batch_output, expected) < tolerance
            assert compute_relative_error(single_output, batch_output[:1]) < 1e-3


def test_graph_with_if_node_is_valid_in_fp16_and_int8():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        branching (uint8[N, 2] images) => (float[N, 2] logits, float[N, 2] features)
        <float[2, 2] weight = {1, 2, 3, 4}, bool condition = {1}> {
            values = Cast<to = 1>(images)
            [layer] product = Gemm(values, weight)
            features = Sqrt(product)
            logits = If<
                then_branch = then_graph () => (float[N, 2] unchanged) { unchanged = Identity(features) },
                else_branch = else_graph () => (float[N, 2] negated) { negated = Neg(features) }
            >(condition)
        }""")
    for candidates in (
        generate_fp16_candidates(model),
        generate_int8_candidates(model, np.arange(8, dtype=np.uint8).reshape(4, 2)),
    ):
        onnx.checker.check_model(next(candidates).model, full_check=True)


@pytest.fixture(scope="module")
def outlier_channel_case():
    """Return the export source, reference logits and exporter for a quantization-sensitive model.

    One unused channel of the first convolution is scaled by 1e6, so it dominates the int8 range.
    """
    torch.manual_seed(0)
    convolutions = [nn.Conv2d(3 if index == 0 else 8, 8, 3, padding=1) for index in range(8)]
    with torch.no_grad():
        for layer in convolutions:
            nn.init.kaiming_normal_(layer.weight)
        convolutions[0].weight[0] *= 1e6
        convolutions[1].weight[:, 0] = 0
    layers = [layer for convolution in convolutions for layer in (convolution, nn.ReLU())]
    source = create_export_source(
        nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 3)), Preprocessing(size=8)
    )
    return source, source.module(torch.tensor(source.samples))[0].numpy(), build("exporter", "onnx")


def test_int8_fallback_excludes_sensitive_layers(outlier_channel_case):
    source, expected, exporter = outlier_channel_case
    candidates = list(exporter.convert(source, "int8"))
    full_int8_error, _, partial_int8_error, weight_only_error = (
        compute_relative_error(OnnxSession(candidate.model)(source.samples)[0], expected)
        for candidate in candidates
    )
    assert full_int8_error > 0.5
    assert max(partial_int8_error, weight_only_error) < 0.1
    assert "3 of 8 layers" in candidates[2].note


def test_int8_weights_cannot_saturate_avx2(outlier_channel_case):
    source, _, exporter = outlier_channel_case
    tensors = onnx.load_from_string(next(exporter.convert(source, "int8")).model).graph.initializer
    weights = [
        onnx.numpy_helper.to_array(tensor) for tensor in tensors if tensor.data_type == onnx.TensorProto.INT8
    ]
    assert max(np.abs(values.astype(int)).max() for values in weights) <= 64


def test_fp16_fallback_handles_weight_overflow(outlier_channel_case):
    source, expected, exporter = outlier_channel_case
    *_, fallback_candidate = exporter.convert(source, "fp16")
    assert compute_relative_error(OnnxSession(fallback_candidate.model)(source.samples)[0], expected) < 0.01


def test_convert_rejects_data_dependent_control_flow(capsys):
    class BranchingModel(nn.Module):
        def forward(self, images):
            return images.mean((2, 3)) if images.sum() > 0 else images.amax((2, 3))

    with pytest.raises(ModelError, match="cannot convert this model"):
        next(
            build("exporter", "onnx").convert(
                create_export_source(BranchingModel(), Preprocessing(size=8)), "fp32"
            )
        )
    assert capsys.readouterr() == ("", "")
