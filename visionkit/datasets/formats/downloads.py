"""Cached downloads of dataset archives."""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

from visionkit.errors import DataError
from visionkit.utils.storage import get_cache_directory


def download_file(url: str, sha256: str | None, file_name: str) -> Path:
    """Return the path of `file_name` in the cache, downloading `url` unless a copy matches `sha256`.

    Raises:
        DataError: The download failed, or the cache is not writable.
    """
    import pooch

    path = get_cache_directory("downloads") / file_name
    if _is_valid_download(path, sha256):  # checked before locking, which fails in a read-only cache
        return path
    try:
        with lock_cache_entry(path):
            pooch.retrieve(url, sha256, fname=file_name, path=path.parent, progressbar=sys.stderr.isatty())
    except DataError:
        raise
    except (OSError, ValueError) as error:
        raise DataError(
            f"Could not download {url}: {error}\nDownload it manually, save it as {path} and try again."
        ) from error
    return path


def _is_valid_download(path: Path, sha256: str | None) -> bool:
    try:
        with path.open("rb") as file:
            return sha256 is None or hashlib.file_digest(file, "sha256").hexdigest() == sha256
    except OSError:
        return False


@contextmanager
def lock_cache_entry(target: Path, lock: FileLock | None = None) -> Iterator[None]:
    """Hold `lock` to write `target` in the cache. The default is a lock file beside `target`."""
    with ExitStack() as stack:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock or FileLock(target.with_name(f".{target.name}.lock")))
        except OSError as error:
            raise DataError(
                f"This dataset is stored in the cache, but {target.parent} is not writable "
                f"({error.strerror or error}). Set VISIONKIT_CACHE to a writable directory."
            ) from error
        yield
