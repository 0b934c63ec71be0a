"""Detection of a table's image column, and resolution of its values to files."""

import contextlib
import filecmp
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote, urlsplit

from visionkit.datasets.formats import listing
from visionkit.datasets.formats.listing import casefold_text
from visionkit.datasets.formats.path_labels import parse_directory_split
from visionkit.datasets.tabular import column_names
from visionkit.datasets.tabular.columns import find_group_columns
from visionkit.datasets.tabular.records import has_image_suffix
from visionkit.datasets.tabular.spreadsheet_artifacts import (
    drop_summary_rows,
    is_rounded_id,
    reject_rounded_ids,
)
from visionkit.datasets.tabular.table import TextTable
from visionkit.errors import DataError
from visionkit.images import without_masks
from visionkit.images.discovery import is_directory, is_image, list_visible_entries
from visionkit.utils.csv_files import normalize_column_name, normalize_id
from visionkit.utils.formatting import shorten_text

_SAMPLE_SIZE = 200
_MAX_MATCH_COUNT = 50
_MAX_QUOTED_LENGTH = 160
# The image search is bounded, because a table may be in a large tree such as the home directory.
_MAX_DEPTH = 6
_MAX_ENTRY_COUNT = 1_000_000
_TABLE_DIRECTORY_PATTERN = re.compile(r"label|annotation|meta|csv|split|table|manifest|ground.?truth|list")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Added by Label Studio.


class AmbiguousPathMessage(str):
    """The error message of a row whose path matches several images, as opposed to none."""


class ImagePathIndex:
    """An index of the images under `directory` by path suffix. It is built lazily, on the first lookup."""

    def __init__(self, directory: Path, images: Sequence[Path] | None = None) -> None:
        self.directory = directory
        self._specified_images = images

    @cached_property
    def images(self) -> Sequence[Path]:
        if self._specified_images is not None:
            return self._specified_images
        paths = list(_walk_images(self.directory))
        should_search_parent = not paths and _TABLE_DIRECTORY_PATTERN.search(
            casefold_text(self.directory.name)
        )
        return without_masks(_walk_images(self.directory.parent) if should_search_parent else paths)

    @cached_property
    def _paths_by_suffix(self) -> dict[tuple[str, ...], list[Path]]:
        index = defaultdict(list)
        for path in self.images:
            suffix: tuple[str, ...] = (_normalize_stem(path.name),)
            index[suffix].append(path)
            for directory in map(casefold_text, path.parts[-2 : -_MAX_DEPTH - 2 : -1]):
                index[suffix := (directory, *suffix)].append(path)
        return index

    @cached_property
    def _directory_names(self) -> set[str]:
        depth = len(self.directory.parts)
        parents = {path.parts[depth:-1] for path in self.images}
        return {casefold_text(name) for names in parents for name in names}

    def find_matches(self, text: str, hints: Collection[str] = ()) -> list[Path]:
        """Return the longest path-suffix matches of `text`, ignoring extensions. `hints` break ties."""
        index = self._paths_by_suffix
        *directories, name = _split_path(text)
        stems = (_normalize_stem(name), _normalize_stem(_UPLOAD_PREFIX.sub("", name)))
        suffix: tuple[str, ...] = (next((stem for stem in stems if (stem,) in index), ""),)
        while directories and (casefold_text(directories[-1]), *suffix) in index:
            suffix = (casefold_text(directories.pop()), *suffix)
        while len(matches := index.get(suffix, [])) > 1:
            if len(parents := [hint for hint in hints if (hint, *suffix) in index]) != 1:
                break
            suffix = (parents[0], *suffix)
        if len(matches) > _MAX_MATCH_COUNT:  # Ranking more matches per row is slow and unreliable.
            return matches[:_MAX_MATCH_COUNT]
        if len(suffix) == 1 and directories and casefold_text(directories[-1]) in self._directory_names:
            # A missing cats/1.jpg must not resolve to dogs/1.jpg.
            parent = casefold_text(directories[-1])
            matches = [path for path in matches if parent in map(casefold_text, path.parts)]
        return [path for path in matches if name in (path.name, path.stem)] or matches


