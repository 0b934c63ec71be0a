"""Multi-label feedback, stored as images and a CSV table with one row per image."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from filelock import FileLock, Timeout

from visionkit.datasets.label_normalization import find_missing_labels, normalize_class_names
from visionkit.datasets.tabular.reader import read_table
from visionkit.deploy.server.feedback.files import IMAGE_DIRECTORY, VOCABULARY_FILENAME, make_hashed_filename
from visionkit.errors import DataError, OptionError
from visionkit.tasks.label_parsing import LABEL_SEPARATOR, MAX_LABEL_COUNT, UNKNOWN_SUFFIX, format_label_set
from visionkit.utils.class_matching import ClassMatcher
from visionkit.utils.csv_files import write_csv
from visionkit.utils.formatting import shorten_text
from visionkit.utils.storage import write_atomically

_TABLE_FILENAME = "labels.csv"
_MAX_LABEL_LENGTH = 255
_LOCK_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class LabelSelection:
    """The `labels` that a user selected from `displayed_labels`, which default to the model's classes."""

    labels: Sequence[str]
    displayed_labels: Sequence[str] | None = None


@dataclass
class _FeedbackRow:
    """A table row. `label_states` is True for a present label and None for an unknown label."""

    column_values: dict[str, str]
    label_states: dict[str, bool | None]

    def remove_labels(self, labels: set[str]) -> None:
        self.label_states = {name: state for name, state in self.label_states.items() if name not in labels}


