"""Messages and progress bars on standard error, for terminals, notebooks and log files."""

import os
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import TqdmWarning

# Suppress the `TqdmWarning` about falling back to a text bar in a notebook without ipywidgets.
with warnings.catch_warnings(action="ignore", category=TqdmWarning):
    from tqdm.auto import tqdm

_LOG_INTERVAL_SECONDS = 30
_is_quiet: ContextVar[bool] = ContextVar("quiet", default=False)


@contextmanager
def enable_output(enabled: bool) -> Iterator[None]:
    """Suppress messages and progress bars inside the block unless `enabled` is true."""
    token = _is_quiet.set(_is_quiet.get() or not enabled)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def _is_silent() -> bool:
    return _is_quiet.get() or os.environ.get("RANK", "0") != "0"


def log_message(message: str) -> None:
    if not _is_silent():
        tqdm.write(message, file=sys.stderr)


class ProgressBar:
    """A tqdm bar in a terminal or notebook; otherwise one log line every `_LOG_INTERVAL_SECONDS`."""

    def __init__(self, description: str, total: int, *, initial_count: int = 0, unit: str = "image") -> None:
        self._description = description
        self._total = total
        self._completed_count = initial_count
        self._last_log_time = time.monotonic()
        self._tqdm_bar = None
        if not _is_silent() and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            self._tqdm_bar = tqdm(
                desc=description, total=total, initial=initial_count, unit=unit, leave=False, delay=0.5
            )

    def update_progress(self, count: int, postfix: str = "") -> None:
        self._completed_count += count
        if self._tqdm_bar is not None:
            self._tqdm_bar.set_postfix_str(postfix, refresh=False)
            self._tqdm_bar.update(count)
        elif time.monotonic() - self._last_log_time > _LOG_INTERVAL_SECONDS:
            self._last_log_time = time.monotonic()
            log_message(f"{self._description}: {self._completed_count}/{self._total} {postfix}".rstrip())

    def __enter__(self) -> ProgressBar:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._tqdm_bar is not None:
            self._tqdm_bar.close()
