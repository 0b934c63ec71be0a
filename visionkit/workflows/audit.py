"""The `audit` workflow: detection of dataset problems before training."""

import os
from pathlib import Path
from typing import Any, Unpack

from visionkit import report
from visionkit.datasets import open_data
from visionkit.datasets.audit.cleaning import CleanManifestWriter
from visionkit.datasets.audit.summary import audit_dataset, list_duplicate_groups
from visionkit.datasets.formats.files import open_unlabelled_dataset
from visionkit.datasets.formats.listing import TooFewClassesError
from visionkit.datasets.options import CASE_OPTIONS, DatasetKeywords, DatasetOptions, check_keywords
from visionkit.pipeline.report_images import create_image_fields
from visionkit.utils.display_names import get_dataset_title
from visionkit.utils.output_files import OutputFile, create_content_matcher

_REPORT_SIGNATURE = "· visionkit report</title>".encode()
_RUN_REPORT_PATTERN = b'<section id="(scores|repeat)"'


def audit(
    data: Any,
    *,
    duplicates: str | None = None,
    out: str | os.PathLike[str] | None = None,
    clean: str | os.PathLike[str] | None = None,
    **options: Unpack[DatasetKeywords],
) -> dict[str, Any]:
    """Find shortcuts, unreadable files, duplicates, label conflicts, leakage, imbalance and size outliers.

    Args:
        data: Any dataset that `train` accepts.
        duplicates: The duplicate matching mode: `near` (the default), `pixels` (no model weights) or `exact`.
        out: An HTML file to write the findings to, with thumbnails.
        clean: A CSV file to write a manifest to, without unreadable files or redundant duplicates.
            Duplicates with conflicting labels are written to `NAME-conflicts.csv`.
        **options: The dataset options in `DatasetKeywords`.

    Returns:
        The object that `audit --json` prints.
    """
    keywords = check_keywords("audit", options)
    is_audit_report = create_content_matcher(_REPORT_SIGNATURE, exclude_pattern=_RUN_REPORT_PATTERN)
    report_file = None if out is None else OutputFile(out, "audit", is_audit_report)
    manifest_writer = CleanManifestWriter(clean) if clean else None
    try:
        dataset = open_data(data, **keywords)
    except TooFewClassesError as error:
        if not isinstance(data, str | os.PathLike) or keywords.keys() & CASE_OPTIONS:
            raise
        dataset = open_unlabelled_dataset(Path(data).expanduser(), DatasetOptions(**keywords))
        dataset.warnings.append(f"This dataset cannot be used for training yet. {error}")
    dataset = dataset.resplit(duplicates=duplicates) if duplicates else dataset
    is_trainable = dataset.task.is_learnable(dataset.labels[dataset.readable], dataset.num_classes)
    findings = audit_dataset(dataset, split=is_trainable)
    if manifest_writer:
        findings["cleaned"] = manifest_writer.write_manifest(dataset, list_duplicate_groups(dataset))
    if report_file:
        with report_file.stage_write() as temporary_path:
            content = report.ReportContent(
                get_dataset_title(data), audit=findings, **create_image_fields(dataset)
            )
            report.write_report(temporary_path, content)
    return findings
