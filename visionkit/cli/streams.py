"""Standard streams whose reader, such as `head`, may exit before the command does."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO


class _PipeStream:
    """A wrapper of `stream` that discards output after its pipe is closed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._discard_on_broken_pipe():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._discard_on_broken_pipe():
            self._stream.flush()

    @contextlib.contextmanager
    def _discard_on_broken_pipe(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            with open(os.devnull, "wb") as null_device:  # avoids another `BrokenPipeError` at exit
                os.dup2(null_device.fileno(), self._stream.fileno())


@contextlib.contextmanager
def ignore_broken_pipes() -> Iterator[None]:
    """Let a command finish writing its files after standard output or standard error is closed."""
    stdout: Any = _PipeStream(sys.stdout)
    stderr: Any = _PipeStream(sys.stderr)
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            yield
        finally:
            stdout.flush()