class TableFeedbackStore:
    """A store that reads its files on each call, so that manual edits take effect at the next save.

    A vocabulary label that a row does not list is a negative for that row. A new label is therefore marked
    as unknown in every existing row before it is added to the vocabulary file.
    """

    def __init__(self, directory: Path, classes: Sequence[str]) -> None:
        self._directory = directory
        self._classes = classes
        self._matcher = ClassMatcher(classes)
        if (directory / _TABLE_FILENAME).exists():
            with self._lock_directory():
                self._extend_vocabulary(classes)

    def list_new_classes(self) -> list[str]:
        return [name for name in self._read_vocabulary() if name not in self._classes]

    def add_correction(self, content: bytes, file_name: str, correction: LabelSelection) -> dict[str, Any]:
        with self._lock_directory():
            selected_labels, annotated_labels = self._resolve_selection(correction)
            rows, vocabulary = self._extend_vocabulary([*self._classes, *selected_labels])
            image_name = make_hashed_filename(content, file_name)
            # `PureWindowsPath` accepts both slashes and backslashes as separators.
            matching_rows = [
                row for row in rows if PureWindowsPath(row.column_values["path"]).stem == image_name.stem
            ]
            new_row = _FeedbackRow({"path": f"{IMAGE_DIRECTORY}/{image_name}"}, dict.fromkeys(vocabulary))
            row = matching_rows[-1] if matching_rows else new_row
            deselected_labels = set(
                filter(row.label_states.get, annotated_labels - {*selected_labels, *self._classes})
            )
            row.remove_labels(annotated_labels)
            row.label_states |= dict.fromkeys(selected_labels, True)
            rows = [*(other_row for other_row in rows if other_row not in matching_rows), row]
            # Write the image first, so that no row references a missing file.
            (self._directory / IMAGE_DIRECTORY).mkdir(exist_ok=True)
            image_name = Path(PureWindowsPath(row.column_values["path"]).name)
            write_atomically(self._directory / IMAGE_DIRECTORY / image_name, content)
            row.column_values["path"] = f"{IMAGE_DIRECTORY}/{image_name}"
            # Remove the `deselected_labels` that are positive in no row, which are assumed to be typos.
            if unused_labels := {
                label
                for label in deselected_labels
                if not any(other_row.label_states.get(label) for other_row in rows)
            }:
                self._write_vocabulary([label for label in vocabulary if label not in unused_labels])
                for other_row in rows:
                    other_row.remove_labels(unused_labels)
            self._write_rows(rows)
        labels = [label for label in vocabulary if row.label_states.get(label)]
        return {
            "labels": labels,
            "unknown": [label for label, state in row.label_states.items() if state is None],
            "new_labels": [label for label in labels if label not in self._classes],
        }

    def _resolve_selection(self, selection: LabelSelection) -> tuple[list[str], set[str]]:
        """Return the selected labels and all annotated labels, normalised to the table's spelling."""
        vocabulary = [*self._classes, *self.list_new_classes()]
        selected_labels: list[str] = []
        label_count = len(vocabulary) + len(set(selection.labels).difference(vocabulary))
        if label_count > MAX_LABEL_COUNT:
            raise OptionError(
                f"a model can have at most {MAX_LABEL_COUNT:,} labels; got {label_count:,} with `labels`"
            )
        matcher = ClassMatcher(vocabulary)
        for raw_label in selection.labels:
            name = matcher.resolve_label(raw_label)
            if name.endswith(UNKNOWN_SUFFIX) or len(name) > _MAX_LABEL_LENGTH:
                raise OptionError(
                    f"a label cannot end in '{UNKNOWN_SUFFIX}' or have over {_MAX_LABEL_LENGTH} characters; "
                    f"got {shorten_text(name)!r} in `labels`"
                )
            if name not in vocabulary:  # the table reader normalises `1.0` to `1`
                name = normalize_class_names([name], vocabulary)[name]
                vocabulary = [*vocabulary, name]
                matcher = ClassMatcher(vocabulary)
            selected_labels.append(name)
        displayed_labels: Iterable[str] = self._classes
        if selection.displayed_labels is not None:
            displayed_labels = filter(None, map(matcher.find_class, selection.displayed_labels))
        if not (annotated_labels := {*displayed_labels, *selected_labels}):
            raise OptionError(
                "`labels` and `shown` contain no valid label; "
                f"got {shorten_text(selection.labels)} and {shorten_text(selection.displayed_labels)}"
            )
        return selected_labels, annotated_labels

    def _extend_vocabulary(self, labels: Sequence[str]) -> tuple[list[_FeedbackRow], list[str]]:
        """Add `labels` to the vocabulary, and return the rows and the vocabulary. Safe to interrupt."""
        rows = self._read_rows()
        old_vocabulary = self._read_vocabulary()
        row_labels = (label for row in rows for label in row.label_states)
        vocabulary = list(dict.fromkeys([*old_vocabulary, *labels, *row_labels]))
        if new_labels := vocabulary[len(old_vocabulary) :]:
            for row in rows:
                row.label_states = dict.fromkeys(new_labels) | row.label_states
            if rows:
                self._write_rows(rows)
            self._write_vocabulary(vocabulary)
        return rows, vocabulary

    def _read_rows(self) -> list[_FeedbackRow]:
        if not (path := self._directory / _TABLE_FILENAME).exists():
            return []
        if not (self._directory / VOCABULARY_FILENAME).exists():
            raise DataError(f"{_TABLE_FILENAME} is not server feedback: {VOCABULARY_FILENAME} is missing.")
        table = read_table(path)
        if not {"path", "labels"} <= table.columns.keys():
            raise DataError(
                f"{_TABLE_FILENAME} requires the columns 'path' and 'labels'. {table.describe_columns()}"
            )
        label_texts = table.get_column("labels")
        row_tokens = [[*filter(None, map(str.strip, text.split(LABEL_SEPARATOR)))] for text in label_texts]
        all_tokens = set().union(*row_tokens)
        label_by_token = {
            token: self._normalize_label(token.removesuffix(UNKNOWN_SUFFIX)) for token in all_tokens
        }
        return [
            _FeedbackRow(
                {column: values[index] for column, values in table.columns.items()},
                {label_by_token[token]: None if token.endswith(UNKNOWN_SUFFIX) else True for token in tokens},
            )
            for index, tokens in enumerate(row_tokens)
        ]

    def _write_rows(self, rows: list[_FeedbackRow]) -> None:
        """Write the table, preserving manually added columns such as a patient id."""
        columns = (column for row in rows for column in row.column_values)
        header = [*dict.fromkeys(["path", "labels", *columns])]
        records = (row.column_values | {"labels": self._format_labels(row)} for row in rows)
        write_csv(self._directory / _TABLE_FILENAME, header, (map(record.get, header) for record in records))

    def _format_labels(self, row: _FeedbackRow) -> str:
        """Join the labels of `row`, appending `LABEL_SEPARATOR` to an ambiguous single label.

        Otherwise, `solar panel` would be parsed as two labels, and `NaN` as a missing value.
        """
        text = format_label_set(row.label_states)
        is_unambiguous = text in self._classes or (
            text.isalpha() and not find_missing_labels([text], None, [])
        )
        return text + LABEL_SEPARATOR if len(row.label_states) == 1 and not is_unambiguous else text

    def _read_vocabulary(self) -> list[str]:
        try:
            lines = (self._directory / VOCABULARY_FILENAME).read_text("utf-8-sig", "replace").split("\n")
        except FileNotFoundError:
            return []
        return list(dict.fromkeys(self._normalize_label(line) for line in map(str.strip, lines) if line))

    def _write_vocabulary(self, labels: list[str]) -> None:
        write_atomically(self._directory / VOCABULARY_FILENAME, "".join(f"{label}\n" for label in labels))

    def _normalize_label(self, label: str) -> str:
        return self._matcher.find_class(label) or label

    @contextlib.contextmanager
    def _lock_directory(self) -> Iterator[None]:
        """Lock the directory, which multiple servers may share."""
        try:
            with FileLock(self._directory / ".lock", timeout=_LOCK_TIMEOUT_SECONDS):
                yield
        except Timeout:
            raise DataError(
                f"another server has locked the feedback directory for over {_LOCK_TIMEOUT_SECONDS} seconds."
            ) from None
