"""Safe extraction of zip and tar archives, and of embedded images, into the cache."""

import functools
import hashlib
import io
import lzma
import os
import re
import shutil
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from compression.zstd import ZstdError
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple, cast

from visionkit.datasets.cache import array_cache, unpacked_archives
from visionkit.datasets.formats.downloads import lock_cache_entry
from visionkit.datasets.formats.npz_files import NpzFile
from visionkit.datasets.tabular.arrow_files import ArrowFile
from visionkit.errors import DataError
from visionkit.images.discovery import CONTAINER_SUFFIXES
from visionkit.utils import progress
from visionkit.utils.storage import compute_sha256, get_cache_directory, rename_with_retries

MAX_UNPACKED_BYTES = 20 * 10**9
MAX_FILE_COUNT = 500_000
_ARCHIVE_NAME_PATTERN = re.compile(r"\.(zip|tar|tar\.(gz|bz2|xz|zst)|t(gz|bz2|xz|zst))$")
_WINDOWS_SYSTEM_IDS = (0, 10, 11, 14)  # FAT, both ids of NTFS, and VFAT
_UTF_8_FLAG = 0x800
_ABSOLUTE_PATH_PATTERN = re.compile(r"[/\\]|[A-Za-z]:")
_CORRUPT_ARCHIVE_ERRORS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    ZstdError,
    EOFError,
    RuntimeError,
    KeyError,
    UnicodeError,
)


class _ArchiveMember(NamedTuple):
    """An archive member. `size` is reliable, because zipfile and tarfile read at most `size` bytes."""

    name: str
    size: int
    open: Callable[[], IO[bytes] | None] | None


type _MemberLister = Callable[[], Iterator[_ArchiveMember]]


def is_archive(path: Path) -> bool:
    return bool(_ARCHIVE_NAME_PATTERN.search(path.name.lower())) and path.is_file()


def unpack_archive(archive: Path) -> Path:
    """Return the cache directory with the archive's content, which is verified and repaired on every call.

    The directory is protected from eviction until this process exits.

    Raises:
        DataError: The archive is corrupt, exceeds the size limits, has directory names in an unknown
            encoding, or has a path outside the extraction directory.
    """
    suffix = archive.suffix.lower()
    open_archive = (
        _open_container if suffix in CONTAINER_SUFFIXES else _open_zip if suffix == ".zip" else _open_tar
    )
    try:
        with open_archive(archive) as (digest, list_members):
            stem = Path(archive.stem).stem if archive.stem.lower().endswith(".tar") else archive.stem
            entry = get_cache_directory(unpacked_archives.UNPACKED_DIRECTORY) / digest[:12]
            directory = entry / stem
            unpacked_archives.acquire_lease(entry)
            if not _is_intact(directory, archive, list_members):
                with lock_cache_entry(entry, unpacked_archives.get_lock(entry)):
                    # Another process may have extracted it while this one waited for the lock.
                    if not _is_intact(directory, archive, list_members):
                        if directory.is_dir():
                            progress.log_message(f"The cached files differ from the archive {archive.name}.")
                        progress.log_message(f"Unpacking {archive.name} into {directory}")
                        _extract_members(list_members(), archive, directory)
    except OSError as error:
        raise DataError(f"Cannot unpack {archive}: {error.strerror or error}.") from error
    except _CORRUPT_ARCHIVE_ERRORS as error:
        hint = "Unpack it manually, or download it again."
        raise DataError(f"Cannot unpack {archive}: {error}. {hint}") from error
    array_cache.enforce_limit()
    return directory


def restore_unpacked_files(paths: Iterable[str]) -> None:
    """Unpack again the archives from which any of `paths` came, where those archives still exist."""
    for entry in unpacked_archives.find_entries(paths):
        for record in unpacked_archives.read_records(entry).values():
            restore_unpacked_files([record["archive"]])  # a Parquet file may itself be in an archive
            with suppress(DataError):
                unpack_archive(Path(record["archive"]))


def _split_member_name(name: str) -> tuple[str, ...]:
    return tuple(part for part in re.split(r"[/\\]", name) if part not in ("", "."))


