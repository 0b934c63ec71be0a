"""Validation of class names, and unknown labels: classes for which an image has not been annotated."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from visionkit.annotation.manifest import ReviewManifest
from visionkit.annotation.rows import Annotation, ManifestRow
from visionkit.datasets.label_normalization import is_missing_value, is_unlabelled_name
from visionkit.datasets.tabular.review_manifest import STATUS_GIVEN
from visionkit.errors import OptionError
from visionkit.images import natural_key
from visionkit.tasks.label_parsing import LABEL_SEPARATOR, UNKNOWN_SUFFIX
from visionkit.utils.class_matching import ClassMatcher, Tolerance
from visionkit.utils.formatting import shorten_text

MAX_NAME_LENGTH = 100


def resolve_class_name(
    text: str, classes: Sequence[str], is_multilabel: bool, tolerance: Tolerance = Tolerance.CLASS_DEFINITION
) -> str:
    """Return the class that `text` resolves to within `tolerance`, or else the valid name of a new class."""
    name = text if text in classes else ClassMatcher(classes, tolerance).resolve_label(text)
    if name in classes:
        return name
    if len(name) > MAX_NAME_LENGTH:
        raise OptionError(
            f"A class name must have at most {MAX_NAME_LENGTH} characters; got {len(name)} in "
            f"{shorten_text(name, 30)!r}. Choose a shorter name."
        )
    if is_missing_value(name) or is_unlabelled_name(name):
        raise OptionError(f"The class name {name!r} is reserved for missing labels. Choose another name.")
    if is_multilabel and (LABEL_SEPARATOR in name or name.endswith(UNKNOWN_SUFFIX)):
        raise OptionError(
            f"A multi-label class name must not contain {LABEL_SEPARATOR!r} or end in {UNKNOWN_SUFFIX!r}; "
            f"got {name!r}. Choose another name."
        )
    return name


def match_class_name(classes: Sequence[str], name: str) -> str:
    if name in classes:
        return name
    return ClassMatcher(classes, Tolerance.CLASS_DEFINITION).find_class(name) or name


def canonicalize_labels(labels: Sequence[str]) -> tuple[str, ...]:
    superseded_labels = {name + UNKNOWN_SUFFIX for name in labels}
    return tuple(sorted(set(labels) - superseded_labels - {""}, key=natural_key))


def strip_unknown_suffix(label: str) -> str:
    return label.removesuffix(UNKNOWN_SUFFIX)


def add_unknown_labels(annotation: Annotation, classes: Iterable[str]) -> Annotation:
    """Mark `classes` as unknown instead of absent. An annotation without labels is returned unchanged."""
    labels = annotation.retained_labels
    unknown_labels = [name + UNKNOWN_SUFFIX for name in classes]
    if labels is None or not unknown_labels:
        return annotation
    return annotation.replace_labels(canonicalize_labels([*labels, *unknown_labels]))


def rename_labels(annotation: Annotation, new_names: Mapping[str, str]) -> Annotation:
    """Replace each class name that is a key of `new_names`. An empty new name removes the label."""
    mapping = {old + UNKNOWN_SUFFIX: new and new + UNKNOWN_SUFFIX for old, new in new_names.items()}
    mapping |= new_names
    labels = annotation.retained_labels
    if not labels or mapping.keys().isdisjoint(labels):
        return annotation
    return annotation.replace_labels(canonicalize_labels([mapping.get(label, label) for label in labels]))


def have_conflicting_labels(annotations: Iterable[Annotation]) -> bool:
    """Return whether a class is present in one annotation and absent, rather than unknown, in another."""
    label_sets = {frozenset(annotation.labels or ()) for annotation in annotations}
    present_classes = {name for labels in label_sets for name in labels if not name.endswith(UNKNOWN_SUFFIX)}
    return any(
        labels.isdisjoint((name, name + UNKNOWN_SUFFIX)) for labels in label_sets for name in present_classes
    )


def convert_to_multilabel(manifest: ReviewManifest) -> list[ManifestRow]:
    """Return the `STATUS_GIVEN` rows, marking as unknown the classes that occur in none of them."""
    rows = [row for row in manifest.rows.values() if row.annotation.to_included().status == STATUS_GIVEN]
    dataset_classes = {name for row in rows for name in row.annotation.retained_labels or ()}
    added_classes = set(manifest.classes) - dataset_classes
    return [replace(row, annotation=add_unknown_labels(row.annotation, added_classes)) for row in rows]
