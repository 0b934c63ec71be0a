"""A size-limited disk cache of memory-mapped arrays, keyed by content and verified by checksum."""

import contextlib
import errno
import hashlib
import json
import math
import mmap
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from visionkit.datasets.cache import unpacked_archives
from visionkit.errors import OptionError
from visionkit.utils import progress
from visionkit.utils.allocator import releasable_mappings
from visionkit.utils.storage import get_cache_directory, replace_atomically, write_atomically

_DEFAULT_LIMIT_GB = 20
_RESERVED_DISK_BYTES = 2**30
_BLOCK_BYTES = 2**24
_MAX_RESIDENT_BYTES = 2**29
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_unwritable_directories: set[Path] = set()


@dataclass(frozen=True)
class CacheEntry:
    path: Path
    description: str
    size: int
    last_used: float
    is_archive: bool = False


def compute_cache_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def get_size_limit() -> int:
    """Return the maximum total size in bytes of cached arrays and unpacked archives."""
    setting = os.environ.get("VISIONKIT_CACHE_GB") or _DEFAULT_LIMIT_GB
    try:
        return int(float(setting) * 1e9)
    except ValueError, OverflowError:
        raise OptionError(f"VISIONKIT_CACHE_GB must be a number of gigabytes; got {setting!r}.") from None


def get_or_create_array(
    key: str,
    shape: tuple[int, ...],
    dtype: type,
    generate_chunks: Callable[[dict[str, Any]], Iterable[np.ndarray]],
    description: str,
    is_valid: Callable[[np.ndarray], bool] = lambda array: True,
    *,
    lock_timeout: float = -1,
) -> tuple[np.ndarray, dict[str, Any]] | None:
    """Return the array cached under `key`, creating it if it is missing, corrupt or fails `is_valid`.

    `generate_chunks` yields the rows in order, and may fill its dictionary argument with metadata to store.
    The result is the read-only array of `shape` and that metadata, or None if the cache is full or read-only.
    Raise `filelock.Timeout` if `key` stays locked for a non-negative `lock_timeout`, in seconds.
    """
    path = get_cache_directory("arrays") / f"{key}.bin"
    with _suppress_cache_errors(path.parent), _get_lock(path).acquire(lock_timeout):
        if cache_entry := _read_array(path, shape, dtype, is_valid):
            return cache_entry
        _remove_array_files(path)
        if _free_space(math.prod(shape) * np.dtype(dtype).itemsize):
            record: dict[str, Any] = {"description": description, "notes": {}, "checksum": 0}
            chunks = (np.ascontiguousarray(chunk, dtype) for chunk in generate_chunks(record["notes"]))
            _write_array(path, record, chunks)
            return _memory_map_array(path, shape, dtype), record["notes"]
    return None


def load_cached_array(
    key: str, shape: tuple[int, ...], dtype: type, is_valid: Callable[[np.ndarray], bool]
) -> tuple[np.ndarray, dict[str, Any]] | None:
    """Return the valid array of `shape` cached under `key` and its metadata, or None."""
    path = get_cache_directory("arrays") / f"{key}.bin"
    with _suppress_cache_errors(path.parent), _get_lock(path):
        return _read_array(path, shape, dtype, is_valid)
    return None


def is_cache_unwritable() -> bool:
    """Return whether a cache write has failed in this process, in which case a message was logged."""
    return get_cache_directory("arrays") in _unwritable_directories


@contextlib.contextmanager
def _suppress_cache_errors(directory: Path) -> Iterator[None]:
    """Suppress `OSError` from a full or unwritable cache, which is only an optimization."""
    try:
        yield
    except Timeout:
        raise
    except OSError as error:
        if error.errno not in _DISK_FULL_ERRNOS and directory not in _unwritable_directories:
            _unwritable_directories.add(directory)
            progress.log_message(
                f"Running without the cache, which is slower: cannot write to {directory} "
                f"({error.strerror or error}). Set VISIONKIT_CACHE to a writable directory."
            )


def _read_array(
    path: Path, shape: tuple[int, ...], dtype: type, is_valid: Callable[[np.ndarray], bool]
) -> tuple[np.ndarray, dict[str, Any]] | None:
    record = _read_metadata(path)
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if "notes" not in record or not path.exists() or path.stat().st_size != size:
        return None
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    if checksum != record.get("checksum") or not is_valid(array := _memory_map_array(path, shape, dtype)):
        return None
    path.touch()
    return array, record["notes"]


def _memory_map_array(path: Path, shape: tuple[int, ...], dtype: type) -> np.ndarray:
    # Read-only, because the operating system rejects a copy-on-write mapping larger than its memory.
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    releasable_mappings.add(mapping)
    is_large = len(mapping) > _MAX_RESIDENT_BYTES and hasattr(mmap, "MADV_DONTNEED")
    return (_PageReleasingArray if is_large else np.ndarray)(shape, dtype, mapping)