def _decode_member_name(
    archive: Path, raw_name: bytes, code_page: str, *, may_be_utf_8: bool = True, has_wrapper: bool = False
) -> str:
    """Decode a name with no declared encoding. macOS and Linux use UTF-8; code pages cannot be detected.

    `code_page` is therefore assumed only for file names and for a wrapper directory, which name no class.
    """
    text = raw_name.decode("utf-8", "replace")
    directories = re.split(r"[/\\]", text)[has_wrapper:-1]
    has_ascii_directories = "".join(directories).isascii()
    if "\ufffd" not in text and (may_be_utf_8 or has_ascii_directories):
        return text
    if has_ascii_directories:
        _report_code_page(archive, code_page)
        return raw_name.decode(code_page)
    printable_name = re.sub(r"[^ -~]", "?", text)
    raise DataError(
        f"{archive} does not declare the encoding of file names such as {printable_name}, so class names "
        "could be wrong. Unpack it on a system with the locale that created it, and pass the directory."
    )


@functools.cache  # once for each archive
def _report_code_page(archive: Path, code_page: str) -> None:
    progress.log_message(
        f"Warning: {archive.name} does not declare the encoding of its file names, so {code_page} was "
        "assumed. If the labels depend on non-ASCII file names, unpack it yourself and pass the directory."
    )


def _get_zip_member_name(archive: Path, info: zipfile.ZipInfo, has_wrapper: bool) -> str:
    if info.flag_bits & _UTF_8_FLAG:
        return info.filename
    raw_name = info.orig_filename.encode("cp437")
    # zipfile has applied an Info-ZIP Unicode Path field, which holds the checksum of the raw name.
    if zlib.crc32(raw_name).to_bytes(4, "little") in info.extra:
        return info.filename
    # Windows uses its local code page, whose bytes may happen to be valid UTF-8 for different characters.
    may_be_utf_8 = info.create_system not in _WINDOWS_SYSTEM_IDS
    return _decode_member_name(
        archive, raw_name.partition(b"\0")[0], "cp850", may_be_utf_8=may_be_utf_8, has_wrapper=has_wrapper
    )


@contextmanager
def _open_zip(archive: Path) -> Iterator[tuple[str, _MemberLister]]:
    with zipfile.ZipFile(archive) as zip_file:
        top_names = {name.partition("/")[0] for name in zip_file.namelist()}
        entries = [
            (_get_zip_member_name(archive, info, len(top_names) == 1), info) for info in zip_file.infolist()
        ]
        contents = repr([(name, info.CRC, info.file_size) for name, info in entries])
        members = (
            _ArchiveMember(
                name, info.file_size, None if name[-1:] in "/\\" else functools.partial(zip_file.open, info)
            )
            for name, info in entries
        )
        checked_members = list(_validate_members(members, archive))
        yield hashlib.sha256(contents.encode()).hexdigest(), lambda: iter(checked_members)


@contextmanager
def _open_tar(archive: Path) -> Iterator[tuple[str, _MemberLister]]:
    """Open a tar file. It has no index, so members are validated lazily. Links are extracted as copies."""
    digest = compute_sha256(archive)
    with tarfile.open(archive, encoding="utf-8") as tar_file:

        def create_member(info: tarfile.TarInfo) -> _ArchiveMember:
            file = tar_file.extractfile(info)
            size = info.size if file is None or info.isfile() else file.seek(0, os.SEEK_END)
            name = _decode_member_name(archive, info.name.encode(errors="surrogateescape"), "latin-1")
            opener = None if file is None else functools.partial(tar_file.extractfile, info)
            return _ArchiveMember(name, size, opener)

        yield digest, lambda: _validate_members(map(create_member, tar_file), archive)


@contextmanager
def _open_container(path: Path) -> Iterator[tuple[str, _MemberLister]]:
    def list_members() -> Iterator[_ArchiveMember]:
        file = NpzFile(path) if path.suffix.lower() == ".npz" else ArrowFile(path)
        for name, content in file.iterate_images():
            yield _ArchiveMember(name, len(content), functools.partial(io.BytesIO, content))

    yield compute_sha256(path), lambda: _validate_members(list_members(), path)


