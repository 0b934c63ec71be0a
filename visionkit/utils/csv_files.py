"""CSV files that are safe to open in a spreadsheet and that read back unchanged."""

import contextlib
import csv
import io
import os
import re
import shutil
import tempfile
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from visionkit.utils.storage import write_atomically

# The pattern also matches leading apostrophes, so that `unescape_cell` can reverse the escape exactly.
_FORMULA_PATTERN = re.compile(r"'*(?:[\t\r\n]|\s*[=+\-@])")
_NUMBER_PATTERN = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?")
# Bytes of a file name that are escaped as `\udcXX`, as in JSON output: invalid UTF-8, `\r` (which newline
# translation would alter), and a backslash that would otherwise start such an escape sequence.
_UNSAFE_BYTE_PATTERN = re.compile(r"[\udc80-\udcff\r]|\\(?=udc[0-9a-f]{2})")
_ESCAPED_BYTE_PATTERN = re.compile(r"\\udc(0d|5c|[89a-f][0-9a-f])")
_INTEGER_PATTERN = re.compile(r"(-?\d+)(?:\.0+|,00?)")
_SCIENTIFIC_PATTERN = re.compile(r"(-?\d)(?:[.,](\d+))?[eE]\+(\d\d)")


def format_csv(header: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    """Format a table as CSV. Spreadsheet formulas are escaped with an apostrophe, and None is empty."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(_escape_cell, header))
    writer.writerows(map(_escape_cell, row) for row in rows)
    return buffer.getvalue()


def write_csv(
    path: str | os.PathLike[str], header: Iterable[object], rows: Iterable[Iterable[object]]
) -> None:
    """Write the output of `format_csv` atomically, as UTF-8."""
    write_atomically(Path(path), encode_csv(format_csv(header, rows)))


@contextlib.contextmanager
def open_csv_writer(
    destination: contextlib.AbstractContextManager[Path], header: Iterable[object]
) -> Iterator[Callable[[Iterable[object]], object]]:
    """Yield a function that spools one row to disk. On exit, enter `destination` and copy the rows to it."""
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as spool_file:
        writer = csv.writer(spool_file)
        writer.writerow(map(_escape_cell, header))
        yield lambda row: writer.writerow(map(_escape_cell, row))
        spool_file.seek(0)
        encoding = "ascii" if all(line.isascii() for line in spool_file) else "utf-8-sig"
        spool_file.seek(0)
        with destination as path, path.open("w", encoding=encoding, newline="") as file:
            shutil.copyfileobj(spool_file, file)


def encode_csv(text: str) -> bytes:
    # Excel needs the byte-order mark for non-ASCII text, but other readers treat it as part of the header.
    return text.encode("ascii" if text.isascii() else "utf-8-sig")


def read_csv(path: Path) -> list[dict[str, str]]:
    """Read and unescape the rows of a file that `write_csv` wrote."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        reader = csv.DictReader(file)
        reader.fieldnames = [*map(unescape_cell, reader.fieldnames or ())]
        return [{column: unescape_cell(value) for column, value in row.items()} for row in reader]


def unescape_cell(text: str) -> str:
    """Reverse the escaping that `format_csv` applies to a cell."""
    if "\\udc" in text:
        text = _ESCAPED_BYTE_PATTERN.sub(
            lambda match: bytes.fromhex(match[1]).decode(errors="surrogateescape"), text
        )
    return text[1:] if text.startswith("'") and _is_formula(text[1:]) else text


def normalize_column_name(column: str) -> str:
    """Return a comparison key that is equal for `Patient ID` and `patient_id`."""
    return re.sub(r"[\s_./-]", "", unicodedata.normalize("NFC", column).casefold())


def normalize_number(text: str) -> str:
    """Convert `7.0` or `7E+00` to `7`, as spreadsheets do. Other text, even `7E+01`, is unchanged."""
    if match := _SCIENTIFIC_PATTERN.fullmatch(text):
        decimals = match[2] or ""
        exponent = int(match[3])
        has_all_digits = len(decimals.rstrip("0")) <= exponent <= len(decimals)
        return match[1] + decimals[:exponent] if has_all_digits else text
    return match[1] if (match := _INTEGER_PATTERN.fullmatch(text)) else text


def normalize_id(text: str) -> str:
    """Return a comparison key that is equal for `p1` and `P1`, or `7`, `7.0` and `007`."""
    key = normalize_number(unicodedata.normalize("NFC", text).strip().casefold())
    return key.lstrip("0") or "0" if key.isdecimal() else key


def _is_formula(text: str) -> bool:
    return bool(_FORMULA_PATTERN.match(text)) and not _NUMBER_PATTERN.fullmatch(text)


def _escape_cell(value: object) -> object:
    if not isinstance(value, str | os.PathLike):
        return value
    text = os.fspath(value)
    text = f"'{text}" if _is_formula(text) else text
    return _UNSAFE_BYTE_PATTERN.sub(lambda match: f"\\udc{ord(match[0]) & 0xFF:02x}", text)
