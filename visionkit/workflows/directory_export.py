"""The `export` workflow for a format that is a directory of files, such as `timm`."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from visionkit.deploy import export_check
from visionkit.deploy.backend import run_inference
from visionkit.deploy.directory_exporter import DirectoryExporter, TrainedModel
from visionkit.deploy.export_result import Export
from visionkit.deploy.exporter import ExportBackend
from visionkit.deploy.torch_backend import TorchBackend
from visionkit.errors import ModelError
from visionkit.prediction import predict_from_logits
from visionkit.provenance.export_samples import SYNTHETIC_CHECK_NOTE, create_fallback_samples, find_samples
from visionkit.recipes.loader import read_recipe
from visionkit.runs import RunDirectory, RunFile
from visionkit.utils.output_files import OutputFile


def export_directory(
    exporter: DirectoryExporter,
    run_directory: RunDirectory,
    run_model: nn.Module,
    path: Path,
    data: Any,
    root: str | os.PathLike[str] | None,
) -> Export:
    model_card = run_directory.read_model_card()
    task = model_card.task
    licences = getattr(run_model, "licences", {}) if _uses_default_weights(run_directory) else {}
    files = exporter.create_files(
        TrainedModel(run_model, model_card, run_directory.read_metrics().get("test"), licences)
    )
    output_files = [OutputFile(path / name, "export", lambda _: exporter.is_export(path)) for name in files]
    _, samples = find_samples(run_directory, model_card, data, root)
    samples = samples or create_fallback_samples(run_directory, model_card, "fp32")
    with tempfile.TemporaryDirectory() as directory:
        for name, content in files.items():
            Path(directory, name).write_bytes(content)
        compute_probabilities = exporter.load_directory(Path(directory))
    # The backend's `logits` are probabilities, because the export applies its own calibration.
    backend = ExportBackend(
        lambda batch: (compute_probabilities(batch), np.empty((len(batch), 0))), model_card
    )
    reference_backend = TorchBackend(run_model, model_card, "cpu")
    probabilities = run_inference(backend, samples.check_inputs, keep_features=False).logits
    run_logits = run_inference(reference_backend, samples.check_inputs, keep_features=False).logits
    predictions = probabilities, task.apply_decision_rule(probabilities, model_card.calibration)
    check = export_check.compare_predictions(
        predict_from_logits(run_logits, model_card), predictions, samples.labels, task
    )
    if not check.is_exact:
        raise ModelError(
            f"The export {export_check.describe_check(check)}, so nothing was written. Use an .onnx file."
        )
    # An interrupted replacement must not leave the old weights beside the new class names.
    output_files[-1].path.unlink(missing_ok=True)
    for output_file, content in zip(output_files, files.values(), strict=True):
        output_file.write_bytes(content)
    notes = [SYNTHETIC_CHECK_NOTE] if samples.labels is None else []
    if task.is_multilabel or model_card.operating_point:
        notes.append("The export returns only probabilities. Apply the decision thresholds that it lists.")
    if model_card.detector or model_card.review:
        notes.append("Out-of-distribution detection and selective prediction are not included.")
    return Export(
        path=path,
        precision="fp32",
        check=check,
        checked_on=samples.check_source,
        size=sum(map(len, files.values())),
        run_size=(run_directory / RunFile.WEIGHTS).stat().st_size,
        seconds=export_check.measure_latency(backend, samples.check_inputs),
        run_seconds=export_check.measure_latency(reference_backend, samples.check_inputs),
        fp32_seconds=None,
        notes=notes,
    )


def _uses_default_weights(run_directory: RunDirectory) -> bool:
    """Return whether training started from the model's pretrained weights, which only the recipe records."""
    if not run_directory.has_file(RunFile.RECIPE):
        return True
    options = read_recipe(run_directory / RunFile.RECIPE).model.options
    return options.get("pretrained", True) and not options.get("weights")
