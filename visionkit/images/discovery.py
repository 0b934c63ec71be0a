"""Discovery of the image files in a directory tree."""

import os
import re
from collections import deque
from contextlib import suppress
from pathlib import Path

from visionkit.errors import DataError
from visionkit.images import dicom

MAX_DEPTH = 32
# Includes formats with optional dependencies, so that a missing package causes an error, not skipped files.
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
    | {".avif", ".pbm", ".pgm", ".ppm", ".pnm", ".jp2", ".j2k", ".heic", ".heif", ".hif", ".dcm", ".dicom"}
)
# Files that embed images in a table or an array.
CONTAINER_SUFFIXES = (".parquet", ".arrow", ".npz")
_SYSTEM_DIRECTORY_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}
_IGNORED_NAMES = {*_SYSTEM_DIRECTORY_NAMES, "dicomdir"}
_RUN_MARKER_FILES = ({"model.json", "model.safetensors"}, {"split.csv", "history.csv"})
_DIGITS_PATTERN = re.compile(r"(\d+)")


def natural_key(text: str) -> tuple[tuple[str | int, ...], str]:
    """Return a case-insensitive sort key that orders digits numerically: 2 before 10."""
    tokens = _DIGITS_PATTERN.split(text.casefold())
    return tuple(int(token) if index % 2 else token for index, token in enumerate(tokens)), text


def find_images(folder: str | os.PathLike[str]) -> list[Path]:
    """Return all image files under the directory `folder`, including masks, in natural sort order.

    Hidden files, system directories and visionkit run directories are skipped. Symbolic links are followed,
    and a directory that is reachable by multiple paths is listed once.

    Raises:
        DataError: A directory cannot be listed, or is nested more than `MAX_DEPTH` levels deep.
    """
    root = Path(folder)
    real_root = Path(os.path.realpath(root))
    visited_paths = set(real_root.parents)  # a symlink to an ancestor must not add the siblings of `root`
    image_names: dict[Path, list[str]] = {}
    directory_queue = deque([(root, 0)])
    while directory_queue:
        directory, depth = directory_queue.pop()
        if (real_path := Path(os.path.realpath(directory))) in visited_paths:
            continue
        visited_paths.add(real_path)
        if depth > MAX_DEPTH:
            raise DataError(f"{directory} exceeds the maximum depth of {MAX_DEPTH}. Flatten the directories.")
        entries = list_visible_entries(directory)
        entry_names = {entry.name for entry in entries}
        if depth and any(marker_files <= entry_names for marker_files in _RUN_MARKER_FILES):
            continue
        image_names[directory] = [entry.name for entry in entries if is_image(entry)]
        for entry in sorted(filter(is_directory, entries), key=lambda entry: entry.name):
            # Symlinks are visited last, so that a directory is listed under its real path.
            (directory_queue.appendleft if entry.is_symlink() else directory_queue.append)(
                (Path(entry), depth + 1)
            )
    directories = sorted(image_names, key=lambda path: [natural_key(component) for component in path.parts])
    return [path / name for path in directories for name in sorted(image_names[path], key=natural_key)]


def find_containers(directory: str | os.PathLike[str]) -> list[Path]:
    """Return the files under `directory` that may embed images, without caches and hidden files."""
    return sorted(
        path
        for path in Path(directory).rglob("*")
        if path.suffix.lower() in CONTAINER_SUFFIXES
        and not any(name.startswith((".", "cache-")) for name in path.relative_to(directory).parts)
    )


def count_hidden_images(root: str | os.PathLike[str]) -> int:
    """Count the images that `find_images` skips because a path component starts with a dot."""
    image_count = 0
    visited_paths: set[str] = {str(parent) for parent in Path(os.path.realpath(root)).parents}
    directory_stack = [(os.fspath(root), False)]
    while directory_stack:
        directory, is_hidden = directory_stack.pop()
        if (real_path := os.path.realpath(directory)) in visited_paths:
            continue
        visited_paths.add(real_path)
        with suppress(OSError), os.scandir(directory) as entries:
            for entry in entries:
                is_entry_hidden = is_hidden or entry.name.startswith(".")
                if entry.name.lower() in _IGNORED_NAMES or entry.name.startswith("._"):  # macOS metadata
                    continue
                if is_directory(entry):
                    directory_stack.append((entry.path, is_entry_hidden))
                elif is_entry_hidden and is_image(entry):
                    image_count += 1
    return image_count


def list_visible_entries(directory: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(directory) as entries:
            unhidden_entries = (entry for entry in entries if not entry.name.startswith("."))
            return [entry for entry in unhidden_entries if entry.name.lower() not in _IGNORED_NAMES]
    except OSError as error:
        raise DataError(f"Cannot list the directory {directory}: {error.strerror}.") from error


def is_directory(entry: os.DirEntry[str]) -> bool:
    # DirEntry.is_dir raises on a symlink loop.
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def is_image(entry: os.DirEntry[str]) -> bool:
    suffix = os.path.splitext(entry.name)[1].lower()
    if suffix in IMAGE_SUFFIXES:
        return not is_directory(entry)  # includes broken symlinks, which decoding reports as unreadable
    # DICOM files often lack a standard suffix: IM0001, 1.2.840.113619.2, 0001.IMA.
    if (suffix in ("", ".ima") or suffix[1:].isdigit()) and os.path.isfile(entry):
        try:
            with open(entry, "rb") as file:
                return dicom.is_dicom(file.read(dicom.HEADER_LENGTH))
        except OSError:
            return True  # include `entry`, so that decoding reports it as unreadable
    return False
