"""Parsing of table files into a `TextTable`, with delimiter and header detection."""

import contextlib
import csv
import functools
import itertools
import json
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from visionkit.datasets.tabular import column_names, records, size_limits
from visionkit.datasets.tabular.arrow_files import ArrowFile
from visionkit.datasets.tabular.cell_values import resolve_class_indices
from visionkit.datasets.tabular.records import has_image_suffix
from visionkit.datasets.tabular.table import TextTable
from visionkit.datasets.tabular.workbooks import read_workbook
from visionkit.errors import DataError
from visionkit.utils.csv_files import normalize_column_name

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
# These formats are always read completely, regardless of `max_lines`.
DOCUMENT_SUFFIXES = (".json", ".xml", ".parquet", *_WORKBOOK_SUFFIXES)
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", *DOCUMENT_SUFFIXES)
_DELIMITERS = ",;\t| "
_PREVIEW_ROW_COUNT = 30
_JSON_CHUNK_LENGTH = 2**20
# Querying the memory limit takes longer than parsing the XML file of one image.
_MAX_UNCHECKED_XML_SIZE = 5000
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")

TextRows = Sequence[Sequence[str]]


def read_table(path: Path, *, max_lines: int | None = None) -> TextTable:
    """Read a CSV, workbook, JSON, JSON Lines or XML file. `max_lines` applies to line-based formats.

    Raises:
        DataError: If the file is invalid. The message gives the line and the cause.
    """
    with _explain_read_errors(path):
        return _parse_table(path, max_lines)


def read_json_document(path: Path) -> Any:
    """Parse a JSON file within the size limits of a table."""
    with _explain_read_errors(path):
        size_limits.check_file_size(path)
        _check_json_size(path)
        return _parse_json("".join(_read_lines(path)), path, 0)


def read_xml_document(path: Path) -> ElementTree.Element:
    """Parse an XML file within the size limits of a table."""
    with _explain_read_errors(path):
        size_limits.check_file_size(path)
        return _parse_xml(path)


def read_text_lines(path: Path, max_lines: int | None = None) -> list[str]:
    """Read the stripped lines of a UTF-8 file within the size limits of a table."""
    with _explain_read_errors(path):
        size_limits.check_file_size(path)
        read_lines = functools.partial(_read_lines, path, max_lines, size_limits.MAX_LINE_LENGTH)
        if path.stat().st_size > size_limits.MAX_LINE_LENGTH:  # skip the pass for per-image files
            size_limits.check_rows(str(path), 1, map(str.split, read_lines()))
        return [line.strip() for line in read_lines()]


@contextlib.contextmanager
def _explain_read_errors(path: Path) -> Iterator[None]:
    try:
        with size_limits.explain_memory_error(path):
            yield
    except OSError as error:
        raise DataError(f"Cannot read the table {path}: {error.strerror or error}.") from error
    except (ElementTree.ParseError, zipfile.BadZipFile, RecursionError) as error:
        raise DataError(f"Cannot read the table {path}: {error}.") from None


def create_table_from_rows(header: Iterable[object], rows: Iterable[Iterable[object]]) -> TextTable:
    text_rows = ((f"row {number}", [*map(records.format_cell, row)]) for number, row in enumerate(rows, 1))
    return TextTable.from_rows("The table", [str(name) for name in header], text_rows)


def _parse_table(path: Path, max_lines: int | None) -> TextTable:
    suffix = path.suffix.lower()
    uncompressed_bytes = size_limits.check_file_size(path)
    if suffix == ".parquet":
        return _parse_parquet(path)
    if suffix in _WORKBOOK_SUFFIXES:
        return _parse_workbook(path, uncompressed_bytes)
    if suffix == ".xml":
        return records.flatten_records(str(path), records.extract_xml_records(_parse_xml(path)))
    if suffix == ".json":
        return records.flatten_records(str(path), records.extract_json_records(read_json_document(path)))
    if suffix in (".jsonl", ".ndjson"):
        _check_json_size(path)
        lines = enumerate(_read_lines(path, max_lines))
        documents = [_parse_json(line, path, index) for index, line in lines if line.strip()]
        return records.flatten_records(str(path), documents)
    return _parse_delimited_text(path, max_lines)