def resolve_image_paths(
    table: TextTable, base: Path, path_index: ImagePathIndex, split: str | None, column: str | None = None
) -> tuple[TextTable, dict[int, str]]:
    """Return `table` with its `paths` set, and an error message for each unresolved row index.

    Args:
        table: The parsed table.
        base: The base directory of relative paths.
        path_index: The fallback index, which is searched if most paths do not exist.
        split: The split that the table's file name or directory implies.
        column: The image column. It is detected by default.
    """
    if column is None and (column := find_image_column(table, base, path_index)):
        has_image_header = normalize_column_name(column) in column_names.IMAGE
        if not has_image_header and path_index.find_matches(column):
            column = find_image_column(table := table.demote_header(), base, path_index)
    root = path_index.directory
    if column is None:
        raise DataError(f"No column of {table.source} matches images in {root}. {table.describe_columns()}")
    table.get_column(column)  # Raises if the column name is duplicated.
    reject_rounded_ids(table, column)
    table = drop_summary_rows(table, column, base)
    cells = table.columns[column]
    paths = [_resolve_path(cell, base) for cell in cells]
    missing_rows = [row for row, path in enumerate(paths) if not os.path.isfile(path)]
    # Search `path_index` only if most paths are missing. Otherwise a file name match is a different image.
    should_use_index = sum(bool(cells[row]) for row in missing_rows) > sum(map(bool, cells)) / 2
    hint_columns = [values for name, values in table.columns.items() if name != column]
    errors: dict[int, str] = {}
    for row in missing_rows:
        cell = cells[row]
        hints = {casefold_text(values[row]) for values in hint_columns}
        matches = path_index.find_matches(cell, hints) if should_use_index and cell else []
        if 1 < len(matches) < _MAX_MATCH_COUNT:
            matches = _select_best_matches(matches, hints, base, split)
        cell = shorten_text(" ".join(cell.splitlines()), _MAX_QUOTED_LENGTH)
        if len(matches) == 1:
            paths[row] = matches[0]
        elif matches:
            errors[row] = AmbiguousPathMessage(
                f"'{cell}' may be {matches[0]} or {matches[1]}. Set the image directory with --root"
            )
        elif not cell:
            errors[row] = f"the path is empty in the column {column!r}"
        elif should_use_index:
            errors[row] = f"there is no file '{cell}' under {root}. Set the image directory with --root"
        else:
            errors[row] = (
                f"there is no file '{cell}' (resolved to {shorten_text(paths[row], _MAX_QUOTED_LENGTH)})"
            )
    external_match_rows = [row for row in missing_rows if row not in errors and base != paths[row].parent]
    _reject_cross_split_matches(cells, paths, external_match_rows, split, errors)
    _reject_shared_matches(cells, paths, [row for row in missing_rows if row not in errors], errors)
    table = table.drop_columns([column])
    return replace(table, image_column=column, paths=paths, splits=[split] * len(table)), errors


def find_image_column(table: TextTable, base: Path, path_index: ImagePathIndex) -> str | None:
    """Return the image column's name. Prefer file name columns, because ids may be row numbers."""
    stride = len(table) // _SAMPLE_SIZE + 1
    sample_cells = {name: [*filter(None, cells[::stride])] for name, cells in table.columns.items()}
    file_columns = [
        name for name, cells in sample_cells.items() if _is_majority(map(has_image_suffix, cells))
    ]
    candidate_columns = file_columns or list(sample_cells)

    def is_resolvable(column: str, aggregate: Callable[[Iterator[bool]], bool]) -> bool:
        if aggregate(os.path.isfile(_resolve_path(cell, base)) for cell in sample_cells[column]):
            return True
        return aggregate(bool(path_index.find_matches(cell)) for cell in sample_cells[column])

    name_matches = [name for name in table.find_columns(column_names.IMAGE) if name in candidate_columns]
    best_column = next((name for name in name_matches if is_resolvable(name, any)), None)
    if best_column and (file_columns or normalize_column_name(best_column) not in ("id", "uid")):
        return best_column
    matches = file_columns or [
        name for name, cells in sample_cells.items() if len(set(cells)) > len(cells) / 2
    ]
    matches = [name for name in matches if name not in name_matches and is_resolvable(name, _is_majority)]
    if best_column:  # `best_column` may contain row numbers, so also consider the other id columns.
        id_columns = [name for name in matches if normalize_column_name(name).endswith(("id", "name"))]
        id_columns = [name for name in id_columns if name not in find_group_columns(table)]
        matches = [
            best_column,
            *(name for name in id_columns if sample_cells[name] != sample_cells[best_column]),
        ]
    if len(matches) > 1:
        raise DataError(
            f"{table.source} has multiple candidate image columns: {listing.format_quoted_names(matches)}. "
            f"If they are images of one case, pass --images {shorten_text(','.join(matches), 200)!r}. "
            "Otherwise, rename the correct one to 'path'."
        )
    rounded_columns = (
        name for name, cells in sample_cells.items() if _is_majority(map(is_rounded_id, cells))
    )
    return next(itertools.chain(matches, name_matches, file_columns, rounded_columns), None)


