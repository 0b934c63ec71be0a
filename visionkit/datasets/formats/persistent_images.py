"""Persistent copies of an archive's images, which stay valid after cache eviction or an archive change."""

import filecmp
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from visionkit.datasets.cache.unpacked_archives import UNPACKED_DIRECTORY
from visionkit.errors import DataError
from visionkit.utils import progress
from visionkit.utils.formatting import format_count
from visionkit.utils.storage import get_cache_directory, replace_atomically, shorten_name


def find_unpacked_paths(paths: Iterable[Path]) -> dict[Path, tuple[Path, Path]]:
    """Map each of `paths` that is in the cache to its archive's directory and its relative path."""
    cache_directory = get_cache_directory(UNPACKED_DIRECTORY)
    prefixes = {Path(os.path.abspath(cache_directory)).parts, cache_directory.resolve().parts}
    locations = {}
    for path in paths:
        for prefix in prefixes:
            if path.parts[: len(prefix)] == prefix:
                root_depth = len(prefix) + 2  # includes the digest and the archive's name
                locations[path] = Path(*path.parts[:root_depth]), Path(*path.parts[root_depth:])
    return locations


class PersistentImages:
    """The copies of an archive's files that a manifest lists, in `NAME-images/ARCHIVE` beside it.

    Attributes:
        persistent_paths: The path of the copy, for each of `paths` that is in the cache.
        conflicting_paths: Existing copies that differ from the archive's current content.
    """

    def __init__(self, paths: Iterable[Path], manifest: Path) -> None:
        locations = find_unpacked_paths(paths)
        directory_name = shorten_name(manifest.stem, "-images")
        self._output_directory = Path(os.path.abspath(manifest)).with_name(directory_name)
        self._archive_directories = sorted({root for root, _ in locations.values()})
        self.persistent_paths = {
            path: self._output_directory / root.name / subpath for path, (root, subpath) in locations.items()
        }
        self.conflicting_paths = [
            copy
            for path, copy in self.persistent_paths.items()
            if copy.exists() and path.exists() and not filecmp.cmp(path, copy)
        ]

    def copy_missing_files(self) -> None:
        """Copy the missing files, including masks. Existing files are never overwritten."""
        for source in self._archive_directories:
            target = self._output_directory / source.name
            target_paths = {
                file: target / file.relative_to(source) for file in source.rglob("*") if file.is_file()
            }
            if missing_files := [file for file, copy in target_paths.items() if not os.path.lexists(copy)]:
                progress.log_message(
                    f"Copying {format_count(len(missing_files), 'file')} from the archive to {target}. "
                    "The manifest refers to these files, so keep that directory."
                )
            try:
                for file in missing_files:
                    target_paths[file].parent.mkdir(parents=True, exist_ok=True)
                    with replace_atomically(target_paths[file], durable=False) as temporary_path:
                        shutil.copy2(file, temporary_path)
            except OSError as error:
                raise DataError(f"Cannot copy the images to {target}: {error.strerror or error}.") from error
