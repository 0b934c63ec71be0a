"""The `export` workflow: conversion of a run to a validated file or directory."""

import json
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from visionkit.deploy import export_check
from visionkit.deploy.backend import ModelOutputs, run_inference
from visionkit.deploy.directory_exporter import DirectoryExporter
from visionkit.deploy.export_check import ExportCheck
from visionkit.deploy.export_result import Export
from visionkit.deploy.exporter import (
    Candidate,
    ExportBackend,
    Exporter,
    ExportSource,
    find_exporter,
    pack_with_checksum,
)
from visionkit.deploy.onnx.exporter import OnnxExporter
from visionkit.deploy.onnx.latency import measure_single_core_latency
from visionkit.deploy.torch_backend import TorchBackend, load_run_model
from visionkit.deploy.torch_modules import ExportModule
from visionkit.errors import ModelError, OptionError
from visionkit.model_card import ModelCard
from visionkit.provenance.export_samples import (
    SYNTHETIC_CHECK_NOTE,
    ExportSamples,
    create_fallback_samples,
    find_samples,
)
from visionkit.recipes.loader import read_recipe
from visionkit.recipes.schema import ExportConfig
from visionkit.registry import build, names
from visionkit.runs import RunDirectory, RunFile
from visionkit.runs.training_hashes import build_export_hashes
from visionkit.utils import progress
from visionkit.utils.output_files import OutputFile
from visionkit.workflows.directory_export import export_directory

# Smaller latency ratios are within measurement noise.
_MIN_SLOWDOWN_RATIO = 1.05


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    precision: str | None = None,
    format: str | None = None,
    data: Any = None,
    root: str | os.PathLike[str] | None = None,
    model: nn.Module | None = None,
    hashes: bool = True,
) -> Export:
    """Export a run to one file that includes its classes, preprocessing, calibration and OOD detector.

    The export is first compared with the run on validation images. If it loses more than one percentage
    point of accuracy, a more conservative conversion is used or the export fails.

    Args:
        run: A run directory.
        out: The output file, or a directory for the format `timm`. An earlier export there is replaced.
        precision: `fp32`, `fp16` or `int8`. Defaults to the one in the run's recipe, or else `fp32`.
        format: A registered exporter. Defaults to the exporter for the suffix of `out`.
        data: The run's images, if they have moved or were in memory, or another labelled dataset.
        root: The directory of a registered dataset's files.
        model: For a run of an unregistered module, an instance of it.
        hashes: Include perceptual hashes of the run's images, so that `evaluate` can exclude them. Group
            ids, file names and file digests are never included.

    Raises:
        ModelError: No conversion matched the run within tolerance. No file was written.
    """
    run_directory = RunDirectory(Path(run).expanduser())
    path = Path(out).expanduser()
    model_card = run_directory.read_model_card()
    exporter = _resolve_exporter(path, format)
    if isinstance(exporter, DirectoryExporter):
        model_card.reject_cases(f"The format {format}")
        if precision not in (None, "fp32"):
            raise OptionError(f"`precision` must be fp32 for the format {format}; got {precision!r}.")
        run_model = load_run_model(run_directory, model_card, model)
        return export_directory(exporter, run_directory, run_model, path, data, root)
    limits = _read_export_config(run_directory)
    default_precision = limits.precision if limits.precision in exporter.precisions else None
    if (precision := precision or default_precision or exporter.precisions[0]) not in exporter.precisions:
        choices = " or ".join(exporter.precisions)
        raise OptionError(f"`precision` must be {choices} for a {exporter.suffix} file; got {precision!r}.")
    output_file = _create_output_file(path, exporter)
    run_model = load_run_model(run_directory, model_card, model)
    image_index, samples = find_samples(run_directory, model_card, data, root)
    samples = samples or create_fallback_samples(run_directory, model_card, precision)
    reference_backend = TorchBackend(run_model, model_card, "cpu")
    expected_outputs = run_inference(reference_backend, samples.check_inputs, keep_features=True)
    progress.log_message(f"Converting to {precision}")
    module = ExportModule(run_model, model_card.preprocessing, model_card.mirror_average)
    source = ExportSource(module, samples.calibration_inputs)
    # Omit `architecture`: an export does not need it, and its options may contain private paths.
    model_card = replace(model_card, architecture=None)
    candidates = exporter.convert(source, precision)
    candidate, check = _select_candidate(
        candidates, exporter, model_card, samples, expected_outputs, precision
    )
    if not check.is_exact:
        model_card = export_check.scale_detector_threshold(model_card, check.detector_scale)
    training_hashes = build_export_hashes(image_index) if hashes and image_index.train_val_images else None
    content = pack_with_checksum(exporter, candidate.model, replace(model_card, seen=training_hashes))
    backend = ExportBackend(exporter.unpack(content)[1], model_card)
    latency_seconds = export_check.measure_latency(backend, samples.check_inputs)
    del backend  # release the session before the fp32 model is loaded
    fp32_seconds = None
    if precision != "fp32" and "fp32" in exporter.precisions:
        fp32_backend = _create_backend(next(iter(exporter.convert(source, "fp32"))), exporter, model_card)
        fp32_seconds = export_check.measure_latency(fp32_backend, samples.check_inputs)
    notes = [candidate.note] if candidate.note else []
    if fp32_seconds is not None and latency_seconds > _MIN_SLOWDOWN_RATIO * fp32_seconds:
        slowdown = latency_seconds / fp32_seconds
        notes.append(f"On this CPU it is slower than an fp32 export: it takes {slowdown:.1f} times as long.")
    if samples.labels is None:
        notes.append(SYNTHETIC_CHECK_NOTE)
    if model_card.case_model:
        notes.append(
            "This check scores single images. To score cases, run `visionkit evaluate` on the export."
        )
    notes += _list_exceeded_limits(limits, content, exporter, samples.check_inputs)
    output_file.write_bytes(content)
    return Export(
        path=path,
        precision=precision,
        check=check,
        checked_on=samples.check_source if samples.holdout_logits is None else "out-of-fold",
        size=len(content),
        run_size=(run_directory / RunFile.WEIGHTS).stat().st_size,
        seconds=latency_seconds,
        run_seconds=export_check.measure_latency(reference_backend, samples.check_inputs),
        fp32_seconds=fp32_seconds,
        notes=notes,
    )


