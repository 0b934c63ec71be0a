"""Reading of xlsx, xls and ods files in a child process with bounded memory.

calamine allocates the bounding box of a sheet's cells, and aborts the process if that fails. One distant cell
can require gigabytes, which neither the file size nor the declared dimensions indicate.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from visionkit.datasets.tabular.records import format_cell
from visionkit.datasets.tabular.size_limits import get_table_budget
from visionkit.errors import DataError

_WORKER_PATH = Path(__file__).with_name("workbook_worker.py")
_POLL_SECONDS = 0.01
# `_BASE_BYTES` covers 12 columns at Excel's maximum row count. The memory limit also grows with file size.
_BASE_BYTES = 500 * 10**6
_BYTES_PER_FILE_BYTE = 16


class Worksheet(NamedTuple):
    """The non-empty rows by index, each starting at `first_column`."""

    first_column: int
    rows: dict[int, list[Any]]

    def iterate_rows(self) -> Iterator[tuple[str, list[str]]]:
        """Yield each row's location, such as `row 7`, and its cells as text from column A on."""
        for index, row in self.rows.items():
            yield f"row {index + 1}", [""] * self.first_column + [*map(format_cell, row)]


def read_workbook(path: Path, uncompressed_bytes: int) -> dict[str, Worksheet]:
    """Return the sheets by name."""
    max_bytes = min(get_table_budget(), _BASE_BYTES + _BYTES_PER_FILE_BYTE * uncompressed_bytes)
    output = _run_worker(path, max_bytes)
    result = pickle.loads(output) if output else f"it is corrupt, or needs more than {max_bytes / 1e9:.1f} GB"
    if not isinstance(result, str):
        return {name: Worksheet(*sheet) for name, sheet in result.items()}
    hint = ""
    if not output or "limit exceeded" in result:
        hint = " If a sheet has a stray cell far from its table (Ctrl+End shows it), delete that cell."
    raise DataError(f"Cannot read the workbook {path}: {result}.{hint}")


def _run_worker(path: Path, max_bytes: int) -> bytes | None:
    """Return the worker's output, or None if it crashed or exceeded `max_bytes`."""
    with subprocess.Popen(
        [sys.executable, "-P", _WORKER_PATH, path],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
    ) as worker:
        try:
            while _measure_resident_bytes(worker.pid) <= max_bytes:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    output, _ = worker.communicate(timeout=_POLL_SECONDS)
                    return output if worker.returncode == 0 else None
            return None
        finally:
            worker.kill()


def _measure_resident_bytes(pid: int) -> int:
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        # On Windows, a virtual environment's python.exe only launches the interpreter.
        children = process.children() if sys.platform == "win32" else []
        return sum(member.memory_info().rss for member in (process, *children))
    return 0
