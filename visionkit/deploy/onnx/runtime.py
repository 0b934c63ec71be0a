"""ONNX Runtime sessions that use the requested execution provider, with no silent fallback."""

import contextlib
import os
import re
import sys
from typing import Any, NamedTuple

import numpy as np

from visionkit.errors import ModelError, OptionError
from visionkit.utils.resources import get_thread_count

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # must be set before `onnxruntime` is imported
import onnxruntime

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
TENSORRT_PROVIDER = "TensorrtExecutionProvider"
_PROVIDER_BY_DEVICE = {
    "auto": CPU_PROVIDER,
    "cpu": CPU_PROVIDER,
    "cuda": CUDA_PROVIDER,
    "mps": "CoreMLExecutionProvider",
}
_LOG_LEVEL_FATAL = 4


class ExecutionProvider(NamedTuple):
    name: str = CPU_PROVIDER
    device_id: int | None = None


def select_provider(provider: str | None, device: str) -> ExecutionProvider:
    """Resolve `provider` (case-insensitive, suffix optional), or else the default provider of `device`."""
    if not (match := re.fullmatch(r"auto|cpu|mps|cuda(?::(\d+))?", device)):
        raise OptionError(f"`device` must be auto, cpu, mps, cuda or cuda:N; got {device!r}.")
    default_name = _PROVIDER_BY_DEVICE[device.partition(":")[0]]
    requested_name = _normalize_provider_name(default_name if provider is None else provider)
    available_providers = {
        _normalize_provider_name(name): name for name in onnxruntime.get_available_providers()
    }
    if requested_name not in available_providers:
        is_nvidia = requested_name in map(_normalize_provider_name, (CUDA_PROVIDER, TENSORRT_PROVIDER))
        hint = "Replace onnxruntime with onnxruntime-gpu" if is_nvidia else "Install a build that includes it"
        raise OptionError(
            f"ONNX Runtime has no provider {requested_name!r}. "
            f"{hint}, or choose from: {', '.join(available_providers)}."
        )
    name = available_providers[requested_name]
    if (
        device != "auto"
        and name != default_name
        and (name, default_name) != (TENSORRT_PROVIDER, CUDA_PROVIDER)
    ):
        raise OptionError(
            f"`provider` {requested_name} does not support `device` {device}. Omit one of them."
        )
    return ExecutionProvider(name, int(match[1]) if match[1] else None)


def _normalize_provider_name(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")


class OnnxSession:
    """An inference session for a model with one input and the outputs `logits` and `features`.

    Raises:
        ValueError: `content` is not a self-contained ONNX model.
    """

    def __init__(
        self, content: bytes, provider: ExecutionProvider | None = None, *, thread_count: int | None = None
    ) -> None:
        provider = provider or ExecutionProvider()
        # An external tensor has the key "location", preceded by the last byte of its varint length.
        # A byte search avoids importing onnx and parsing the model twice at startup.
        if b"\x08location" in content or b"\x00location" in content:
            raise ValueError("it references external data files")
        # CUDA is the fallback for operators that TensorRT does not support.
        names = [provider.name, CUDA_PROVIDER] if provider.name == TENSORRT_PROVIDER else [provider.name]
        provider_options = {} if provider.device_id is None else {"device_id": provider.device_id}
        if CUDA_PROVIDER in names:  # `preload_dlls` loads pip's CUDA libraries, and may write to stdout
            with contextlib.redirect_stdout(sys.stderr):
                onnxruntime.preload_dlls()
        providers = [(name, provider_options) for name in names]
        try:
            self._session = onnxruntime.InferenceSession(
                content, _create_session_options(thread_count), providers, enable_fallback=False
            )
        except Exception as error:  # ONNX Runtime's errors have no common base class
            if provider.name == CPU_PROVIDER:
                raise ValueError(_format_error(error)) from error
            OnnxSession(content)  # raises ValueError if `content` is invalid on the CPU too
            raise _create_provider_error(provider, _format_error(error)) from error
        # ONNX Runtime drops a provider whose libraries are missing, and only logs a message.
        if provider.name not in self._session.get_providers():
            raise _create_provider_error(provider, "ONNX Runtime could not load it")
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    def __call__(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        logits, features = self.compute_outputs(batch, ["logits", "features"])
        return logits, features

    def compute_outputs(self, batch: np.ndarray, names: list[str]) -> list[np.ndarray]:
        try:
            return self._session.run(names, {"images": batch})
        except Exception as error:
            raise ModelError(
                f"The exported model cannot run on a batch of shape {batch.shape}: {_format_error(error)}"
            ) from error


def _create_session_options(thread_count: int | None) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_LEVEL_FATAL  # errors are also raised as exceptions
    options.intra_op_num_threads = thread_count or get_thread_count()
    # Busy-waiting threads would compete with the image decoding threads for CPU cores.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.load_model_format", "ONNX")
    return options


def _format_error(error: Exception) -> str:
    return " ".join(str(error).split()).split(" : ", 3)[-1][:300].rstrip(".")


def _create_provider_error(provider: ExecutionProvider, reason: str) -> OptionError:
    return OptionError(
        f"The provider {_normalize_provider_name(provider.name)} failed to initialise ({reason}). "
        "Check its driver and libraries, or use the provider cpu."
    )
