"""Size checks that reject a table before it is loaded, if it would not fit in memory."""

import contextlib
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from visionkit.errors import DataError
from visionkit.utils.resources import get_memory_limit

MAX_FILE_BYTES = 500 * 10**6
MAX_COLUMN_COUNT = 100_000
MAX_LINE_LENGTH = 2_000_000

# Measured peak memory of parsing, rounded up. `_BYTES_PER_ROW` covers a row's path, location and label.
_BYTES_PER_ROW = 1000
_BYTES_PER_CELL = 100
_BYTES_PER_CHARACTER = 3
# Empty rows and cells also count toward the budget, which bounds the time spent skipping them.
_BYTES_PER_LINE = 200
_BYTES_PER_POINTER = 8
# Bytes for a JSON value, or an XML element or attribute, with its flattened copy.
_BYTES_PER_NODE = 400
_ERROR_HINT = "Keep only the rows and columns that are needed, or allow more memory."


def get_table_budget() -> int:
    """Return a table's memory budget in bytes. Half of the limit is reserved for libraries and images."""
    return get_memory_limit() // 2


def check_file_size(path: Path) -> int:
    """Return the uncompressed size of `path` in bytes, or raise if it exceeds `MAX_FILE_BYTES`."""
    size_bytes = path.stat().st_size
    if zipfile.is_zipfile(path):  # Workbooks are ZIP archives.
        with zipfile.ZipFile(path) as archive:
            size_bytes = sum(member.file_size for member in archive.infolist())
    if size_bytes > MAX_FILE_BYTES:
        limit = f"{MAX_FILE_BYTES // 10**6} MB"
        raise DataError(f"{path} is {size_bytes / 1e6:,.0f} MB; the limit for a table is {limit}.")
    return size_bytes


def check_column_count(source: str, column_count: int) -> None:
    if column_count > MAX_COLUMN_COUNT:
        raise DataError(f"{source} has {column_count:,} columns; the limit is {MAX_COLUMN_COUNT:,}.")


def check_rows(source: str, column_count: int, rows: Iterable[Sequence[str]]) -> None:
    """Stream `rows`, and raise once their estimated memory use exceeds `get_table_budget()`."""
    check_column_count(source, column_count)
    budget = get_table_budget()
    estimated_bytes = 0
    for row_count, row in enumerate(rows, 1):
        estimated_bytes += _BYTES_PER_LINE + len(row) * _BYTES_PER_POINTER
        if text := "".join(row).strip():
            estimated_bytes += _BYTES_PER_ROW + column_count * _BYTES_PER_CELL  # Short rows are padded.
            estimated_bytes += len(text) * _BYTES_PER_CHARACTER * (1 if text.isascii() else 2)
        if estimated_bytes > budget:
            raise _create_error(source, f"its first {row_count:,} rows of {column_count:,} columns", budget)


def check_shape(source: str, row_count: int, column_count: int) -> None:
    """Raise if a dense (`row_count`, `column_count`) table exceeds `get_table_budget()`."""
    check_column_count(source, column_count)
    if row_count * (_BYTES_PER_ROW + column_count * _BYTES_PER_CELL) > (budget := get_table_budget()):
        raise _create_error(source, f"its {row_count:,} rows of {column_count:,} columns", budget)


def check_nodes(source: str, node_count: int, character_count: int, budget: int) -> None:
    """Raise if a parsed JSON or XML document of this size exceeds `budget` bytes."""
    if node_count * _BYTES_PER_NODE + character_count * _BYTES_PER_CHARACTER > budget:
        raise _create_error(source, f"its first {node_count:,} values", budget)


@contextlib.contextmanager
def explain_memory_error(source: object) -> Iterator[None]:
    """Convert a `MemoryError` to a `DataError`. Under `ulimit -v`, it can occur within the budget."""
    try:
        yield
    except MemoryError:
        raise DataError(f"{source} is too large: reading it ran out of memory. {_ERROR_HINT}") from None


def _create_error(source: str, content: str, budget: int) -> DataError:
    return DataError(
        f"{source} is too large: {content} need more than {budget / 1e9:.1f} GB, which is half of this "
        f"process's memory limit. {_ERROR_HINT}"
    )
