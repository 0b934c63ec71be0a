"""Pairing of images with their sidecars: annotation files that describe one image and have its name."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from visionkit.datasets.formats.source import DataSource, cache_per_source
from visionkit.datasets.tabular.records import has_image_suffix

# `images/train/1.jpg` and `labels/train/1.txt` differ only in a directory with such a name.
_ROLE_DIRECTORY_PATTERN = re.compile(r"(jpeg|png)?images?|imgs?|data|annotations?|ann|labels?|xmls?", re.I)


def pair_sidecars(source: DataSource, files: Iterable[Path]) -> dict[Path, Path]:
    """Return the image of each of `files` that has one in the same or a parallel directory.

    If a directory of `files` has no such image, its files are paired by name alone, where that is unique.
    """
    files_by_directory = defaultdict(list)
    for file in files:
        files_by_directory[file.parent].append(file)
    pairs: dict[Path, Path] = {}
    for directory, directory_files in files_by_directory.items():
        for key in (_get_directory_key(directory), None):
            matches = {
                file: _index_images(source).get((key, _get_image_stem(file)), []) for file in directory_files
            }
            if unique_matches := {file: images[0] for file, images in matches.items() if len(images) == 1}:
                pairs |= unique_matches
                break
    return pairs


@cache_per_source
def _index_images(source: DataSource) -> dict[tuple[str | None, str], list[Path]]:
    keys = {directory: _get_directory_key(directory) for directory in {path.parent for path in source.images}}
    index: dict[tuple[str | None, str], list[Path]] = defaultdict(list)
    for path in source.images:
        index[keys[path.parent], path.stem].append(path)
        index[None, path.stem].append(path)
    return index


def _get_image_stem(file: Path) -> str:
    """Return `1` for both `1.json` and `1.jpg.json`."""
    return Path(file.stem).stem if has_image_suffix(file.stem) else file.stem


def _get_directory_key(directory: Path) -> str:
    return os.sep.join(name for name in directory.parts if not _ROLE_DIRECTORY_PATTERN.fullmatch(name))
