"""The review manifest: the only persistent state. Each edit is applied to the file's current contents."""

import contextlib
import csv
import dataclasses
import io
import json
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from visionkit.annotation.rows import Annotation, ManifestRow
from visionkit.datasets.formats.listing import UNLABELLED, normalize_unicode
from visionkit.datasets.tabular.review_manifest import STATUS_COLUMN, is_unlabelled_cell, split_label_cell
from visionkit.errors import DataError, OptionError
from visionkit.images import natural_key
from visionkit.tasks.label_parsing import LABEL_SEPARATOR, UNKNOWN_SUFFIX
from visionkit.utils.csv_files import encode_csv, format_csv, unescape_cell
from visionkit.utils.formatting import shorten_text
from visionkit.utils.output_files import OutputFile
from visionkit.utils.storage import replace_atomically, shorten_name, write_atomically

_LOCK_TIMEOUT_SECONDS = 10
_MAX_HEADER_LENGTH = 2**20


class ReviewManifest:
    """A CSV file of images and their annotations.

    Attributes:
        rows: The rows by id, in file order.
        classes: The classes in the order of their keyboard shortcuts. A hidden file next to the manifest
            stores this order, including the classes that have no image yet.
        rename_history: The name that replaced each name, stored in the same hidden file.
        version: A counter that is incremented on each save and each reload of an externally modified file.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = OutputFile(path, "manifest of `review`", _is_manifest_file).path
        if self.path.suffix.lower() != ".csv":
            raise OptionError(f"`labels` must be a file name that ends in .csv; got {self.path.name}.")
        self.rows: dict[str, ManifestRow] = {}
        self.classes: list[str] = []
        self.rename_history: dict[str, str] = {}
        self.is_multilabel = False
        self.version = 0
        self._base_directory = self.path.parent.resolve()
        self._resolved_path = self.path.resolve()
        hidden_name = f".{self._resolved_path.name}"
        lock_path = self._resolved_path.with_name(shorten_name(hidden_name, ".lock"))
        self._lock = FileLock(lock_path, timeout=_LOCK_TIMEOUT_SECONDS)
        self._class_file_path = self._resolved_path.with_name(shorten_name(hidden_name, ".classes"))
        self._columns: list[str] = []
        self._content: bytes | None = None
        self._cached_lines: dict[str, str] = {}  # by row id; formatting all rows per save is too slow
        self._path_strings: dict[str, str] = {}  # the original text of the `path` column, by row id
        self.reload_if_changed()

    def resolve_renames(self) -> dict[str, str]:
        """Return the current class for each former class name, which open pages and models still use."""
        new_names = {}
        for old_name in self.rename_history.keys() - self.classes:
            name = old_name
            remaining_history = dict(self.rename_history)  # the history can contain cycles
            while name in remaining_history and name not in self.classes:
                name = remaining_history.pop(name)
            if name in self.classes:
                new_names[old_name] = name
        return new_names

    def reload_if_changed(self) -> None:
        """Load external changes. If the file was deleted, keep the rows so that `save` restores it."""
        content = self._resolved_path.read_bytes() if self._resolved_path.exists() else b""
        if content and content != self._content:
            self._parse_content(content)
            self.version += 1

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Acquire the inter-process lock and reload the file. Call `save` only while holding this lock."""
        self._resolved_path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with self._lock:
                self.reload_if_changed()
                yield
        except Timeout:
            raise DataError(
                f"Timed out waiting to lock {self.path} after {_LOCK_TIMEOUT_SECONDS} seconds. "
                "Stop the other `review` process."
            ) from None

    def save(
        self,
        changed_rows: Iterable[ManifestRow] = (),
        *,
        is_multilabel: bool | None = None,
        classes: list[str] | None = None,
        renames: dict[str, str] | None = None,
    ) -> None:
        """Rewrite the file with `changed_rows` merged in. On failure, this object is unchanged."""
        updated_rows = {row.id: row for row in changed_rows}
        if is_multilabel is None:
            is_multilabel = self.is_multilabel
        updated_columns = (name for row in updated_rows.values() for name in row.column_values)
        columns = list(dict.fromkeys([*self._columns, *updated_columns]))
        rows = self.rows | updated_rows
        is_same_schema = columns == self._columns and is_multilabel == self.is_multilabel
        lines = dict(self._cached_lines) if is_same_schema else {}
        for row_id, row in rows.items():
            if row_id in updated_rows or row_id not in lines:
                lines[row_id] = self._format_row(row, columns, is_multilabel)
        header = format_csv(["path", "labels" if is_multilabel else "label", STATUS_COLUMN, *columns], [])
        content = encode_csv(header + "".join(lines[row_id] for row_id in rows))
        classes = _extend_classes(self.classes if classes is None else classes, updated_rows.values())
        with replace_atomically(self._resolved_path) as temporary_path:
            temporary_path.write_bytes(content)
            if self._resolved_path.exists():
                shutil.copymode(self._resolved_path, temporary_path)
        rename_history = self.rename_history | (renames or {})
        if (classes, rename_history) != self._read_class_file():
            with contextlib.suppress(OSError):  # non-fatal: the manifest file is already saved
                write_atomically(self._class_file_path, json.dumps([*classes, *rename_history.items()]))
        self.rows = rows
        self.is_multilabel = is_multilabel
        self.classes = classes
        self.rename_history = rename_history
        self._columns = columns
        self._cached_lines = lines
        self._content = content
        self.version += 1

    def _format_row(self, row: ManifestRow, columns: list[str], is_multilabel: bool) -> str:
        labels, status = row.annotation
        # In a multi-label manifest, an empty cell means that all labels are absent.
        unlabelled_text = UNLABELLED if is_multilabel else ""
        label_text = unlabelled_text if labels is None else LABEL_SEPARATOR.join(labels)
        path_string = self._path_strings.get(row.id) or self._format_path(row.path)
        return format_csv(
            [path_string, label_text, status, *(row.column_values.get(name, "") for name in columns)], []
        )

    def _format_path(self, path: Path) -> str:
        """Make `path` relative (relocatable) if it has the same top-level directory as the manifest."""
        if path.parts[:2] != self._base_directory.parts[:2]:
            return str(path)
        relative_path = Path(os.path.relpath(path, self._base_directory)).as_posix()
        return f"./{relative_path}" if relative_path[0].isspace() else relative_path

    def _parse_content(self, content: bytes) -> None:
        header, records = _parse_records(content, self.path)
        is_multilabel = "labels" in header
        rows = {}
        path_strings = {}
        path_counts = Counter[str]()
        for record in records:
            path_string = record.pop("path").strip()
            label_text = normalize_unicode(record.pop("labels" if is_multilabel else "label").strip())
            path = os.path.normpath(os.path.join(self._base_directory, path_string))
            if "\\" in path_string and not os.path.isfile(path):
                path = os.path.normpath(os.path.join(self._base_directory, path_string.replace("\\", "/")))
            is_unlabelled = is_unlabelled_cell(label_text) and bool(label_text or not is_multilabel)
            labels = (
                None if is_unlabelled else tuple(split_label_cell(label_text, is_multilabel=is_multilabel))
            )
            annotation = Annotation(labels, record.pop(STATUS_COLUMN).strip())
            row = ManifestRow(Path(path), annotation, record, path_counts[path])
            path_counts[path] += 1
            while row.id in rows:  # the same file, through a symbolic link
                row = dataclasses.replace(row, occurrence_index=row.occurrence_index + 1)
            rows[row.id] = row
            path_strings[row.id] = path_string
        self._columns = [name for name in header if name not in ("path", "label", "labels", STATUS_COLUMN)]
        self.rows = rows
        self.is_multilabel = is_multilabel
        self._path_strings = path_strings
        self._cached_lines = {}
        self._content = content
        class_order, self.rename_history = self._read_class_file()
        self.classes = _extend_classes(class_order, rows.values())

    def _read_class_file(self) -> tuple[list[str], dict[str, str]]:
        """Return the class order and the rename history, from a JSON list of names and [old, new] pairs."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            entries = json.loads(self._class_file_path.read_bytes())
            pairs = [entry for entry in entries if isinstance(entry, list)]
            names = [entry for entry in entries if isinstance(entry, str)]
            return names, {str(old_name): str(new_name) for old_name, new_name in pairs}
        return [], {}


def _extend_classes(classes: list[str], rows: Iterable[ManifestRow]) -> list[str]:
    labels = {label for row in rows for label in row.annotation.labels or ()}
    used_classes = (label for label in labels if not label.endswith(UNKNOWN_SUFFIX))
    return list(dict.fromkeys([*classes, *sorted(used_classes, key=natural_key)]))


def _detect_delimiter(line: str) -> str | None:
    """Return the delimiter of the manifest header `line`, or None. Spreadsheets may use `;` or a tab."""
    for delimiter in ",;\t":
        column_names = set(next(csv.reader([line[:100_000]], delimiter=delimiter), []))
        if {"path", STATUS_COLUMN} <= column_names and len(column_names & {"label", "labels"}) == 1:
            return delimiter
    return None


def _is_manifest_file(path: Path) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return _detect_delimiter(file.readline(_MAX_HEADER_LENGTH).replace("\0", "")) is not None


def _parse_records(content: bytes, path: Path) -> tuple[list[str], list[dict[str, str]]]:
    """Return the header and records. Malformed `content` raises, because `save` would drop skipped cells."""

    def create_error(reason: str) -> DataError:
        return DataError(f"Cannot parse the modified manifest {path}, so it was not overwritten: {reason}.")

    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise create_error(
            f"the encoding is not UTF-8 at byte {error.start}. Save it as 'CSV UTF-8'"
        ) from None
    if not (delimiter := _detect_delimiter(header_line := text.splitlines()[0] if text else "")):
        raise create_error(
            f"the header must contain the columns path, label or labels, and {STATUS_COLUMN}; "
            f"got {shorten_text(header_line)!r}"
        )
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    records = []
    try:
        header = [unescape_cell(name) for name in next(reader)]
        if len(set(header)) < len(header):
            raise create_error(
                f"the header has duplicate or empty column names; got {shorten_text(header)}. "
                "Make each name unique"
            )
        empty_record = dict.fromkeys(header, "")
        for cell_values in filter(any, reader):
            if any(cell_values[len(header) :]):
                raise create_error(
                    f"line {reader.line_num} has more cells than the header; got {len(cell_values)} "
                    f"for {len(header)} columns"
                )
            records.append(empty_record | dict(zip(header, map(unescape_cell, cell_values), strict=False)))
    except csv.Error as error:
        raise create_error(f"check the quotation marks near line {reader.line_num} ({error})") from None
    return header, records
