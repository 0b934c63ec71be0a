"""The steps that the annotation formats share: locating images, merging files and deriving image labels."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from visionkit.datasets.formats.discovery import find_dataset_files
from visionkit.datasets.formats.listing import select_held_out_split
from visionkit.datasets.formats.protocol import Sample
from visionkit.datasets.formats.source import DataSource, contains_markers
from visionkit.datasets.tabular.path_resolution import AmbiguousPathMessage, resolve_image_paths
from visionkit.datasets.tabular.records import format_cell
from visionkit.datasets.tabular.split_files import select_first_fold
from visionkit.datasets.tabular.table import TextTable, raise_row_errors
from visionkit.errors import DataError
from visionkit.utils.formatting import format_count

_MAX_QUOTED_LENGTH = 80
# CVAT adds these attributes to every frame or region, in each of its export formats.
_EDITOR_ATTRIBUTES = frozenset(("frame", "occluded", "rotation", "keyframe", "outside", "track_id"))


@dataclass(frozen=True)
class ImageAnnotation:
    """What one file states about one image.

    Attributes:
        path: The image's path as the file gives it, and after `locate_images`, its absolute path.
        tags: The image-level labels. None if the file has none for this image.
        objects: The labels of the boxes and other regions. None if regions were not annotated.
        unknown_labels: The labels that are neither present nor known to be absent.
    """

    path: Path
    tags: frozenset[str] | None = None
    objects: frozenset[str] | None = None
    split: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    unknown_labels: frozenset[str] = frozenset()


# Returns the annotations of a file, or None if the file has another format.
type FileParser = Callable[[Path], list[ImageAnnotation] | None]
type AnnotationsByFile = dict[Path, list[ImageAnnotation]]


def read_annotation_files(
    source: DataSource, suffix: str, markers: Sequence[bytes], parse_file: FileParser
) -> AnnotationsByFile:
    """Parse the files that contain all `markers`. Return those that annotate the images of `source`."""
    annotations_by_file = {}
    for path in find_dataset_files(source, suffix):
        if not contains_markers(path, markers):
            continue
        with explain_structure_errors(path):
            annotations = parse_file(path)
        if annotations is None:
            continue
        source.used_files.add(path)
        if not any(annotation.objects for annotation in annotations):  # the labels of a test set are withheld
            annotations = [replace(annotation, objects=None) for annotation in annotations]
        if (located := locate_images(source, path, annotations)) or source.path.is_file():
            annotations_by_file[path] = located
    return _select_first_fold(source, annotations_by_file)


def _select_first_fold(source: DataSource, annotations_by_file: AnnotationsByFile) -> AnnotationsByFile:
    tables = {
        path: TextTable(
            source.format_path(path),
            {},
            [""] * len(annotations),
            paths=[annotation.path for annotation in annotations],
            splits=[annotation.split for annotation in annotations],
        )
        for path, annotations in annotations_by_file.items()
        if annotations
    }
    names = {table.source for table in select_first_fold([*tables.values()], source.warnings)}
    return {
        path: annotations
        for path, annotations in annotations_by_file.items()
        if not annotations or tables[path].source in names
    }


def locate_images(
    source: DataSource, file: Path, annotations: list[ImageAnnotation]
) -> list[ImageAnnotation]:
    """Return the `annotations` whose images are in `source`, with absolute paths and the split of `file`."""
    if not annotations:
        return []
    name = source.format_path(file)
    split = source.infer_split(file)
    base = file.parent.parent if file.parent.name.lower() == "annotations" else file.parent
    columns = {"path": [str(annotation.path) for annotation in annotations]}
    table = TextTable(name, columns, [name] * len(annotations))
    table, errors = resolve_image_paths(
        table, source.root if source.options.root else base, source.path_index, split
    )
    raise_row_errors((name, error) for error in errors.values() if isinstance(error, AmbiguousPathMessage))
    located = [
        replace(annotation, path=path, split=annotation.split or split)
        for row, (annotation, path) in enumerate(zip(annotations, table.paths, strict=True))
        if row not in errors and path in source.image_set
    ]
    if missing_count := len(annotations) - len(located):
        row = next(
            row for row, path in enumerate(table.paths) if row in errors or path not in source.image_set
        )
        hint = " Set the image directory with --root." if source.path.is_file() else ""
        source.warnings.append(
            f"Left out {format_count(missing_count, 'image')} of {name} without a file under {source.root}, "
            f"such as {columns['path'][row][-_MAX_QUOTED_LENGTH:]!r}.{hint}"
        )
    return located


def create_samples(source: DataSource, annotations_by_file: AnnotationsByFile) -> list[Sample]:
    """Return one sample for each image. Its labels are its tags if most images have any, else its objects."""
    annotations = _merge_files(source, annotations_by_file)
    tagged_count = sum(annotation.tags is not None for annotation in annotations)
    object_count = sum(bool(annotation.objects) for annotation in annotations)
    uses_tags = 0 < tagged_count >= object_count / 2
    if tagged_count and any(annotation.objects not in (None, annotation.tags) for annotation in annotations):
        used, unused = ("tags", "regions") if uses_tags else ("regions", "tags")
        source.info_messages.append(f"The labels are those of the {used}; the {unused} were not used.")
    samples = []
    for annotation in annotations:
        labels = annotation.tags if uses_tags else annotation.objects
        # An image without a tag may not have been annotated, so it is negative only on request.
        if labels is None and uses_tags and source.options.is_multilabel and annotation.split != "test":
            labels = frozenset()
        samples.append(
            Sample(
                annotation.path,
                None if labels is None else sorted(labels),
                split=annotation.split,
                columns=annotation.columns,
                unknown_labels=sorted(annotation.unknown_labels - (labels or set())),
            )
        )
    return samples


def _merge_files(source: DataSource, annotations_by_file: AnnotationsByFile) -> list[ImageAnnotation]:
    """Merge the annotations of each image, such as those in a file of all images and in a split's file."""
    merged: dict[Path, tuple[Path, ImageAnnotation]] = {}
    for file, annotations in annotations_by_file.items():
        for new in annotations:
            first_file, old = merged.setdefault(new.path, (file, new))
            if old is new:
                continue
            pairs = ((old.tags, new.tags), (old.objects, new.objects))
            if any(first and second and first != second for first, second in pairs):
                raise DataError(
                    f"{source.format_path(first_file)} and {source.format_path(file)} label "
                    f"{source.format_path(new.path)} differently. Remove one of these annotations, or pass "
                    "the correct file as `data`."
                )
            tags, objects = (second if first is None else first or second or first for first, second in pairs)
            split = select_held_out_split([old.split, new.split])
            columns = {**new.columns, **old.columns}
            unknown_labels = old.unknown_labels | new.unknown_labels
            merged[new.path] = (
                first_file,
                ImageAnnotation(new.path, tags, objects, split, columns, unknown_labels),
            )
    return [annotation for _, annotation in merged.values()]


