"""The ONNX exporter. Loading its files requires neither torch nor the onnx package."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

from visionkit.deploy.exporter import Candidate, ExportSource, Runner
from visionkit.deploy.onnx.inference_settings import describe_inference
from visionkit.deploy.onnx.runtime import ExecutionProvider, OnnxSession
from visionkit.model_card import ModelCard
from visionkit.registry import register

if TYPE_CHECKING:
    from onnx import ModelProto

MODEL_CARD_KEY = "visionkit"
_INFERENCE_SETTINGS_KEY = "inference"


@register("exporter", "onnx")
class OnnxExporter:
    """One ONNX file in fp32, fp16 or int8, with the model card in its metadata."""

    suffix = ".onnx"
    precisions = ("fp32", "fp16", "int8")

    def __init__(self) -> None:
        self._cached_trace: tuple[ExportSource, ModelProto] | None = None

    def convert(self, source: ExportSource, precision: str) -> Iterator[Candidate]:
        from visionkit.deploy.onnx.tracing import trace_model

        if self._cached_trace is None or self._cached_trace[0] is not source:  # tracing takes seconds
            self._cached_trace = source, trace_model(source)
        model = self._cached_trace[1]
        if precision == "fp32":
            yield Candidate(model.SerializeToString())
            return
        from visionkit.deploy.onnx.quantization import generate_fp16_candidates, generate_int8_candidates

        if precision == "fp16":
            yield from generate_fp16_candidates(model)
        else:
            yield from generate_int8_candidates(model, source.samples)

    def pack(self, model: bytes, card: str) -> bytes:
        import onnx

        model_proto = onnx.load_from_string(model)
        settings = json.dumps(describe_inference(ModelCard.from_json(card, "The model card")), indent=2)
        onnx.helper.set_model_props(model_proto, {MODEL_CARD_KEY: card, _INFERENCE_SETTINGS_KEY: settings})
        return model_proto.SerializeToString()

    def unpack(self, content: bytes, provider: ExecutionProvider | None = None) -> tuple[str, Runner]:
        session = OnnxSession(content, provider)
        if MODEL_CARD_KEY not in session.metadata:
            raise ValueError(
                f"it is an ONNX model, but its metadata has no visionkit model card "
                f"under the key {MODEL_CARD_KEY!r}"
            )
        return session.metadata[MODEL_CARD_KEY], session
