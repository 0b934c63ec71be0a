"""Tracing of a PyTorch module to an fp32 ONNX graph."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import onnx
import torch
from onnx_ir.passes import common as passes

from visionkit import __version__
from visionkit.deploy.exporter import ExportSource
from visionkit.errors import ModelError

_OPSET_VERSION = 20  # the first with a Gelu operator
_MAX_WEIGHT_BYTES = 2**31 - 2**24  # the protobuf size limit, minus space for the graph and the model card


def trace_model(source: ExportSource) -> onnx.ModelProto:
    """Return a self-contained graph from `images` to `logits` and `features`, with a dynamic batch size."""
    weight_bytes = sum(tensor.nbytes for tensor in source.module.state_dict().values())
    if weight_bytes > _MAX_WEIGHT_BYTES:
        raise ModelError(
            f"The model's weights exceed the 2 GB limit of a single ONNX file; got {weight_bytes:,} bytes. "
            "Export a smaller model."
        )
    try:
        with _suppress_output():
            program = torch.onnx.export(
                source.module,
                (torch.tensor(source.samples[:2]),),  # a batch size of 1 would be traced as static
                input_names=["images"],
                output_names=["logits", "features"],
                dynamic_shapes=({0: "batch"},),
                opset_version=_OPSET_VERSION,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise ModelError(
            f"PyTorch cannot convert this model to ONNX: {cause}\n"
            "Its forward method must use tensor operations only, and not branch on their values."
        ) from error
    assert program is not None
    # An ensemble's members may contain the same frozen layers, which are then stored and computed once.
    passes.DeduplicateHashedInitializersPass()(program.model)
    passes.CommonSubexpressionEliminationPass()(program.model)
    passes.RemoveUnusedNodesPass()(program.model)
    model = program.model_proto
    _strip_debug_metadata(model)
    model.producer_name = "visionkit"
    model.producer_version = __version__
    return model


@contextlib.contextmanager
def _suppress_output() -> Iterator[None]:
    """Suppress the converter's printed output, log messages and warnings."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(previous_level)


def _strip_debug_metadata(message: Any) -> None:
    """Remove the stack traces, which contain local paths and source code."""
    for field in message.DESCRIPTOR.fields:
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            value = getattr(message, field.name)
            if not hasattr(value, "DESCRIPTOR"):
                for child in value:
                    _strip_debug_metadata(child)
            elif message.HasField(field.name):
                _strip_debug_metadata(value)