def collect_attributes(pairs: Iterable[tuple[str, Any]]) -> dict[str, str]:
    """Return the scalar attributes among `(name, value)` pairs that have one value for the whole image."""
    values_by_name: dict[str, set[str]] = {}
    for name, value in pairs:
        if isinstance(value, str | int | float) and value != "" and name not in _EDITOR_ATTRIBUTES:
            values_by_name.setdefault(name, set()).add(format_cell(value))
    return {name: values.pop() for name, values in values_by_name.items() if len(values) == 1}


def parse_label_name(value: Any) -> str:
    if not isinstance(value, str | int) or not str(value).strip():
        raise ValueError(f"a label must be a name or a number; got {value!r}")
    return str(value).strip()


def get_label_name(names: Mapping[str, str], label_id: Any) -> str:
    if format_cell(label_id) not in names:
        raise ValueError(f"the label id {label_id!r} is not among the {len(names):,} declared labels")
    return names[format_cell(label_id)]


@contextlib.contextmanager
def explain_structure_errors(path: Path) -> Iterator[None]:
    """Convert the exceptions of accessing a malformed document to a `DataError` that names `path`."""
    try:
        yield
    except DataError:
        raise
    except KeyError as error:
        raise DataError(f"{path} is invalid: the key {str(error)[:_MAX_QUOTED_LENGTH]} is missing.") from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise DataError(f"{path} is invalid: {str(error)[: 2 * _MAX_QUOTED_LENGTH]}.") from None
