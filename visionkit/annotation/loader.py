"""Construction of a `ReviewSession` from the arguments of `review`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from visionkit.annotation import sources
from visionkit.annotation.class_names import (
    add_unknown_labels,
    convert_to_multilabel,
    match_class_name,
    strip_unknown_suffix,
)
from visionkit.annotation.image_pool import build_image_pool
from visionkit.annotation.manifest import ReviewManifest
from visionkit.annotation.model_predictions import predict_image_pool
from visionkit.annotation.rows import Annotation, ManifestRow
from visionkit.annotation.session import ReviewSession
from visionkit.annotation.sources import PathArgument
from visionkit.datasets.options import DatasetOptions
from visionkit.datasets.unlabelled import list_directory_images
from visionkit.deploy.loader import load
from visionkit.errors import DataError, OptionError
from visionkit.tasks import require_classification
from visionkit.tasks.label_parsing import UNKNOWN_SUFFIX
from visionkit.utils import progress
from visionkit.utils.formatting import format_count


def open_review_session(
    data: PathArgument | None,
    labels: PathArgument,
    *,
    unlabelled: PathArgument | None = None,
    model: PathArgument | None = None,
    dataset_options: DatasetOptions | None = None,
    device: str = "auto",
) -> ReviewSession:
    """Open a review session for `data` and `unlabelled`, with its manifest at the path `labels`.

    The images are read first, so that a read failure creates no manifest file.
    """
    manifest = ReviewManifest(labels)
    dataset_options = dataset_options or DatasetOptions()
    if data is None and unlabelled is None and not manifest.rows:
        raise OptionError(f"The manifest {labels} is missing or empty. Pass DATA, --unlabelled DIR, or both.")
    predictor = None if model is None else load(model, device=device)
    if predictor:
        require_classification(predictor.card.task, "`review`")
        predictor.card.reject_cases("`review`")
    dataset_rows, is_multilabel = sources.read_dataset_rows(data, dataset_options)
    is_multilabel |= bool(predictor and predictor.card.task.is_multilabel and not dataset_options.task)
    unlabelled_rows = []
    if unlabelled is not None:
        image_paths = list_directory_images(unlabelled)
        unlabelled_rows = sources.create_unlabelled_rows(image_paths, unlabelled, dataset_options)
    source_rows = {row.id: row for row in sources.persist_cached_images(dataset_rows, manifest.path)}
    source_rows |= {row.id: row for row in unlabelled_rows if row.id not in source_rows}
    if not (rows := source_rows | manifest.rows):
        raise DataError(f"There are no images to review in `data` ({data}). Add images or pass `unlabelled`.")
    image_pool = build_image_pool(
        [*rows.values()], device, predictor.card.preprocessing if predictor else None
    )
    new_names = manifest.resolve_renames()
    model_classes = [new_names.get(name, name) for name in predictor.classes] if predictor else []
    with manifest.acquire_lock():
        _merge_into_manifest(manifest, source_rows, model_classes, is_multilabel or manifest.is_multilabel)
    if not (predictor and model):
        return ReviewSession(manifest, image_pool)
    pool_rows = [manifest.rows.get(row_id, rows[row_id]) for row_id in image_pool.row_ids]
    predictions = predict_image_pool(predictor, model, image_pool, pool_rows, manifest.classes)
    return ReviewSession(manifest, image_pool, predictions)


def _merge_into_manifest(
    manifest: ReviewManifest,
    source_rows: dict[str, ManifestRow],
    model_classes: Sequence[str],
    is_multilabel: bool,
) -> None:
    """Save the new images and labels of `source_rows`, and `model_classes`, to `manifest`."""
    resolved_labels = {}
    for label in {label for row in source_rows.values() for label in row.annotation.labels or ()}:
        name = strip_unknown_suffix(label) if is_multilabel else label
        resolved_labels[label] = match_class_name(manifest.classes, name) + label[len(name) :]
    resolved_rows = dict(source_rows)
    for row_id, row in source_rows.items():
        if row.annotation.labels:
            labels = tuple(resolved_labels[label] for label in row.annotation.labels)
            resolved_rows[row_id] = replace(row, annotation=row.annotation._replace(labels=labels))
    new_rows = _find_new_rows(manifest, resolved_rows)
    new_labels = {name for row in new_rows for name in row.annotation.labels or ()}
    existing_classes = [*manifest.classes, *new_labels]
    classes = [*manifest.classes, *(match_class_name(existing_classes, name) for name in model_classes)]
    if is_multilabel:
        new_rows = _mark_unobserved_classes(manifest, resolved_rows, new_rows, classes)
    manifest.save(new_rows, is_multilabel=is_multilabel, classes=classes)


def _mark_unobserved_classes(
    manifest: ReviewManifest,
    source_rows: dict[str, ManifestRow],
    new_rows: list[ManifestRow],
    classes: list[str],
) -> list[ManifestRow]:
    """Return the rows to save, with each class that a row was not annotated for marked as unknown."""
    converted_rows = [] if manifest.is_multilabel else convert_to_multilabel(manifest)
    old_rows = manifest.rows | {row.id: row for row in converted_rows}
    source_classes = _collect_classes(source_rows.values())
    all_classes = {*classes, *_collect_classes(new_rows)}
    added_classes = all_classes - {*manifest.classes, *_collect_classes(old_rows.values())}
    changed_rows = []
    for row_id, row in old_rows.items():
        labels = source_rows[row_id].annotation.labels if row_id in source_rows else None
        absent_classes = set() if labels is None else source_classes - {*map(strip_unknown_suffix, labels)}
        annotation = add_unknown_labels(row.annotation, added_classes - absent_classes)
        if annotation != manifest.rows[row_id].annotation:
            changed_rows.append(replace(row, annotation=annotation))
    unknown_classes = all_classes - source_classes
    return changed_rows + [
        replace(row, annotation=add_unknown_labels(row.annotation, unknown_classes)) for row in new_rows
    ]


def _collect_classes(rows: Iterable[ManifestRow]) -> set[str]:
    return {strip_unknown_suffix(label) for row in rows for label in row.annotation.retained_labels or ()}


def _find_new_rows(manifest: ReviewManifest, source_rows: dict[str, ManifestRow]) -> list[ManifestRow]:
    """Return the rows that `manifest` lacks, and its unannotated rows that `source_rows` labels."""
    new_rows = []
    conflicting_paths = []
    for row_id, row in source_rows.items():
        existing_row = manifest.rows.get(row_id)
        labels, status = row.annotation
        if existing_row is None or (existing_row.annotation == Annotation() and labels is not None):
            new_rows.append(replace(existing_row or row, annotation=row.annotation))
        elif (
            labels is not None
            and existing_row.annotation.status == status
            and _get_positive_labels(existing_row) != _get_positive_labels(row)
        ):
            conflicting_paths.append(row.path)
    if conflicting_paths:
        progress.log_message(
            f"Warning: DATA and {manifest.path} differ on {format_count(len(conflicting_paths), 'image')}, "
            f"such as {conflicting_paths[0]}. The labels in {manifest.path.name} take precedence."
        )
    return new_rows


def _get_positive_labels(row: ManifestRow) -> set[str]:
    return {label for label in row.annotation.labels or () if not label.endswith(UNKNOWN_SUFFIX)}
