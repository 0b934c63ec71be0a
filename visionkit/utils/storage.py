"""The cache directory, and atomic writes that never leave a partial file after an interruption."""

import glob
import hashlib
import os
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs

if sys.platform != "win32":
    import fcntl

MAX_NAME_BYTES = 255
_RETRY_DELAYS_SECONDS = (0.02, 0.1, 0.3, 0.6)
_TEMPORARY_SUFFIX_GLOB = ".????????.partial"


def get_cache_directory(subdirectory: str) -> Path:
    """Return `subdirectory` of the user's cache directory, which `VISIONKIT_CACHE` overrides.

    The directory is created if possible. Otherwise writes to it fail, and the caller handles the error.
    """
    root = Path(os.environ.get("VISIONKIT_CACHE") or platformdirs.user_cache_dir("visionkit")).expanduser()
    with suppress(OSError):
        (root / subdirectory).mkdir(parents=True, exist_ok=True)
    return root / subdirectory


def shorten_name(stem: str, suffix: str = "", max_bytes: int = MAX_NAME_BYTES) -> str:
    """Return `stem + suffix`, with the end of `stem` replaced by its hash if that exceeds `max_bytes`."""
    if len(os.fsencode(stem + suffix)) <= max_bytes:
        return stem + suffix
    hashed_suffix = f"-{hashlib.sha256(os.fsencode(stem)).hexdigest()[:8]}{suffix}"
    while stem and len(os.fsencode(stem + hashed_suffix)) > max_bytes:
        stem = stem[:-1]
    return stem + hashed_suffix


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def rename_with_retries(source: Path, target: Path) -> None:
    """Rename `source` to `target`, with retries: on Windows, antivirus or OneDrive briefly locks files."""
    for delay in _RETRY_DELAYS_SECONDS:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(delay)
    source.replace(target)


@contextmanager
def replace_atomically(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` when the block exits without an error.

    If `durable` is false, fsync is skipped, so a power failure may corrupt the file.
    """
    temporary_path = _make_temporary_path(path)
    try:
        with _protect_temporary_files(path.parent):
            yield temporary_path
            if durable:
                with temporary_path.open("rb+") as file:
                    os.fsync(file.fileno())
            rename_with_retries(temporary_path, path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):
            error.filename = str(path)  # report the destination, not `temporary_path`
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_via_unnamed_file(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically. On Linux, O_TMPFILE avoids a partial file after SIGKILL."""
    if sys.platform == "linux":
        temporary_path = _make_temporary_path(path)
        # On `OSError`, such as no O_TMPFILE support, fall back to `write_atomically`, which reports `path`.
        with (
            suppress(OSError),
            _protect_temporary_files(path.parent),
            open(os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb") as file,
        ):
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
            try:  # `os.link` cannot overwrite `path`, so link to `temporary_path` and rename
                os.link(f"/proc/self/fd/{file.fileno()}", temporary_path, follow_symlinks=True)
                rename_with_retries(temporary_path, path)
                return
            finally:
                temporary_path.unlink(missing_ok=True)
    write_atomically(path, content)


def remove_stale_temporary_files(directory: Path, name: str | None = None) -> None:
    """Delete the temporary files that killed processes left in `directory`, for the file `name` or all."""
    prefix = glob.escape(_get_temporary_prefix(name)) if name else ".*"
    temporary_paths = list(directory.glob(prefix + _TEMPORARY_SUFFIX_GLOB))
    with suppress(OSError):  # an active writer holds the lock or, on Windows, the open file
        if temporary_paths:
            with _lock_directory(directory, exclusive=True):
                pass
        for temporary_path in temporary_paths:
            temporary_path.unlink(missing_ok=True)


def _get_temporary_prefix(name: str) -> str:
    return shorten_name(f".{name}", max_bytes=MAX_NAME_BYTES - len(_TEMPORARY_SUFFIX_GLOB))


def _make_temporary_path(path: Path) -> Path:
    return path.with_name(f"{_get_temporary_prefix(path.name)}.{uuid.uuid4().hex[:8]}.partial")


@contextmanager
def _protect_temporary_files(directory: Path) -> Iterator[None]:
    """Prevent `remove_stale_temporary_files` from deleting anything in `directory`."""
    with ExitStack() as locks:
        with suppress(OSError):  # some network file systems have no locks
            locks.enter_context(_lock_directory(directory, exclusive=False))
        yield


@contextmanager
def _lock_directory(directory: Path, *, exclusive: bool) -> Iterator[None]:
    """Lock `directory` without blocking. A per-file lock is mandatory on SMB and would fail the write."""
    with ExitStack() as descriptors:
        if sys.platform != "win32":
            descriptor = os.open(directory, os.O_RDONLY)
            descriptors.callback(os.close, descriptor)
            fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        yield


def write_atomically(path: Path, content: str | bytes) -> None:
    with replace_atomically(path) as temporary_path:
        encoded_content = content.encode(errors="surrogateescape") if isinstance(content, str) else content
        temporary_path.write_bytes(encoded_content)
