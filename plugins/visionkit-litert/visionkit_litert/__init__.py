"""A LiteRT (TFLite) exporter for visionkit."""

import contextlib
import io
import threading
from collections.abc import Iterator

import numpy as np

from visionkit.deploy import Candidate, ExportSource, Runner
from visionkit.errors import ModelError

__all__ = ["LiteRTExporter"]

_MODEL_CARD_KEY = b"visionkit"


class LiteRTExporter:
    """Exporter of one .tflite file with float16 weights and the model card in its metadata."""

    suffix = ".tflite"
    precisions = ("fp16",)

    def convert(self, source: ExportSource, precision: str) -> Iterator[Candidate]:
        with contextlib.redirect_stdout(io.StringIO()):  # suppress the converter's progress log
            model = _cast_weights_to_float16(_convert_to_litert(source))
        yield Candidate(model)

    def pack(self, model: bytes, card: str) -> bytes:
        from ai_edge_litert import schema_py_generated as schema
        from ai_edge_litert.tools import flatbuffer_utils

        parsed = flatbuffer_utils.read_model_from_bytearray(bytearray(model))
        buffer = schema.BufferT()
        buffer.data = np.frombuffer(card.encode(), np.uint8)
        entry = schema.MetadataT()
        entry.name = _MODEL_CARD_KEY
        entry.buffer = len(parsed.buffers)
        parsed.buffers.append(buffer)
        parsed.metadata = [*(parsed.metadata or []), entry]
        return bytes(flatbuffer_utils.convert_object_to_bytearray(parsed))

    def unpack(self, content: bytes) -> tuple[str, Runner]:
        from ai_edge_litert import schema_py_generated as schema

        runner = _LiteRTRunner(content)  # validates `content`, so it must precede the parsing below
        model = schema.Model.GetRootAs(content)
        for entry in map(model.Metadata, range(model.MetadataLength())):
            if entry.Name() == _MODEL_CARD_KEY:
                return model.Buffers(entry.Buffer()).DataAsNumpy().tobytes().decode(), runner
        raise ValueError("the LiteRT model has no `visionkit` metadata (classes and preprocessing)")


def _convert_to_litert(source: ExportSource) -> bytes:
    import litert_torch
    import torch

    try:
        # The batch size is 1, because mobile GPU and NPU delegates require static shapes.
        return litert_torch.convert(source.module, (torch.tensor(source.samples[:1]),)).model_content()
    except Exception as error:  # raised by torch.export, JAX or MLIR
        cause = str(error).strip().partition("\n")[0][:300]
        raise ModelError(f"litert-torch cannot convert this model ({cause}). Export it as .onnx.") from error


def _cast_weights_to_float16(model: bytes) -> bytes:
    from ai_edge_quantizer import Quantizer, algorithm_manager, qtyping

    quantizer = Quantizer(bytearray(model))
    quantizer.add_weight_only_config(
        ".*",
        qtyping.TFLOperationName.ALL_SUPPORTED,
        num_bits=16,
        algorithm_key=algorithm_manager.AlgorithmName.FLOAT_CASTING,
    )
    return bytes(quantizer.quantize(enable_progress_bar=False, enable_progress_report=False).quantized_model)


class _LiteRTRunner:
    def __init__(self, content: bytes) -> None:
        from ai_edge_litert.interpreter import Interpreter

        try:
            interpreter = Interpreter(model_content=content)
            interpreter.allocate_tensors()
        except RuntimeError as error:
            raise ValueError(str(error)) from error
        self._signature = interpreter.get_signature_runner()
        self._lock = threading.Lock()  # the server's threads share the interpreter's tensors

    def __call__(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with self._lock:
            outputs = [self._signature(args_0=image[None]) for image in batch]
        logits = np.concatenate([output["output_0"] for output in outputs])
        features = np.concatenate([output["output_1"] for output in outputs])
        return logits, features
