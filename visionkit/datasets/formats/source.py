"""The path that a format reader examines, with an inventory of its files that all readers share."""

import functools
import mmap
import os
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from visionkit.datasets.formats.archives import is_archive, unpack_archive
from visionkit.datasets.formats.listing import EVAL_SPLIT
from visionkit.datasets.formats.mask_directories import exclude_mask_directories
from visionkit.datasets.formats.path_labels import parse_directory_split, parse_table_split
from visionkit.datasets.options import DatasetOptions
from visionkit.datasets.tabular.path_resolution import ImagePathIndex
from visionkit.errors import OptionError
from visionkit.images import find_images, without_masks
from visionkit.images.discovery import IMAGE_SUFFIXES, is_directory, list_visible_entries
from visionkit.runs import RunFile

_MAX_DEPTH = 6
_RUN_FILES = frozenset((RunFile.MODEL_CARD, RunFile.METRICS, RunFile.HISTORY))
_STARTED_RUN_FILES = frozenset((RunFile.RECIPE, RunFile.SPLIT))


class DataSource:
    """A directory or file that a format reader examines. An archive is already unpacked.

    Attributes:
        path: The absolute path of the directory or file.
        root: The directory of the images: `path`, or for a file, the option `root` or the file's directory.
        options: The dataset options.
        warnings: Warnings for the user. A reader may append to it.
        info_messages: How the input was interpreted. A reader may append to it.
        used_files: The annotation files that were read. A reader adds its files, so that they are neither
            read again as tables nor reported as unused.
    """

    def __init__(self, path: str | os.PathLike[str], options: DatasetOptions | None = None) -> None:
        self.options = options or DatasetOptions()
        self.path = _unpack_path(path)
        if self.path.is_dir() and self.options.root:
            raise OptionError(f"The option 'root' does not apply to a directory; got {self.options.root}.")
        default_root = self.path if self.path.is_dir() else self.path.parent
        self.root = _unpack_path(self.options.root) if self.options.root else default_root
        self.warnings: list[str] = []
        self.info_messages: list[str] = []
        self.used_files: set[Path] = set()
        self._results: dict[Callable[..., Any], Any] = {}

    @cached_property
    def images(self) -> list[Path]:
        """The absolute paths of the image files, without masks."""
        if not self.path.is_dir():
            return [*self.path_index.images]
        return exclude_mask_directories(self.root, without_masks(self.images_and_masks))

    @cached_property
    def image_set(self) -> frozenset[Path]:
        return frozenset(self.images)

    @cached_property
    def images_and_masks(self) -> list[Path]:
        return find_images(self.root)

    @cached_property
    def path_index(self) -> ImagePathIndex:
        return ImagePathIndex(self.root, self.images if self.path.is_dir() else None)

    def with_images(self, images: list[Path]) -> DataSource:
        """Return a source whose files describe `images`, such as those extracted from its shards."""
        source = DataSource(self.path, self.options)
        source.images = images
        source.used_files = self.used_files
        source._image_directory = self.root
        return source

    def find_files(self, *suffixes: str) -> list[Path]:
        """Return the files other than images whose names end with one of the lowercase `suffixes`.

        Six directory levels are searched, shallowest first. If `path` is a file, only that file can match.
        """
        return [Path(name) for name in self._file_names if name.lower().endswith(suffixes)]

    def format_path(self, path: Path) -> str:
        """Return `path` for a message: relative to `root`, if it is inside it."""
        return str(path).removeprefix(f"{self.root}{os.sep}")

    def infer_split(self, path: Path) -> str | None:
        """Return the split that an annotation file implies by its name or its directories."""
        # A directory that holds all images only wraps the dataset, whatever its name.
        names = [parent.name for parent in path.parents if not self._image_directory.is_relative_to(parent)]
        splits = [parse_table_split(path.name), *map(parse_directory_split, names)]
        # As in Hugging Face, any word of the name counts for the file's own directory, as in `test-hard`.
        splits += map(parse_table_split, names if path.stem == "metadata" else names[:1])
        split = next(filter(None, splits), None)
        return "test" if split == EVAL_SPLIT and path.stem == "metadata" else split  # as in Hugging Face

    @cached_property
    def _image_directory(self) -> Path:
        return Path(os.path.commonpath({path.parent for path in self.images} or [self.root]))

    @cached_property
    def _file_names(self) -> list[str]:
        if not self.path.is_dir():
            return [str(self.path)]
        file_names = []
        visited_paths = set(Path(os.path.realpath(self.path)).parents)
        queue = [(self.path, 1)]
        for directory, depth in queue:
            if (real_path := Path(os.path.realpath(directory))) in visited_paths:
                continue
            visited_paths.add(real_path)
            entries = sorted(list_visible_entries(directory), key=lambda entry: entry.name)
            names = {entry.name for entry in entries}
            if depth > 1 and (names & _RUN_FILES or names >= _STARTED_RUN_FILES):
                continue
            for entry in entries:
                if is_directory(entry):
                    queue += [(Path(entry), depth + 1)] if depth < _MAX_DEPTH else []
                elif os.path.splitext(entry.name)[1].lower() not in IMAGE_SUFFIXES and os.path.isfile(entry):
                    file_names.append(entry.path)
        return file_names


def cache_per_source[T](function: Callable[[DataSource], T]) -> Callable[[DataSource], T]:
    """Memoize `function` for each source, so that detection and reading share one result."""

    @functools.wraps(function)
    def get_result(source: DataSource) -> T:
        if function not in source._results:
            source._results[function] = function(source)
        result: T = source._results[function]
        return result

    return get_result


def contains_markers(path: Path, markers: Iterable[bytes]) -> bool:
    """Return whether the file contains all `markers`. This preselects files without parsing them."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return all(content.find(marker) >= 0 for marker in markers)
    except OSError, ValueError:  # `mmap` rejects an empty file
        return False


def _unpack_path(path: str | os.PathLike[str]) -> Path:
    absolute_path = Path(os.path.abspath(Path(path).expanduser()))
    return unpack_archive(absolute_path) if is_archive(absolute_path) else absolute_path