def _read_export_config(run_directory: RunDirectory) -> ExportConfig:
    if not run_directory.has_file(RunFile.RECIPE):
        return ExportConfig()
    return read_recipe(run_directory / RunFile.RECIPE).export or ExportConfig()


def _list_exceeded_limits(
    limits: ExportConfig, content: bytes, exporter: Exporter, inputs: np.ndarray
) -> list[str]:
    """Return a warning for each of `limits` that the export of (num_samples, ...) `inputs` exceeds."""
    warnings = []
    if limits.max_size and len(content) > 1e6 * limits.max_size:
        warnings.append(f"Warning: the file exceeds the run's max_size of {limits.max_size:g} MB.")
    if limits.max_latency and isinstance(exporter, OnnxExporter):
        latency_ms = measure_single_core_latency(content, inputs)
        if latency_ms > limits.max_latency:
            warnings.append(
                f"Warning: the network takes {latency_ms:.3g} ms on one core of this CPU, which exceeds the "
                f"run's max_latency of {limits.max_latency:g} ms."
            )
    return warnings


def _resolve_exporter(path: Path, format: str | None) -> Exporter | DirectoryExporter:
    exporter: Exporter | None = find_exporter(path) if format is None else build("exporter", format)
    if exporter is None:
        raise OptionError(
            f"No installed exporter supports the suffix of {path.name!r}. Use .onnx, or install the "
            f"format's plugin and select it with --format. Installed: {', '.join(names('exporter'))}."
        )
    return exporter


def _create_output_file(path: Path, exporter: Exporter) -> OutputFile:
    """Return an `OutputFile` for `path`. Requiring `exporter.suffix` prevents overwriting run files."""
    if path.suffix.lower() != exporter.suffix:
        raise OptionError(f"`out` must end in {exporter.suffix} for this format; got {path}.")

    def is_export(existing_path: Path) -> bool:
        try:  # unlike `load`, `unpack` accepts an invalid checksum, so a corrupt export is replaceable
            return "format_version" in json.loads(exporter.unpack(existing_path.read_bytes())[0])
        except ValueError, TypeError:
            return False

    return OutputFile(path, "export", is_export, protect_edits=False)


def _select_candidate(
    candidates: Iterable[Candidate],
    exporter: Exporter,
    model_card: ModelCard,
    samples: ExportSamples,
    expected_outputs: ModelOutputs,
    precision: str,
) -> tuple[Candidate, ExportCheck]:
    """Return the first candidate within the strict tolerance, or else the closest acceptable one."""
    best_candidate: tuple[Candidate, ExportCheck] | None = None
    outcome = "could not be created"
    is_fp32 = precision == "fp32"
    for candidate in candidates:
        outputs = run_inference(
            _create_backend(candidate, exporter, model_card), samples.check_inputs, keep_features=True
        )
        check = export_check.compare_outputs(
            expected_outputs, outputs, samples.labels, model_card, samples.holdout_logits
        )
        if check.is_exact if is_fp32 else check.meets_strict_tolerance:
            return candidate, check
        is_closest = not best_candidate or check.mean_shift < best_candidate[1].mean_shift
        if not is_fp32 and check.is_acceptable and is_closest:
            best_candidate = candidate, check
        outcome = export_check.describe_check(check)
        progress.log_message(f"This attempt {outcome}.")
    if best_candidate is None:
        hint = "Check that the model is deterministic." if is_fp32 else "Use a higher precision."
        raise ModelError(f"The {precision} export {outcome}, so nothing was written. {hint}")
    return best_candidate


def _create_backend(candidate: Candidate, exporter: Exporter, model_card: ModelCard) -> ExportBackend:
    try:
        _, runner = exporter.unpack(exporter.pack(candidate.model, model_card.to_json()))
        return ExportBackend(runner, model_card)
    except ValueError as error:
        raise ModelError(f"The converted model does not run ({error}), so nothing was written.") from error