def _read_lines(path: Path, max_lines: int | None = None, max_length: int | None = None) -> Iterator[str]:
    """Yield the lines of `path`. A preview, limited by `max_lines`, tolerates invalid UTF-8."""
    hint = "Save it as 'CSV UTF-8'." if path.suffix.lower() == ".csv" else "Save it in UTF-8."
    if path.suffix.lower() not in TABLE_SUFFIXES:
        hint = "Unless it is a table, its format is not supported. See `visionkit list formats`."
    with path.open(encoding="utf-8-sig", errors="replace" if max_lines else "surrogateescape") as file:
        lines = iter(functools.partial(file.readline, max_length + 1 if max_length else -1), "")
        for number, line in enumerate(itertools.islice(lines, max_lines), 1):
            if not line.isascii() and _UNDECODED_BYTE.search(line):
                raise DataError(f"{path}, line {number}: this is not UTF-8 text. {hint}")
            if "\0" in line:
                raise DataError(f"{path} is not UTF-8 text. {hint}")
            if max_length and len(line) > max_length:
                raise DataError(f"{path}, line {number}: the line exceeds {max_length:,} characters.")
            yield line


def _check_json_size(path: Path) -> None:
    """Check the memory budget, estimating the value count from commas, brackets and JSON Lines newlines."""
    budget = size_limits.get_table_budget()
    separators = (b",", b"[", b"{") if path.suffix.lower() == ".json" else (b",", b"[", b"{", b"\n")
    node_count = 0
    with path.open("rb") as file:
        while chunk := file.read(_JSON_CHUNK_LENGTH):
            node_count += sum(map(chunk.count, separators))
            size_limits.check_nodes(str(path), node_count, file.tell(), budget)


def _parse_xml(path: Path) -> ElementTree.Element:
    """Parse `path` after a size-checking pass, because entities can expand far beyond the file size."""
    get_budget = functools.cache(size_limits.get_table_budget)

    class NodeCounter:
        node_count = 0
        character_count = 0

        def start(self, tag: str, attributes: dict[str, str]) -> None:
            self.node_count += 1 + len(attributes)
            self.data("".join(attributes.values()))

        def data(self, text: str) -> None:
            self.character_count += len(text)
            if self.node_count + self.character_count > _MAX_UNCHECKED_XML_SIZE:
                size_limits.check_nodes(str(path), self.node_count, self.character_count, get_budget())

    ElementTree.parse(path, ElementTree.XMLParser(target=NodeCounter()))
    return ElementTree.parse(path).getroot()