def _is_majority(flags: Iterator[bool]) -> bool:
    values = list(flags)
    return sum(values) > len(values) / 2


def _resolve_path(text: str, base: Path) -> Path:
    path = os.path.join(base, text)
    if not os.path.isfile(path):
        path = os.path.join(base, os.path.expanduser(text.replace("\\", "/")))
    return Path(os.path.normpath(path))


def _split_path(text: str) -> list[str]:
    """Split a path or URL into its directory names and file name. URLs are never fetched."""
    if "?d=" in text:  # Label Studio's URL for a local file.
        text = unquote(text.partition("?d=")[2])
    elif "://" in text or "/data/upload/" in text:
        with contextlib.suppress(ValueError):
            text = unquote(urlsplit(text).path)
    return re.split(r"[/\\]+", text)


def _normalize_stem(name: str) -> str:
    """Remove the extension of `name`, and the characters that uploads and spreadsheets strip."""
    stem = os.path.splitext(name)[0] if has_image_suffix(name) else name
    return normalize_id(re.sub(r"[^-\w.]", "", casefold_text(stem).replace(" ", "_")))


def _select_best_matches(paths: list[Path], hints: set[str], base: Path, split: str | None) -> list[Path]:
    """Return the best `paths`, ranked by: under `base`, `hints` matches, in the row's split, not in test."""
    row_split = next(filter(None, map(listing.parse_split_name, sorted(hints))), split)
    depth = len(os.path.commonpath(paths).split(os.sep))
    available_splits = {parse_directory_split(name) for path in paths for name in path.parts[depth:-1]}
    row_split = listing.resolve_split_alias(row_split, available_splits)

    def score_path(path: Path) -> tuple[bool, int, bool, bool]:
        directories = path.parts[depth:-1]
        hint_count = len(hints.intersection(map(casefold_text, directories)))
        is_in_split = bool(row_split) and row_split in map(parse_directory_split, directories)
        is_test = "test" in map(listing.parse_split_name, directories)
        return path.is_relative_to(base), hint_count, is_in_split, not is_test

    scores = [score_path(path) for path in paths]
    best_score = max(scores)
    best_path, *tied_paths = (path for path, score in zip(paths, scores, strict=True) if score == best_score)
    with contextlib.suppress(OSError):  # Kaggle archives often contain identical copies of a directory.
        distinct_files = (path for path in tied_paths if not filecmp.cmp(best_path, path, shallow=False))
        return [best_path, *itertools.islice(distinct_files, 1)]
    return [best_path, *tied_paths]


def _reject_cross_split_matches(
    cells: list[str], paths: list[Path], rows: list[int], split: str | None, errors: dict[int, str]
) -> None:
    """Record errors for numeric names that matched outside `split`, since numbering may restart per split."""
    numeric_rows = [row for row in rows if normalize_id(Path(cells[row]).stem).isdecimal()]
    split_by_row = {row: parse_directory_split(paths[row].parent.name) for row in numeric_rows}
    split = listing.resolve_split_alias(split, set(split_by_row.values()))
    if split == "test" or (split and _is_majority(name == split for name in split_by_row.values())):
        for row in (row for row, name in split_by_row.items() if name not in (None, split)):
            cell = cells[row]
            errors[row] = f"there is no {split} file '{cell}', only {paths[row]}. To use it, pass --root"


def _reject_shared_matches(
    cells: list[str], paths: list[Path], rows: list[int], errors: dict[int, str]
) -> None:
    """Record errors for paths in different directories, such as a/1.jpg and b/1.jpg, that match one file."""
    cell_by_path: dict[Path, str] = {}
    for row in rows:
        first_cell = cell_by_path.setdefault(paths[row], cells[row])
        if _split_path(first_cell)[:-1] != _split_path(cells[row])[:-1]:
            errors[row] = f"'{cells[row]}' and '{first_cell}' both resolve to {paths[row]}. Correct the paths"


def _walk_images(root: Path) -> Iterator[Path]:
    queue = [(root, 1)]
    entry_count = 0
    for directory, depth in queue:
        with contextlib.suppress(DataError):
            entries = sorted(list_visible_entries(directory), key=lambda entry: entry.name)
            if (entry_count := entry_count + len(entries)) > _MAX_ENTRY_COUNT:
                return
            yield from (Path(entry) for entry in entries if is_image(entry))
            if depth < _MAX_DEPTH:
                queue += [(Path(entry), depth + 1) for entry in entries if is_directory(entry)]
