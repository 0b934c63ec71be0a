"""Candidate locations of a run's images, opened lazily in order of likelihood."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from visionkit.datasets import ImageDataset, open_data
from visionkit.datasets.formats.archives import is_archive, restore_unpacked_files, unpack_archive
from visionkit.datasets.image_store import ImageStore
from visionkit.errors import DataError
from visionkit.images import find_images, without_masks
from visionkit.images.discovery import CONTAINER_SUFFIXES, find_containers, is_image, list_visible_entries
from visionkit.recipes.loader import read_recipe
from visionkit.recipes.overrides import drop_none_values
from visionkit.registry import names
from visionkit.runs import RunDirectory, RunFile

IN_MEMORY_PATH_PATTERN = re.compile(r"([\w.-]+)#\d+")


def find_run_format(run: RunDirectory, data: Any) -> str | None:
    """Return the `format` option that `run` was trained with, if `data` is the path of its dataset."""
    if not (isinstance(data, str | os.PathLike) and run.has_file(RunFile.RECIPE)):
        return None
    is_run_source = os.path.abspath(Path(data).expanduser()) == run.read_metrics().get("data", {}).get(
        "source"
    )
    return read_recipe(run / RunFile.RECIPE).data.get("format") if is_run_source else None


class SearchLocations:
    """Iterable of the image stores to search. See `find_run_images` for the arguments."""

    def __init__(
        self, run: RunDirectory, new_location: Any, fallback_data: ImageDataset | None, allow_download: bool
    ) -> None:
        self._run = run
        self._fallback_data = fallback_data
        self._allow_download = allow_download
        paths = [row["path"] for row in run.read_split()]
        self._files = [
            os.path.join(run.path, path) for path in paths if not IN_MEMORY_PATH_PATTERN.fullmatch(path)
        ]
        self._dataset_names = sorted(
            {match[1] for match in map(IN_MEMORY_PATH_PATTERN.fullmatch, paths) if match}
            & set(names("dataset"))
        )
        location = Path(new_location).expanduser() if isinstance(new_location, str | os.PathLike) else None
        self.directory = location if location and not location.is_file() else None
        self.data: ImageDataset | None = None
        if new_location is not None and not self.directory:
            # Pass `model_classes`, or `open_data` may reject a single class.
            scores = run.read_metrics().get("test") or {}
            classes = scores.get("classes")
            if run.has_file(RunFile.MODEL_CARD):
                classes = run.read_model_card(allow_unfinished=True).classes
            self.data = open_data(new_location, model_classes=classes)

    def __iter__(self) -> Iterator[ImageStore]:
        if self.data is not None:
            yield self.data.store
        # If the run used only registered datasets, `self.directory` is their `root` and is not scanned.
        if self.directory and (self._files or not self._dataset_names):
            yield from _create_file_store(without_masks(find_images(self.directory)))
        if self._allow_download:
            restore_unpacked_files(self._files)
        yield from _create_file_store(filter(os.path.isfile, self._files))
        if self._fallback_data is not None:
            yield self._fallback_data.store
        yield from self._open_registered_datasets()
        yield from _create_file_store(self._find_sibling_files())
        if self._allow_download:
            yield from _create_file_store(self._extract_embedded_images())

    def _extract_embedded_images(self) -> Iterator[Path]:
        """Yield the images in the Parquet and npz files of the new location, or else of the run's source."""
        source = Path(self.directory or self._run.read_metrics().get("data", {}).get("source", ""))
        if self.directory or source.is_absolute():
            for path in [source] if source.suffix.lower() in CONTAINER_SUFFIXES else find_containers(source):
                with contextlib.suppress(DataError):
                    yield from find_images(unpack_archive(path))

    def _open_registered_datasets(self) -> Iterator[ImageStore]:
        options = read_recipe(self._run / RunFile.RECIPE).data if self._run.has_file(RunFile.RECIPE) else {}
        options = options | drop_none_values(
            root=self.directory or self._run.read_metrics().get("data", {}).get("root")
        )
        for name in self._dataset_names if self._allow_download else ():
            try:
                yield open_data(name, **options).store
            except DataError:  # the dataset's files have moved
                if self.directory:
                    raise

    def _find_sibling_files(self) -> list[Path]:
        """Return other images in the run's source directories: possibly renamed, converted or relabelled."""
        paths: list[Path] = []
        source = self._run.read_metrics().get("data", {}).get("source", "")
        for directory in sorted({os.path.dirname(file) for file in self._files}):
            with contextlib.suppress(DataError):
                paths += [Path(entry) for entry in list_visible_entries(Path(directory)) if is_image(entry)]
        with contextlib.suppress(DataError):
            # The unpacked archive may have been deleted from the cache.
            if self._allow_download and os.path.isabs(source) and is_archive(Path(source)):
                return without_masks(find_images(unpack_archive(Path(source))))
            if self._files and os.path.isabs(source) and os.path.isdir(source):
                paths += find_images(source)
        recorded_paths = set(self._files)
        return [path for path in without_masks(sorted(set(paths))) if str(path) not in recorded_paths]


def _create_file_store(paths: Iterable[str | Path]) -> Iterator[ImageStore]:
    if files := list(dict.fromkeys(map(os.path.abspath, paths))):
        yield ImageStore(files, files)
