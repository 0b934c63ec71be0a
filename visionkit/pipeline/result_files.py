"""Output files common to runs and evaluations: predictions, findings, the report and `metrics.json`."""

import dataclasses
import platform
from importlib import metadata
from typing import Any

from visionkit import __version__, report
from visionkit.model_card import FORMAT_VERSION
from visionkit.pipeline.run import Run
from visionkit.pipeline.subgroup_scores import encode_subgroup_metrics
from visionkit.provenance.prediction_tables import write_prediction_table
from visionkit.runs import RunDirectory, RunFile
from visionkit.runs.findings_table import write_findings
from visionkit.tasks import infer_stored_task
from visionkit.utils.schema import encode_record

MASK_CAVEAT = "inflated by mask blending, which leaks the label"
_FILE_BY_REPORT_SECTION = {
    "mistakes": RunFile.PREDICTIONS,
    "suspects": RunFile.SUSPECT_LABELS,
    "audit": RunFile.FINDINGS,
    "scores": RunFile.METRICS,
    "history": RunFile.HISTORY,
}
_LIBRARIES = ("torch", "torchvision", "timm", "numpy", "pillow", "albumentations")


def write_result_files(
    output_directory: RunDirectory,
    content: report.ReportContent,
    metrics: dict[str, Any],
    *,
    has_report: bool = True,
) -> Run:
    """Write the report, the findings, the predictions and, last, `metrics.json`."""
    library_versions = {name: metadata.version(name) for name in _LIBRARIES}
    versions = {"visionkit": __version__, "python": platform.python_version(), **library_versions}
    provenance = dataclasses.replace(content.provenance or report.Provenance(), versions=versions)
    if content.audit:
        write_findings(output_directory / RunFile.FINDINGS, content.audit, content.label_of)
    if has_report:
        report.write_report(
            output_directory / RunFile.REPORT,
            dataclasses.replace(content, provenance=provenance, detail_files=_FILE_BY_REPORT_SECTION),
        )
    test_metrics = None
    if results := content.results:
        write_prediction_table(output_directory / RunFile.PREDICTIONS, results)
        test_metrics = results.scores.to_dict() | (
            {"caveat": content.score_caveat} if content.score_caveat else {}
        )
        operating_points = [
            {"positive": point.positive, "threshold": point.threshold}
            | {"target": {"sensitivity": point.sensitivity, "specificity": point.specificity}}
            | point.scores.to_dict()
            for point in results.operating_points
        ]
        if operating_points:
            test_metrics["operating_point"] = operating_points[0]
        if len(operating_points) > 1:
            test_metrics["operating_points"] = operating_points
        if results.thresholds:
            test_metrics["thresholds"] = dict(zip(test_metrics["classes"], results.thresholds, strict=True))
        if results.review_rule and results.selective_scores:
            test_metrics["review"] = {
                "target": results.review_rule.accuracy,
                "threshold": results.review_rule.threshold,
            } | encode_record(results.selective_scores)
        metrics = encode_subgroup_metrics(results) | metrics
    task = content.task
    if task.name != infer_stored_task([task.label_column]).name:
        metrics = metrics | {"task": task.name}
    if content.unit != "image":
        metrics = metrics | {"unit": content.unit}
    output_directory.write_metrics(
        {"format_version": FORMAT_VERSION, "test": test_metrics, **metrics, "versions": versions}
    )
    return Run(output_directory.path, output_directory.read_metrics(), content.history)  # type: ignore[arg-type]
