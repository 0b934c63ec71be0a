"""The `drift` workflow: a test of new images against a model's held-out images, with an optional report."""

import os
from typing import Any

from visionkit.deploy import Predictor, load
from visionkit.deploy.drift import DriftResult
from visionkit.errors import translate_import_errors
from visionkit.images import prepare, visible
from visionkit.utils.output_files import OutputFile, create_content_matcher


def drift(
    model: str | os.PathLike[str] | Predictor,
    images: Any,
    *,
    report: str | os.PathLike[str] | None = None,
    device: str = "auto",
) -> DriftResult:
    """Test whether unlabelled images differ from those on which a model was validated.

    Args:
        model: A run directory, an export, or a `Predictor` returned by `load`.
        images: At least 10 images, in any form that `Predictor.predict` accepts.
        report: An HTML file to write. It shows the most shifted of the images that are files.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
    """
    predictor = model if isinstance(model, Predictor) else load(model, device=device)
    if report is None:
        return predictor.detect_drift(images)
    with translate_import_errors("The drift report"):
        from visionkit.report.drift import GENERATOR_TAG, render_drift_report

    output_file = OutputFile(report, "drift report", create_content_matcher(GENERATOR_TAG.encode()))
    result = predictor.detect_drift(images)
    pixels_by_path = {
        path: visible(prepare(path, predictor.preprocessing))
        for path in result.most_shifted
        if isinstance(path, str)
    }
    output_file.write_bytes(render_drift_report(result.summary(), result.checks, pixels_by_path))
    return result
