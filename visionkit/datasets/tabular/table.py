"""A table of text cells, and the reporting of errors in its rows."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from visionkit.datasets.formats.listing import format_quoted_names, normalize_unicode
from visionkit.errors import DataError
from visionkit.utils.csv_files import normalize_column_name, unescape_cell
from visionkit.utils.formatting import format_count, shorten_text

_MAX_REPORTED_ERRORS = 5
_MAX_MESSAGE_LENGTH = 500
_DUPLICATE_COLUMN_MARKER = ", again in column "


@dataclass(frozen=True)
class TextTable:
    """A column-oriented table. Each list has one entry per row.

    Attributes:
        source: The table's name in messages.
        columns: The cells, by column name.
        row_locations: Each row's location, such as `labels.csv, line 7`.
        duplicate_keys: The normalized names that occur more than once in the header.
        image_column: After path resolution, the name of the image column, which is removed from `columns`.
        paths: After path resolution, each row's image file.
        splits: After path resolution, the split that the table's file name or directory implies.
    """

    source: str
    columns: dict[str, list[str]]
    row_locations: list[str]
    duplicate_keys: frozenset[str] = frozenset()
    image_column: str = ""
    paths: list[Path] = field(default_factory=list)
    splits: list[str | None] = field(default_factory=list)

    @classmethod
    def from_rows(cls, source: str, header: Sequence[str], rows: Iterable[tuple[str, Sequence[str]]]) -> Self:
        """Build a table from `(location, cells)` pairs, skipping empty rows and repeated headers."""
        rows = [(f"{source}, {line}", row) for line, row in rows if "".join(row).strip() and row != header]
        message = "there are more cells than columns. Quote any text that contains the delimiter"
        raise_row_errors((location, message) for location, row in rows if "".join(row[len(header) :]).strip())
        columns: dict[str, list[str]] = {}
        first_indices: dict[str, int] = {}
        for index, name in enumerate(normalize_unicode(unescape_cell(name.strip())) for name in header):
            if not name:
                continue
            if first_indices.setdefault(normalize_column_name(name), index) != index:
                name = f"{name}{_DUPLICATE_COLUMN_MARKER}{index + 1}"
            columns[name] = [unescape_cell(row[index].strip()) if index < len(row) else "" for _, row in rows]
        keys = map(normalize_column_name, header)
        duplicate_keys = {key for index, key in enumerate(keys) if first_indices.get(key, index) != index}
        return cls(source, columns, [location for location, _ in rows], frozenset(duplicate_keys))

    def __len__(self) -> int:
        return len(self.row_locations)

    def find_columns(self, names: Iterable[str]) -> list[str]:
        """Return the columns whose normalized names match `names`, in the order of `names`."""
        column_by_key = {normalize_column_name(column): column for column in self.columns}
        return [column_by_key[key] for key in map(normalize_column_name, names) if key in column_by_key]

    def get_column(self, name: str) -> list[str]:
        """Return the Unicode-normalized cells of the column `name`, or raise if that name is duplicated."""
        if normalize_column_name(name) in self.duplicate_keys:
            raise DataError(f"{self.source} has multiple columns named {name!r}. Keep only one.")
        return [normalize_unicode(cell) for cell in self.columns[name]]

    def select_rows(self, rows: Sequence[int]) -> Self:
        return replace(
            self,
            columns={name: [cells[row] for row in rows] for name, cells in self.columns.items()},
            row_locations=[self.row_locations[row] for row in rows],
            paths=self.paths and [self.paths[row] for row in rows],
            splits=self.splits and [self.splits[row] for row in rows],
        )

    def drop_columns(self, names: Sequence[str]) -> Self:
        columns = {name: cells for name, cells in self.columns.items() if name not in names}
        return replace(self, columns=columns)

    def demote_header(self) -> Self:
        """Convert the header to the first data row, for a file that has no header."""
        columns = {
            f"column {number}": [get_header_text(name), *cells]
            for number, (name, cells) in enumerate(self.columns.items(), 1)
        }
        row_locations = [f"{self.source}, line 1", *self.row_locations]
        return replace(self, columns=columns, row_locations=row_locations, duplicate_keys=frozenset())

    def describe_columns(self) -> str:
        return f"Its columns are {format_quoted_names(filter(None, [self.image_column, *self.columns]), 30)}."


def get_header_text(column: str) -> str:
    """Return the name of `column` as it is in the file, without the suffix that makes it unique."""
    return column.partition(_DUPLICATE_COLUMN_MARKER)[0]


def raise_row_errors(errors: Iterable[tuple[str, str]]) -> None:
    """Raise a `DataError` that lists the `(location, message)` pairs in `errors`, if there are any."""
    errors = iter(errors)
    reported_errors = itertools.islice(errors, _MAX_REPORTED_ERRORS)
    lines = [
        f"{location}: {shorten_text(message, _MAX_MESSAGE_LENGTH)}." for location, message in reported_errors
    ]
    if remaining_count := sum(1 for _ in errors):
        lines.append(f"There are errors in {format_count(remaining_count, 'more row')}.")
    if lines:
        raise DataError("\n".join(lines))