def _validate_members(members: Iterator[_ArchiveMember], archive: Path) -> Iterator[_ArchiveMember]:
    total_bytes = 0
    for file_count, member in enumerate(members, 1):
        if file_count > MAX_FILE_COUNT or (total_bytes := total_bytes + member.size) > MAX_UNPACKED_BYTES:
            raise DataError(
                f"{archive} exceeds the limit of {MAX_FILE_COUNT:,} files or {MAX_UNPACKED_BYTES / 1e9:.0f} "
                f"GB. If you trust it, unpack it manually and pass the directory. Its first {file_count:,} "
                f"files total {total_bytes / 1e9:.1f} GB."
            )
        if _ABSOLUTE_PATH_PATTERN.match(member.name) or ".." in _split_member_name(member.name):
            raise DataError(f"{archive} is unsafe: {member.name!r} points outside the extraction directory.")
        if sys.platform == "win32" and set(member.name) & set(':*?"<>|'):
            raise DataError(
                f"{archive} contains {member.name!r}, which is an invalid file name on Windows. "
                "Unpack it with a program that renames such files, and pass the directory."
            )
        yield member


def _is_intact(directory: Path, archive: Path, list_members: _MemberLister) -> bool:
    """Return whether `directory` holds exactly the files of `archive`, with their contents."""
    if not os.path.isdir(directory):
        return False
    checksum = unpacked_archives.compute_checksum(directory)
    record = unpacked_archives.read_records(directory.parent).get(directory.name)
    if checksum != (record["checksum"] if record else _compute_archive_checksum(list_members())):
        return False
    if not record or record["archive"] != os.path.abspath(archive):
        with suppress(OSError), unpacked_archives.get_lock(directory.parent):  # the cache may be read-only
            unpacked_archives.write_record(directory, archive, checksum)
    return True


def _compute_archive_checksum(members: Iterator[_ArchiveMember]) -> str:
    checksums = {}
    for member in members:
        if member.open and (source := member.open()):
            with source:
                digest = hashlib.file_digest(cast(io.BufferedIOBase, source), "sha256")
            checksums[_split_member_name(member.name)] = digest.hexdigest()
    return unpacked_archives.combine_checksums(checksums)


def _extract_members(members: Iterator[_ArchiveMember], archive: Path, target: Path) -> None:
    temporary_directory = target.parent / f".{target.parent.name}.partial"  # evicted with the cache entry
    shutil.rmtree(temporary_directory, ignore_errors=True)  # left by a process that was killed
    try:
        temporary_directory.mkdir(parents=True)
        created_paths: set[tuple[str, ...]] = set()
        for member in members:
            if member.open and (source := member.open()):
                path = _reserve_member_path(temporary_directory, member.name, created_paths, archive)
                path.parent.mkdir(parents=True, exist_ok=True)
                with source, path.open("wb") as file:
                    shutil.copyfileobj(source, file)
        checksum = unpacked_archives.compute_checksum(temporary_directory)
        _replace_tree(temporary_directory, target)
        unpacked_archives.write_record(target, archive, checksum)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)
        with suppress(OSError):
            target.parent.rmdir()  # succeeds only if it is empty


def _replace_tree(source: Path, target: Path) -> None:
    """Move `source` over `target` file by file, so that valid files remain readable by other processes."""
    if source.is_dir() and target.is_dir(follow_symlinks=False):
        names = {path.name for path in source.iterdir()}
        for path in list(target.iterdir()):
            if path.name not in names:
                _remove_path(path)
        for name in names:
            _replace_tree(source / name, target / name)
        return
    if source.is_dir() or target.is_dir(follow_symlinks=False):
        _remove_path(target)
    rename_with_retries(source, target)


def _remove_path(path: Path) -> None:
    if path.is_dir(follow_symlinks=False):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _reserve_member_path(
    directory: Path, name: str, created_paths: set[tuple[str, ...]], archive: Path
) -> Path:
    """Return a member's path, rejecting case collisions, which would merge classes or overwrite files."""
    parts = _split_member_name(name)
    for prefix in (parts[:count] for count in range(1, len(parts) + 1)):
        if prefix not in created_paths and directory.joinpath(*prefix).exists():
            raise DataError(
                f"The archive contains {'/'.join(prefix)!r} and another name that this file system treats "
                f"as identical, such as A and a. Rename one of them in {archive}."
            )
        created_paths.add(prefix)
    return directory.joinpath(*parts)
