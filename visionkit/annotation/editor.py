"""Atomic manifest edits: each method saves its changes before returning, or raises and changes nothing."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from visionkit.annotation.class_names import (
    add_unknown_labels,
    canonicalize_labels,
    convert_to_multilabel,
    match_class_name,
    rename_labels,
    resolve_class_name,
    strip_unknown_suffix,
)
from visionkit.annotation.manifest import ReviewManifest
from visionkit.annotation.rows import Annotation, ManifestRow
from visionkit.errors import DataError, OptionError
from visionkit.tasks.label_parsing import UNKNOWN_SUFFIX
from visionkit.utils.class_matching import Tolerance
from visionkit.utils.formatting import format_count, shorten_text


@dataclass(frozen=True)
class AnnotationEdit:
    """A change to one row's annotation.

    Attributes:
        before: The annotation that the page displayed. The edit is rejected if the row has changed since.
        visible_classes: The classes that the page displayed, or None for all classes.
    """

    id: str
    before: Annotation
    after: Annotation
    visible_classes: Sequence[str] | None = None

    def rename_classes(self, new_names: dict[str, str]) -> AnnotationEdit:
        classes = self.visible_classes and [new_names.get(name, name) for name in self.visible_classes]
        return AnnotationEdit(
            self.id, rename_labels(self.before, new_names), rename_labels(self.after, new_names), classes
        )


@dataclass(frozen=True)
class EditTransaction:
    """The edits of one user action, with the class lists before and after the action."""

    edits: list[AnnotationEdit]
    classes_before: list[str]
    classes_after: list[str]
    is_multilabel: bool


class StaleEditError(DataError):
    """Raised for rows that were modified externally after the page loaded them."""

    def __init__(self, rows: list[ManifestRow]) -> None:
        super().__init__(
            "The edit was not saved, because another page or program modified "
            f"{format_count(len(rows), 'row')} of the manifest, such as {rows[0].path.name}. "
            "The page now shows the current annotations."
        )
        self.rows = rows


@dataclass(frozen=True)
class ManifestSnapshot:
    """An immutable view of one manifest version."""

    rows: dict[str, ManifestRow]
    classes: list[str]
    is_multilabel: bool
    version: int
    renamed_classes: dict[str, str]


class ManifestEditor:
    """Thread-safe editor of a `ReviewManifest`."""

    def __init__(self, manifest: ReviewManifest) -> None:
        self._manifest = manifest
        self._lock = threading.Lock()

    def create_snapshot(self) -> ManifestSnapshot:
        with self._lock:
            manifest = self._manifest
            manifest.reload_if_changed()
            return ManifestSnapshot(
                manifest.rows,
                manifest.classes,
                manifest.is_multilabel,
                manifest.version,
                manifest.resolve_renames(),
            )

    def apply_edits(self, edits: Sequence[AnnotationEdit]) -> EditTransaction:
        """Save `edits`. A former class name resolves to the current one, and never creates a class."""
        with self._lock_manifest() as manifest:
            new_names = manifest.resolve_renames()
            edits = [edit.rename_classes(new_names) for edit in edits]
            edits, classes = self._normalize_labels(edits, manifest.classes)
            old_labels = (label for edit in edits for label in edit.before.retained_labels or ())
            if missing_classes := set(classes) - {*manifest.classes, *map(strip_unknown_suffix, old_labels)}:
                raise OptionError(
                    f"The edit was not saved, because the class {min(missing_classes)!r} no longer exists."
                )
            edits = self._rebase_edits(edits, classes)
            self._save_edits(edits, classes)
            return EditTransaction(edits, classes, classes, manifest.is_multilabel)

    def undo_transaction(self, transaction: EditTransaction) -> EditTransaction:
        """Revert `transaction`, keeping classes added after it. Return the inverse transaction, for redo."""
        with self._lock_manifest() as manifest:
            if transaction.is_multilabel != manifest.is_multilabel:
                raise OptionError(
                    "Cannot undo an action from before the multi-label setting was changed: "
                    f"`is_multilabel` was {transaction.is_multilabel}, and is now {manifest.is_multilabel}."
                )
            old_classes, new_classes = transaction.classes_before, transaction.classes_after
            added_classes = [name for name in manifest.classes if name not in old_classes + new_classes]
            current_classes = new_classes + added_classes
            edits = [
                AnnotationEdit(edit.id, edit.after, edit.before, new_classes) for edit in transaction.edits
            ]
            edits, classes = self._normalize_labels(edits, old_classes + added_classes)
            edits = self._rebase_edits(edits, current_classes)
            if not self._can_restore_classes(transaction, edits, added_classes):
                raise OptionError(
                    "Cannot undo this action, because the classes have changed since. The action left "
                    f"{shorten_text(new_classes)}; got {shorten_text(manifest.classes)}. Relabel manually."
                )
            self._save_edits(edits, classes)
            return EditTransaction(edits, current_classes, classes, manifest.is_multilabel)

    def add_class(self, name: str) -> list[AnnotationEdit]:
        """Add a class, and return the edits that mark it as unknown in each labelled multi-label row."""
        with self._lock_manifest() as manifest:
            name = resolve_class_name(name, manifest.classes, manifest.is_multilabel)
            if name in manifest.classes:
                return []
            edits = [
                AnnotationEdit(row.id, row.annotation, add_unknown_labels(row.annotation, [name]))
                for row in manifest.rows.values()
                if manifest.is_multilabel and row.annotation.retained_labels is not None
            ]
            self._save_edits(edits, [*manifest.classes, name])
            return edits

    def rename_class(self, old_name: str, new_name: str) -> EditTransaction:
        """Rename a class, or merge it into an existing one. An empty `new_name` deletes an unused class."""
        with self._lock_manifest() as manifest:
            old_classes = manifest.classes
            if old_name not in old_classes:
                raise OptionError(f"The class {old_name!r} no longer exists. Reload the page.")
            classes = [name for name in old_classes if name != old_name]
            if new_name:
                new_name = resolve_class_name(new_name, classes, manifest.is_multilabel)
            elif any(old_name in (row.annotation.retained_labels or ()) for row in manifest.rows.values()):
                raise OptionError(
                    f"Cannot delete the class {old_name!r}. Relabel its images, including excluded ones."
                )
            renames = {old_name: new_name}
            edits = [
                AnnotationEdit(row.id, row.annotation, annotation)
                for row in manifest.rows.values()
                if (annotation := rename_labels(row.annotation, renames)) != row.annotation
            ]
            if new_name and new_name not in classes:  # a renamed class keeps its index
                classes = [renames.get(name, name) for name in old_classes]
                renames[new_name] = old_name  # takes effect if the rename is undone
            self._save_edits(edits, classes, renames)
            return EditTransaction(edits, old_classes, manifest.classes, manifest.is_multilabel)

    def set_multilabel(self, is_multilabel: bool) -> None:
        with self._lock_manifest() as manifest:
            if is_multilabel == manifest.is_multilabel:
                return
            if is_multilabel:
                for name in manifest.classes:
                    resolve_class_name(name, [], is_multilabel)
                changed_rows = convert_to_multilabel(manifest)
            else:
                changed_rows = _convert_to_single_label(manifest)
            manifest.save(changed_rows, is_multilabel=is_multilabel)

    @contextmanager
    def _lock_manifest(self) -> Iterator[ReviewManifest]:
        with self._lock, self._manifest.acquire_lock():
            yield self._manifest

    def _normalize_labels(
        self, edits: Sequence[AnnotationEdit], existing_classes: list[str]
    ) -> tuple[list[AnnotationEdit], list[str]]:
        """Return `edits` with their labels resolved to class names, and the classes including new ones."""
        is_multilabel = self._manifest.is_multilabel
        classes = list(existing_classes)
        resolved_labels: dict[str, str] = {}
        for label in dict.fromkeys(label for edit in edits for label in edit.after.labels or ()):
            name = strip_unknown_suffix(label) if is_multilabel else label
            classes.append(resolve_class_name(name, classes, is_multilabel, Tolerance.LABEL))
            resolved_labels[label] = classes[-1] + label[len(name) :]
        normalized_edits = []
        for edit in edits:
            if (labels := edit.after.labels) is not None:
                if not is_multilabel and len(labels) != 1:
                    raise OptionError(
                        f"`labels` must have 1 label per image; got {len(labels)}. Enable multi-label mode."
                    )
                labels = canonicalize_labels([resolved_labels[label] for label in labels])
            normalized_edits.append(replace(edit, after=edit.after._replace(labels=labels)))
        return normalized_edits, list(dict.fromkeys(classes))

    def _rebase_edits(self, edits: list[AnnotationEdit], classes: list[str]) -> list[AnnotationEdit]:
        """Rebase `edits` on the current rows, marking concurrently added classes as unknown."""
        rows = self._manifest.rows
        if missing_ids := [edit.id for edit in edits if edit.id not in rows]:
            raise OptionError(
                f"The row {missing_ids[0][:100]!r} is no longer in the manifest. Reload the page."
            )
        if self._manifest.is_multilabel:
            edits = [_mark_added_classes_unknown(edit, rows[edit.id].annotation, classes) for edit in edits]
        # Accepting `edit.after` makes retries idempotent, in case the first response was lost.
        stale_rows = [
            rows[edit.id] for edit in edits if rows[edit.id].annotation not in (edit.before, edit.after)
        ]
        if stale_rows:
            raise StaleEditError(stale_rows)
        return edits

    def _can_restore_classes(
        self, transaction: EditTransaction, edits: list[AnnotationEdit], added_classes: list[str]
    ) -> bool:
        """Return whether the class list can be reverted to `transaction.classes_before`.

        The unchanged classes must still exist, no restored name may match `added_classes`, and no row may
        have a class that the undo removes.
        """
        old_classes, new_classes = set(transaction.classes_before), set(transaction.classes_after)
        annotations = {row_id: row.annotation for row_id, row in self._manifest.rows.items()}
        annotations |= {edit.id: edit.after for edit in edits}
        labels = (label for annotation in annotations.values() for label in annotation.retained_labels or ())
        return (
            (old_classes & new_classes).issubset(self._manifest.classes)
            and all(
                match_class_name(added_classes, name) not in added_classes
                for name in old_classes - new_classes
            )
            and (new_classes - old_classes).isdisjoint(map(strip_unknown_suffix, labels))
        )

    def _save_edits(
        self, edits: list[AnnotationEdit], classes: list[str], renames: dict[str, str] | None = None
    ) -> None:
        changed_rows = [replace(self._manifest.rows[edit.id], annotation=edit.after) for edit in edits]
        self._manifest.save(changed_rows, classes=classes, renames=renames)


def _convert_to_single_label(manifest: ReviewManifest) -> list[ManifestRow]:
    """Return the labelled rows without their unknown labels, since the classes are mutually exclusive."""
    converted_rows = []
    for row in manifest.rows.values():
        if (labels := row.annotation.retained_labels) is not None:
            labels = tuple(label for label in labels if not label.endswith(UNKNOWN_SUFFIX))
            if len(labels) != 1 and not row.annotation.is_excluded:
                raise OptionError(
                    f"Single-label mode requires 1 label per image; {row.path.name} has {len(labels)}. "
                    "Relabel or exclude that image."
                )
            converted_rows.append(replace(row, annotation=row.annotation.replace_labels(labels)))
    return converted_rows


def _mark_added_classes_unknown(
    edit: AnnotationEdit, current_annotation: Annotation, classes: list[str]
) -> AnnotationEdit:
    """Mark the classes that were added after the page loaded the row as unknown in `edit`.

    For a labelled row, the added classes are the new unknown labels in `current_annotation`. Otherwise they
    are the classes that `edit.visible_classes` lacks.
    """
    if (old_labels := edit.before.retained_labels) is None:
        visible_classes = classes if edit.visible_classes is None else edit.visible_classes
        added_classes = set(classes) - {match_class_name(classes, name) for name in visible_classes}
    elif current_annotation == edit.after:
        added_classes = set()
    else:
        old_classes = {*map(strip_unknown_suffix, old_labels)}
        unknown_labels = [
            label for label in current_annotation.retained_labels or () if label.endswith(UNKNOWN_SUFFIX)
        ]
        added_classes = {*map(strip_unknown_suffix, unknown_labels)} - old_classes
    old_annotation = add_unknown_labels(edit.before, added_classes)
    return AnnotationEdit(edit.id, old_annotation, add_unknown_labels(edit.after, added_classes))
