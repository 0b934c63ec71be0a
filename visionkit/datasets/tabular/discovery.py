"""Discovery of the tables and lists that describe the images under a directory."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from visionkit.datasets.formats.listing import casefold_text, format_quoted_names
from visionkit.datasets.formats.path_labels import parse_table_split
from visionkit.datasets.formats.source import DataSource
from visionkit.datasets.tabular import column_names, split_files, text_lists
from visionkit.datasets.tabular.class_ids import NAME_FILE_PATTERN, name_class_ids
from visionkit.datasets.tabular.path_resolution import (
    AmbiguousPathMessage,
    find_image_column,
    resolve_image_paths,
)
from visionkit.datasets.tabular.reader import DOCUMENT_SUFFIXES, read_table
from visionkit.datasets.tabular.size_limits import explain_memory_error
from visionkit.datasets.tabular.table import TextTable, raise_row_errors
from visionkit.errors import DataError
from visionkit.utils.csv_files import normalize_column_name
from visionkit.utils.formatting import format_count

_PREVIEW_LINE_COUNT = 200
_LABEL_FILE_PATTERN = re.compile(r"labels?$|_classes$|annotations?$|ground.?truth|^(train|metadata)$")
_IGNORED_FILE_PATTERN = re.compile(r"submission|predict|^~\$|^(readme|licen[cs]e|copying|citation)")
_LABEL_WORD_PATTERN = re.compile(r"class|categor|anno|truth|gt|default")
_GEOMETRY_FILE_PATTERN = re.compile(r"(?<![a-z])(b?box(es)?|landmarks?|keypoints?|locs)(?![a-z])")
# Column combinations that identify a table of predictions.
_PREDICTION_COLUMNS = (
    ("predicted", "confidence"),
    ("likeliest",),
    ("unfamiliar", "error"),
    ("confidence", "unfamiliar"),
)


def is_label_file_name(name: str) -> bool:
    return bool(_LABEL_FILE_PATTERN.search(casefold_text(Path(name).stem)))


def is_geometry_file_name(name: str) -> bool:
    return bool(_GEOMETRY_FILE_PATTERN.search(casefold_text(Path(name).stem)))


def is_ignored_file(path: Path, image_stems: set[str]) -> bool:
    """Return whether `path` is the sidecar of one image, documentation or a file of predictions."""
    is_sidecar = {path.stem, Path(path.stem).stem} & image_stems and not is_label_file_name(path.name)
    return bool(is_sidecar or _IGNORED_FILE_PATTERN.search(casefold_text(path.name)))


def find_image_tables(
    source: DataSource, paths: list[Path], warnings: list[str], *, strict: bool
) -> list[TextTable]:
    """Read the `paths` that list images, without rows for missing files. `strict` raises on errors."""
    finder = _TableFinder(source, warnings)
    text_paths = [path for path in paths if path.suffix.lower() == ".txt"]
    name_files = [path for path in text_paths if NAME_FILE_PATTERN.fullmatch(path.stem.lower())]
    tables = []
    # The first pass finds the id tables, to which the other lists refer.
    for is_first_pass, pass_paths in ((True, text_paths), (False, paths)):
        for path in pass_paths:
            try:
                with explain_memory_error(path):
                    if is_first_pass:
                        finder.add_id_table(path)
                    elif table := finder.read_table(path, is_name_file=path in name_files):
                        tables.append(table)
            except DataError as error:
                is_text = path.suffix.lower() == ".txt"
                if strict and is_label_file_name(path.name) and not is_text:
                    raise DataError(
                        f"{error} To use directory names as labels, pass --label folder."
                    ) from None
                if not is_first_pass and (not is_text or text_lists.has_list_name(path)):
                    warnings.append(f"Skipped {source.format_path(path)}. {error}")
    tables += finder.read_keyed_tables(paths, tables)
    tables = split_files.select_first_fold(tables, warnings)
    lists = [_demote_label_column(table) for table in tables if table.source in finder.list_sources]
    name_files += [
        path for path in text_paths if path.stem.lower() == "labels" and path not in source.used_files
    ]
    lists = name_class_ids(_select_attribute(lists, source, strict), name_files, source.options.classes)
    return [table for table in tables if table.source not in finder.list_sources] + lists


class _TableFinder:
    """Reads the files of one directory as tables whose rows are resolved to its images."""

    def __init__(self, source: DataSource, warnings: list[str]) -> None:
        self.source = source
        self.warnings = warnings
        self.list_sources: set[str] = set()
        self._id_tables: dict[Path, dict[str, str]] = {}

    def add_id_table(self, path: Path) -> None:
        if not text_lists.has_list_name(path) and (
            paths_by_id := text_lists.read_id_table(path, self._is_image)
        ):
            self._id_tables[path.parent] = paths_by_id
            self.source.used_files.add(path)

    def read_table(self, path: Path, *, is_name_file: bool) -> TextTable | None:
        name = self.source.format_path(path)
        if path in self.source.used_files or (table := self._parse_file(path, is_name_file)) is None:
            return None
        split = self.source.infer_split(path)
        if split_files.SPLIT_FILE_PATTERN.search(path.stem) and table.find_columns(column_names.SPLIT):
            split = None  # `eval_partition.txt` lists all splits
        table, errors = resolve_image_paths(table, path.parent, self.source.path_index, split)
        images = self.source.image_set
        resolved_rows = [row for row, file in enumerate(table.paths) if row not in errors and file in images]
        # Only ambiguous paths are fatal; missing files are skipped.
        ambiguous_rows = [row for row, error in errors.items() if isinstance(error, AmbiguousPathMessage)]
        raise_row_errors((table.row_locations[row], errors[row]) for row in ambiguous_rows)
        is_split_list = split and resolved_rows and name in self.list_sources
        if len(resolved_rows) < min(len(table), len(images)) / 2 and not is_split_list:
            if is_label_file_name(path.name):
                self.warnings.append(f"Skipped {name}: most of the images that it lists were not found.")
            return None
        if errors:
            example = f"In {table.row_locations[min(errors)].split(', ')[-1]}, {errors[min(errors)]}."
            self.warnings.append(f"Left out {format_count(len(errors), 'row')} of {name}. {example}")
        self.source.used_files.add(path)
        return split_files.decode_split_codes(replace(table.select_rows(resolved_rows), source=name))

    def read_keyed_tables(self, paths: list[Path], tables: list[TextTable]) -> Iterator[TextTable]:
        """Yield the unused CSV files that refer to images by the unique id column of one of `tables`."""
        paths_by_id = {
            normalize_column_name(name): dict(zip(cells, table.paths, strict=True))
            for table in tables
            for name, cells in table.columns.items()
            if normalize_column_name(name) in column_names.IMAGE and len(set(cells)) == len(table)
        }
        for path in paths:
            if (
                not paths_by_id
                or path in self.source.used_files
                or path.suffix.lower() not in (".csv", ".tsv")
            ):
                continue
            with contextlib.suppress(DataError):  # `read_table` has reported the file
                table = read_table(path)
                for name in table.find_columns(paths_by_id)[:1]:
                    images = [*map(paths_by_id[normalize_column_name(name)].get, table.columns[name])]
                    # A table of classes may also have the column `id`, but it has few rows.
                    is_image_table = len(table) > len(self.source.images) / 2 or parse_table_split(path.name)
                    if images and all(images) and is_image_table:
                        self.source.used_files.add(path)
                        yield replace(
                            table.drop_columns([name]),
                            source=self.source.format_path(path),
                            paths=[*filter(None, images)],
                            splits=[self.source.infer_split(path)] * len(table),
                        )

    def _is_image(self, name: str) -> bool:
        """Return whether `name` is an image. In `3 cats/1.jpg`, the number is not part of the path."""
        first_name, *other_names = re.split(r"[/\\]", name)
        matches = self.source.path_index.find_matches(name)
        return any(first_name in path.parts or not (other_names and " " in first_name) for path in matches)

    def _parse_file(self, path: Path, is_name_file: bool) -> TextTable | None:
        suffix = path.suffix.lower()
        if suffix == ".txt":
            if is_geometry_file_name(path.name):
                return None
            table = text_lists.read_text_list(path, self._is_image, self._id_tables.get(path.parent, {}))
            if table is not None and not self._is_class_map(table, path, is_name_file):
                self.list_sources.add(self.source.format_path(path))
                return table
            if table is not None or not text_lists.has_list_name(path) or text_lists.is_metrics_log(path):
                return None
        preview = split_files.read_split_document(path) if suffix == ".json" else None
        preview = preview or read_table(path, max_lines=_PREVIEW_LINE_COUNT)
        is_coco = preview.find_columns(["category_id"]) and preview.find_columns(["image_id", "bbox"])
        if not len(preview) or (suffix == ".json" and is_coco):
            return None
        if any(len(preview.find_columns(columns)) == len(columns) for columns in _PREDICTION_COLUMNS):
            return None
        if (column := find_image_column(preview, path.parent, self.source.path_index)) is None:
            return None
        if not is_label_file_name(path.name) and _is_label_map(preview, column, len(self.source.images)):
            return None
        return preview if suffix in DOCUMENT_SUFFIXES else read_table(path)

    def _is_class_map(self, table: TextTable, path: Path, is_name_file: bool) -> bool:
        """Return whether the numbered lines of a list are classes, although images have the same numbers."""
        values = [*zip(*(cells for name, cells in table.columns.items() if name != "path"), strict=True)]
        is_small = len(table) < len(self.source.images) / 2
        return is_small and (
            is_name_file or (path.stem.lower() == "labels" and len(set(values)) == len(table))
        )


def _is_label_map(table: TextTable, column: str, image_count: int) -> bool:
    """Return whether `table` maps integer class ids to unique names instead of listing images."""
    name_columns = table.find_columns([*column_names.PRIMARY_LABEL, *column_names.SECONDARY_LABEL, "name"])
    is_unique = any(len(set(table.columns[name])) == len(table) for name in name_columns)
    return is_unique and len(table) < image_count / 2 and all(map(str.isdecimal, table.columns[column]))


def _demote_label_column(table: TextTable) -> TextTable:
    """Rename the values of a list such as `files.txt`, so that they do not override class directories."""
    path = Path(table.source)
    has_label_name = text_lists.has_list_name(path) or _LABEL_WORD_PATTERN.search(path.stem.lower())
    if has_label_name or len({image.parent for image in table.paths}) == 1:
        return table
    columns = {
        "value" if name == text_lists.LABEL_COLUMN else name: cells for name, cells in table.columns.items()
    }
    return replace(table, columns=columns)


def _select_attribute(lists: list[TextTable], source: DataSource, strict: bool) -> list[TextTable]:
    """Name the label columns after their files if the lists give one image several attributes."""
    attributes = {
        table.source: text_lists.get_attribute_name(Path(table.source))
        for table in lists
        if text_lists.LABEL_COLUMN in table.columns
    }
    pairs = {
        (path, attributes[table.source])
        for table in lists
        if attributes.get(table.source)
        for path in table.paths
    }
    if len(pairs) == len({path for path, _ in pairs}):
        return lists
    if strict and not (source.options.label or source.options.default_label):
        names = sorted({name for _, name in pairs})
        raise DataError(
            f"The lists in {source.root} label the images by {format_quoted_names(names)}. "
            f"Select one, as in --label {names[0]}."
        )
    return [
        replace(table, columns={attributes[table.source]: table.columns[text_lists.LABEL_COLUMN]})
        if attributes.get(table.source)
        else table
        for table in lists
    ]