class _PageReleasingArray(np.ndarray):
    """A memory-mapped array that releases its pages periodically, to bound resident memory."""

    _bytes_read = 0

    def __getitem__(self, key: Any) -> Any:
        array = self.view(np.ndarray)
        rows = key[0] if isinstance(key, tuple) else key
        row_count = len(range(len(array))[rows]) if isinstance(rows, slice) else np.size(rows)
        self._bytes_read += row_count * array[0].nbytes
        if self._bytes_read > _MAX_RESIDENT_BYTES and isinstance(self.base, mmap.mmap):
            self.base.madvise(mmap.MADV_DONTNEED)
            self._bytes_read = 0
        return array[key]


def _write_array(path: Path, record: dict[str, Any], chunks: Iterable[np.ndarray]) -> None:
    # File writes raise an error on a full disk, whereas writes to a memory map would crash.
    # The checksum detects corruption from a power failure, so no fsync is needed.
    with replace_atomically(path, durable=False) as temporary_path, temporary_path.open("wb") as file:
        for chunk in chunks:
            file.write(chunk.data)
            record["checksum"] = zlib.crc32(chunk.data, record["checksum"])
    try:
        write_atomically(path.with_suffix(".json"), json.dumps(record))
    except OSError:
        _remove_array_files(path)
        raise


def evict_array(key: str) -> None:
    _try_evict_array(get_cache_directory("arrays") / f"{key}.bin")


def is_cached(key: str) -> bool:
    return os.path.exists(get_cache_directory("arrays") / f"{key}.json")


def list_cache_entries() -> list[CacheEntry]:
    """Return the cached arrays and unpacked archives, least recently used first."""
    return sorted([*_list_arrays(), *_list_archives()], key=lambda entry: entry.last_used)


def clear_arrays() -> int:
    """Remove every cached array that is not being written, and return the number of bytes freed."""
    _remove_partial_files()
    return sum(entry.size for entry in _list_arrays() if _try_evict_array(entry.path))


def enforce_limit() -> None:
    """Evict entries until the cache is within its limit, or only entries in use remain."""
    with contextlib.suppress(OSError):  # a read-only cache
        entries = list_cache_entries()
        _evict_oldest(entries, sum(entry.size for entry in entries) - _get_capacity(entries))


def _list_arrays() -> Iterator[CacheEntry]:
    for path in get_cache_directory("arrays").glob("*.bin"):
        with contextlib.suppress(OSError):  # another run may be evicting it
            stat = path.stat()
            description = _read_metadata(path).get("description", "damaged")
            yield CacheEntry(path, description, stat.st_size, stat.st_mtime)


def _list_archives() -> Iterator[CacheEntry]:
    for path in unpacked_archives.list_entries():
        with contextlib.suppress(OSError):
            description = f"unpacked archive {', '.join(sorted(child.name for child in path.iterdir()))}"
            size = unpacked_archives.get_size(path)
            yield CacheEntry(path, description, size, path.stat().st_mtime, is_archive=True)


def _get_lock(path: Path) -> FileLock:
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_suffix(".lock"))


def _read_metadata(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.with_suffix(".json").read_bytes()))
    except OSError, ValueError, TypeError:
        return {}


def _remove_array_files(path: Path) -> None:
    for file in (path, path.with_suffix(".json"), *path.parent.glob(f".{path.stem}.*.partial")):
        file.unlink(missing_ok=True)


def _try_evict_array(path: Path) -> bool:
    try:
        with _get_lock(path).acquire(blocking=False):
            _remove_array_files(path)
    except OSError:  # being written, read-only, or mapped by a run on Windows
        return False
    return True


def _remove_partial_files() -> None:
    """Remove the incomplete files of killed processes."""
    for path in get_cache_directory("arrays").glob(".*.partial"):
        _try_evict_array(path.with_name(f"{path.name.split('.')[1]}.bin"))


def _free_space(required_bytes: int) -> bool:
    _remove_partial_files()
    entries = list_cache_entries()
    capacity = _get_capacity(entries)
    leased_entries = [
        entry for entry in entries if entry.is_archive and unpacked_archives.is_leased(entry.path)
    ]
    if sum(entry.size for entry in leased_entries) + required_bytes > capacity:
        return False
    return _evict_oldest(entries, sum(entry.size for entry in entries) + required_bytes - capacity)


def _get_capacity(entries: list[CacheEntry]) -> int:
    free_bytes = shutil.disk_usage(get_cache_directory("arrays")).free - _RESERVED_DISK_BYTES
    return min(get_size_limit(), sum(entry.size for entry in entries) + free_bytes)


def _evict_oldest(entries: list[CacheEntry], excess_bytes: int) -> bool:
    """Evict entries in order until `excess_bytes` are freed. Return whether that succeeded."""
    for entry in entries:
        evict = unpacked_archives.evict_entry if entry.is_archive else _try_evict_array
        if excess_bytes > 0 and evict(entry.path):
            excess_bytes -= entry.size
    return excess_bytes <= 0
