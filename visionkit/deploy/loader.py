"""Loading of runs and exports for inference."""

from __future__ import annotations

import functools
import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from visionkit.deploy.backend import InferenceBackend
from visionkit.deploy.exporter import ExportBackend, Exporter, find_exporter, has_valid_checksum
from visionkit.deploy.predictor import Predictor
from visionkit.errors import ModelError, OptionError, VisionkitError, translate_import_errors
from visionkit.model_card import ModelCard
from visionkit.runs import RunDirectory, RunFile

if TYPE_CHECKING:
    from torch import nn


def load(
    path: str | os.PathLike[str],
    *,
    model: nn.Module | None = None,
    device: str = "auto",
    provider: str | None = None,
    exact: bool = True,
) -> Predictor:
    """Load a run directory or an export. No stored code is executed, and no network access is required.

    Args:
        path: The run directory or the exported file.
        model: For a run of an unregistered module, an instance to load the weights into.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`. For an export, `auto` is the CPU.
        provider: For an `.onnx` file, an ONNX Runtime execution provider, such as `cuda` or `tensorrt`.
        exact: Compute in float32. If False, a patch model may use bfloat16 or int8, which can change a
            prediction near the decision boundary.
    """
    model_path = Path(path).expanduser()
    if not model_path.is_dir():
        if not model_path.is_file() or (exporter := find_exporter(model_path)) is None:
            reason = "has an unsupported file format" if model_path.exists() else "does not exist"
            raise ModelError(
                f"{model_path} {reason}, so it is not a trained run or an export. "
                "Pass the directory that `train` wrote, or the file that `export` wrote."
            )
        if model is not None:
            raise OptionError(
                f"{model_path} is an export, which includes its model. "
                f"Omit `model`; got {type(model).__name__}."
            )
        return _open_export(model_path, exporter, device, provider)
    if provider is not None:
        raise OptionError(
            f"`provider` requires an .onnx file; {model_path} is a directory. "
            f"Use `device` instead of {provider!r}."
        )
    run_directory = RunDirectory(model_path)
    model_card = run_directory.read_model_card()
    with translate_import_errors("A run directory, unlike an export,"):
        from visionkit.deploy.torch_backend import TorchBackend, load_run_model

    backend = TorchBackend(load_run_model(run_directory, model_card, model), model_card, device, exact=exact)
    return _create_predictor(model_card, backend, run_directory / RunFile.WEIGHTS)


def _open_export(path: Path, exporter: Exporter, device: str, provider: str | None) -> Predictor:
    from visionkit.deploy.onnx.exporter import OnnxExporter
    from visionkit.deploy.onnx.runtime import CPU_PROVIDER, select_provider

    unpack = exporter.unpack
    is_accelerated = is_thread_safe = False
    if isinstance(exporter, OnnxExporter):
        execution_provider = select_provider(provider, str(device))
        unpack = functools.partial(exporter.unpack, provider=execution_provider)
        is_accelerated = execution_provider.name != CPU_PROVIDER
        is_thread_safe = not is_accelerated
    elif provider is not None or device not in ("auto", "cpu"):
        raise OptionError(
            f"A {exporter.suffix} file runs only on the CPU. Omit `device` and `provider`; "
            f"got {device!r} and {provider!r}."
        )
    content = path.read_bytes()
    try:
        card_json, runner = unpack(content)
    except VisionkitError:
        raise
    except ValueError as error:
        raise ModelError(
            f"{path} is corrupt or is not a visionkit export ({error}). Run `visionkit export` again."
        ) from error
    model_card = ModelCard.from_json(card_json, path)
    if not has_valid_checksum(content, model_card):
        raise ModelError(f"{path} fails its checksum: it is corrupt or modified. Export the run again.")
    if model_card.preprocessing and model_card.preprocessing.clahe:
        with translate_import_errors("This model's CLAHE"):
            importlib.import_module("cv2")
    backend = ExportBackend(runner, model_card, is_accelerated=is_accelerated, is_thread_safe=is_thread_safe)
    return _create_predictor(model_card, backend, path)


def _create_predictor(model_card: ModelCard, backend: InferenceBackend, origin: Path) -> Predictor:
    if model_card.case_model is None:
        return Predictor(model_card, backend, origin)
    from visionkit.deploy.case_predictor import CasePredictor  # the table readers are slow to import

    return CasePredictor(model_card, backend, origin)