def _parse_json(text: str, path: Path, line_offset: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        raise DataError(f"{path}, line {line_offset + error.lineno}: invalid JSON ({error.msg}).") from None


def _parse_parquet(path: Path) -> TextTable:
    file = ArrowFile(path)
    columns = {
        name: [resolve_class_indices(value, file.class_names.get(name)) for value in values]
        for name, values in file.read_columns().items()
    }
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return records.flatten_records(str(path), rows)


def _parse_workbook(path: Path, uncompressed_bytes: int) -> TextTable:
    sheets = read_workbook(path, uncompressed_bytes)
    previews = {
        name: [row for _, row in itertools.islice(sheet.iterate_rows(), _PREVIEW_ROW_COUNT)]
        for name, sheet in sheets.items()
    }
    scores = {name: _score_table_preview(preview)[0] for name, preview in previews.items()}
    sheet_names = [name for name in sheets if scores[name] >= min(max(scores.values()), 2) and previews[name]]
    if len(sheet_names) > 1:
        raise DataError(
            f"{path} has multiple candidate sheets: {', '.join(sheet_names)}. Merge them, or keep one."
        )
    preview = previews[sheet_names[0]] if sheet_names else []
    return _build_table(
        str(path), preview, lambda start: itertools.islice(sheets[sheet_names[0]].iterate_rows(), start, None)
    )


def _parse_delimited_text(path: Path, max_lines: int | None) -> TextTable:
    """Parse `path` with the delimiter that yields a recognized header or, failing that, equal-length rows."""
    source = str(path)
    read_lines = functools.partial(_read_lines, path, max_lines, size_limits.MAX_LINE_LENGTH)

    def parse_rows(lines: Iterable[str], start: int, strict: bool) -> Iterator[tuple[str, list[str]]]:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
        line_number = start + 1
        try:
            for row in reader:
                size_limits.check_column_count(source, len(row))
                yield f"line {line_number}", row
                line_number = start + reader.line_num + 1
        except csv.Error as error:
            raise DataError(f"{source}, line {line_number}: check the quotation marks ({error}).") from None

    def score_delimiter(candidate: str) -> tuple[tuple[int, bool, bool], bool, bool]:
        # With a wrong delimiter, a whole line is one field, which could exceed the `csv` field size limit.
        lines = (line[:100_000] for line in first_lines)
        rows = [next(csv.reader([line], delimiter=candidate, skipinitialspace=True)) for line in lines]
        name_count, is_uniform, has_images = _score_table_preview(rows)
        if candidate == " " and not is_uniform:  # the words of a name such as `No Finding` are not columns
            name_count = min(name_count, 1)
        has_one_width = len({len(row) for row in rows if row}) == 1
        return (name_count, is_uniform, has_images), candidate != " ", has_one_width

    def iterate_rows(start: int) -> Iterator[tuple[str, list[str]]]:
        return parse_rows(itertools.islice(read_lines(), start, None), start, strict=max_lines is None)

    first_lines = list(itertools.islice(read_lines(), _PREVIEW_ROW_COUNT))
    delimiter = max(_DELIMITERS, key=score_delimiter)
    preview = [next(parse_rows([line], index, False))[1] for index, line in enumerate(first_lines)]
    return _build_table(source, preview, iterate_rows)


def _build_table(
    source: str, preview: TextRows, iterate_rows: Callable[[int], Iterator[tuple[str, list[str]]]]
) -> TextTable:
    if not any("".join(row).strip() for row in preview):
        raise DataError(f"{source} is empty. It requires an image column and a label column.")
    if (header_index := _find_header_row(preview)) is not None:
        header = preview[header_index]
    else:
        column_count = len(next(row for row in preview if "".join(row).strip()))
        header = [f"column {index + 1}" for index in range(column_count)]
    start = 0 if header_index is None else header_index + 1
    size_limits.check_rows(source, sum(map(bool, header)), (row for _, row in iterate_rows(start)))
    return TextTable.from_rows(source, header, iterate_rows(start))


def _count_recognized_names(row: Sequence[str]) -> int:
    keys = {normalize_column_name(cell) for cell in row}
    return 0 if keys.isdisjoint(column_names.IMAGE) or len(row) < 2 else len(keys & column_names.RECOGNIZED)


def _find_header_row(rows: TextRows) -> int | None:
    """Return the header index among rows above the first file name, by recognized names, then width."""
    widths = [sum(bool(cell.strip()) for cell in row) for row in rows]
    first_data_index = next(
        (index for index, row in enumerate(rows) if any(map(has_image_suffix, row))), len(rows)
    )
    min_width = min(max(widths, default=0), max(2, max(widths, default=0) - 1))
    candidate_indices = [index for index in range(first_data_index) if widths[index]]
    return max(
        candidate_indices,
        key=lambda i: (_count_recognized_names(rows[i]), widths[i] >= min_width),
        default=None,
    )


def _score_table_preview(rows: TextRows) -> tuple[int, bool, bool]:
    """Score `rows` by their recognized header names, uniform width, and presence of image file names."""
    header_index = _find_header_row(rows)
    name_count = 0 if header_index is None else _count_recognized_names(rows[header_index])
    widths = [len(row) for row in rows if "".join(row).strip()]
    width, row_count = Counter(widths).most_common(1)[0] if widths else (0, 0)
    is_uniform = width > 1 and row_count > len(widths) / 2
    return name_count, is_uniform, any(has_image_suffix(cell) for row in rows for cell in row)
