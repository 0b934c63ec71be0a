"""Unpacked archives in the cache: their checksums, sizes and eviction.

An entry is the directory `unpacked/DIGEST`, with a subdirectory for each name under which the archive was
opened. A process holds a lease on each entry that it uses until it exits, and leased entries are not evicted.
"""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from visionkit.utils.storage import compute_sha256, get_cache_directory, write_atomically

UNPACKED_DIRECTORY = "unpacked"
_leases: dict[str, FileLock] = {}


def combine_checksums(file_checksums: Mapping[tuple[str, ...], str]) -> str:
    """Return one checksum for a mapping from the components of each file's relative path to its SHA-256."""
    return hashlib.sha256(json.dumps(sorted(file_checksums.items())).encode()).hexdigest()


def compute_checksum(directory: Path) -> str:
    """Return a checksum of the names and contents of everything under `directory`."""
    checksums = {}
    for parent, subdirectories, filenames in directory.walk():
        parts = parent.relative_to(directory).parts
        if parts and not (subdirectories or filenames):
            checksums[parts] = "empty directory"
        for name in filenames:
            checksums[*parts, name] = "unreadable"
            if (path := parent / name).is_file(follow_symlinks=False):
                with suppress(OSError):
                    checksums[*parts, name] = compute_sha256(path)
    return combine_checksums(checksums)


def read_records(entry: Path) -> dict[str, dict[str, Any]]:
    """Return the `archive` path, `checksum` and `size` by subdirectory name. Eviction keeps the records."""
    try:
        records = json.loads(_get_metadata_path(entry, ".json").read_bytes())
        return {
            name: {key: record[key] for key in ("archive", "checksum", "size")}
            for name, record in records.items()
        }
    except OSError, ValueError, TypeError, KeyError, AttributeError:
        return {}


def write_record(directory: Path, archive: Path, checksum: str) -> None:
    """Record that `directory` holds the content of `archive`. The caller holds `get_lock`."""
    record = {"archive": os.path.abspath(archive), "checksum": checksum, "size": _measure_size(directory)}
    records = read_records(directory.parent) | {directory.name: record}
    write_atomically(_get_metadata_path(directory.parent, ".json"), json.dumps(records))


def get_lock(entry: Path) -> FileLock:
    """Return the reentrant lock that serializes extraction, eviction and new leases."""
    return FileLock(_get_metadata_path(entry, ".lock"), is_singleton=True)


def list_entries() -> list[Path]:
    try:
        return [path for path in get_cache_directory(UNPACKED_DIRECTORY).iterdir() if os.path.isdir(path)]
    except OSError:
        return []


def find_entries(paths: Iterable[str]) -> set[Path]:
    """Return the entries, present or evicted, that contain any of `paths`."""
    root = get_cache_directory(UNPACKED_DIRECTORY)
    prefixes = {os.path.join(path, "") for path in (root, os.path.abspath(root), os.path.realpath(root))}
    digests = {
        path.removeprefix(prefix).partition(os.sep)[0]
        for path in paths
        for prefix in prefixes
        if path.startswith(prefix)
    }
    return {root / digest for digest in digests}


def get_size(entry: Path) -> int:
    """Return the entry's size in bytes. Only subdirectories without a record are measured."""
    records = read_records(entry)
    paths = entry.iterdir()
    return sum(records[path.name]["size"] if path.name in records else _measure_size(path) for path in paths)


def acquire_lease(entry: Path) -> None:
    """Protect `entry` from eviction until this process exits, and mark it as recently used."""
    with suppress(OSError):  # a read-only cache can be neither leased nor evicted
        if (key := os.path.realpath(entry)) not in _leases:
            with get_lock(entry):
                _remove_expired_leases(entry)
                lease = FileLock(_get_metadata_path(entry, f".{uuid.uuid4().hex}.lease"), thread_local=False)
                lease.acquire()
                _leases[key] = lease
        os.utime(entry)


def is_leased(entry: Path) -> bool:
    try:
        with get_lock(entry).acquire(blocking=False):
            _remove_expired_leases(entry)
            return any(_list_leases(entry))
    except OSError:  # an extraction holds the lock, or the cache is read-only
        return True


def evict_entry(entry: Path) -> bool:
    """Remove `entry` unless a process uses it. Return whether it was removed."""
    try:
        with get_lock(entry).acquire(blocking=False):
            if is_leased(entry):
                return False
            shutil.rmtree(entry)
    except OSError:
        return False
    return True


def clear_entries() -> int:
    """Remove every entry that no other process uses, and return the number of bytes freed."""
    while _leases:
        _leases.popitem()[1].release()
    sizes = {entry: _measure_size(entry) for entry in list_entries()}
    return sum(size for entry, size in sizes.items() if evict_entry(entry))


def _get_metadata_path(entry: Path, suffix: str = "") -> Path:
    return get_cache_directory("unpacked-metadata") / f"{entry.name}{suffix}"


def _list_leases(entry: Path) -> Iterator[Path]:
    return _get_metadata_path(entry).parent.glob(f"{entry.name}.*.lease")


def _remove_expired_leases(entry: Path) -> None:
    """Delete the unlocked lease files: the operating system releases a lock when its process ends."""
    for path in list(_list_leases(entry)):
        with suppress(OSError):
            with FileLock(path, blocking=False):
                pass
            path.unlink(missing_ok=True)


def _measure_size(directory: Path) -> int:
    size = 0
    for parent, _, filenames in directory.walk():
        for name in filenames:
            with suppress(OSError):  # another process may be evicting it
                size += (parent / name).lstat().st_size
    return size
