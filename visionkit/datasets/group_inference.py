"""Implicit groups from file paths and DICOM headers."""

import contextlib
import hashlib
import re
from dataclasses import replace
from pathlib import Path

from visionkit.datasets.formats.listing import ImageListing, casefold_text
from visionkit.datasets.options import DatasetOptions
from visionkit.datasets.tabular.column_names import PATIENT_SUBGROUP
from visionkit.images.dicom import read_dicom_header
from visionkit.images.discovery import IMAGE_SUFFIXES
from visionkit.utils.csv_files import normalize_column_name, normalize_id
from visionkit.utils.display_names import create_path_formatter
from visionkit.utils.formatting import format_count

_PATIENT_ID_PATTERN = re.compile(r"(?<![a-z])(patient|subject|participant)[ _-]?(?:id[ _-]?)?0*(\d+)")
# Roboflow names augmented images `ORIGINAL.rf.HASH.EXT`, which identifies the original for any transform.
_AUGMENTED_NAME_PATTERN = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]{20,}\.\w+")
_PLACEHOLDER_ID_PATTERN = re.compile(
    r"anon[a-z]*|unknown|none|n/?a|removed|deidentified|patient ?(id)?|0*|x+"
)
_NON_DICOM_SUFFIXES = IMAGE_SUFFIXES - {".dcm", ".dicom"}


def add_implicit_groups(listing: ImageListing, options: DatasetOptions) -> ImageListing:
    """Group by patient unless groups are specified, and link the augmented copies of each image."""
    link_keys = [
        (match := _AUGMENTED_NAME_PATTERN.fullmatch(path.name)) and f"{path.parent}/{match[1]}/{label}"
        for path, label in zip(listing.paths, listing.labels, strict=True)
    ]
    listing = replace(listing, link_keys=link_keys) if any(link_keys) else listing
    if options.group:
        return listing
    patient_ids = _read_dicom_patient_ids(listing, options)
    source = "their DICOM headers"
    if listing.groups is not None:
        if not any(patient_ids) or normalize_column_name(listing.grouping or "") not in PATIENT_SUBGROUP:
            return replace(listing, link_keys=patient_ids) if any(patient_ids) else listing
        # Use `patient_ids` as the groups, so that leakage checks match other studies of the same patient.
        listing = replace(listing, link_keys=listing.groups, grouping=None)
    if not any(patient_ids):
        patient_ids = _extract_path_patient_ids(listing)
        source = "their paths"
    if not any(patient_ids):
        return listing
    count_text = format_count(len(set(patient_ids) - {None}), "patient")
    message = f"The images are grouped by {source} into {count_text}. To disable grouping, pass --group none."
    return replace(listing, groups=patient_ids, info_messages=[*listing.info_messages, message])


def _extract_path_patient_ids(listing: ImageListing) -> list[str | None]:
    """Extract ids such as `patient007` from the paths, unless the class names match the same pattern."""
    relative_paths = map(
        casefold_text, map(create_path_formatter(map(str, listing.paths)), map(str, listing.paths))
    )
    patient_ids = [
        (match := _PATIENT_ID_PATTERN.search(name)) and match[1] + match[2] for name in relative_paths
    ]
    ids_are_labels = any(_PATIENT_ID_PATTERN.search(casefold_text(label)) for label in set(listing.labels))
    return (
        patient_ids
        if not ids_are_labels and patient_ids.count(None) < len(patient_ids) / 2
        else [None] * len(patient_ids)
    )


def _read_dicom_patient_ids(listing: ImageListing, options: DatasetOptions) -> list[str | None]:
    """Return a hash of each file's patient id, so that no raw id is written to a run's files."""
    header_ids = [
        ("", "") if path.suffix.lower() in _NON_DICOM_SUFFIXES else _read_header_ids(path)
        for path in listing.paths
    ]
    distinct_ids = {patient for patient, _ in header_ids if patient}
    study_ids = {study for _, study in header_ids if study}
    # An anonymiser may assign one PatientID to all files. In that case, group by StudyInstanceUID.
    is_shared_id = len(distinct_ids) == 1 and options.classes is None and len(study_ids) > 1
    names = [
        study if is_shared_id or _PLACEHOLDER_ID_PATTERN.fullmatch(patient) else patient
        for patient, study in header_ids
    ]
    return [f"dicom-{hashlib.sha256(name.encode()).hexdigest()[:12]}" if name else None for name in names]


def _read_header_ids(path: Path) -> tuple[str, str]:
    with contextlib.suppress(Exception):  # decoding reports the corrupt file or missing dependency later
        with path.open("rb") as file:
            header = read_dicom_header(file)
        return normalize_id(str(header.get("PatientID") or "")), str(header.get("StudyInstanceUID") or "")
    return "", ""
