"""Hugging Face datasets on disk: Parquet shards, and the Arrow shards of `save_to_disk`.

The images are extracted into the cache like those of an archive, so every command can use them as files.
"""

import os
import re
from pathlib import Path
from typing import Any

from visionkit.datasets.formats.archives import MAX_FILE_COUNT, unpack_archive
from visionkit.datasets.formats.dataset_cards import get_card_class_names, match_data_files, read_dataset_card
from visionkit.datasets.formats.discovery import find_tables
from visionkit.datasets.formats.listing import ImageListing, format_quoted_names
from visionkit.datasets.formats.path_labels import parse_table_split
from visionkit.datasets.formats.source import DataSource, cache_per_source
from visionkit.datasets.formats.typed_tables import Shard, list_shards
from visionkit.datasets.tabular.arrow_files import ARROW_SUFFIXES, ArrowFile
from visionkit.datasets.tabular.table import TextTable
from visionkit.errors import DataError
from visionkit.registry import register
from visionkit.utils.formatting import format_count

_SHARD_NAME_PATTERN = re.compile(r"(.+)-\d{5}-of-\d{5}.*")


@register("format", "hugging_face")
class HuggingFaceReader:
    """Parquet or Arrow files that contain the images, as Hugging Face's `datasets` writes them."""

    def detect(self, source: DataSource) -> bool:
        files = _find_image_shards(source)
        if not files or source.path.is_file() or source.options.format or not source.images:
            return bool(files)
        # If the rows' images also exist as files, the shards are a table or a copy of them.
        return 2 * len(source.images) < sum(len(file.list_image_stems()) for file in files)

    def read(self, source: DataSource) -> ImageListing:
        card = read_dataset_card(source)
        files = _find_image_shards(source)
        source.used_files.update(file.path for file in files)
        splits = _select_shards(source, [file.path for file in files], card)
        files = [file for file in files if file.path in splits]
        class_names: dict[str, list[str]] = {}
        for file in files:
            for column, names in file.class_names.items():
                if class_names.setdefault(column, names) != names:
                    raise DataError(
                        f"{file.path} and {files[0].path.name} declare different classes in {column!r}."
                    )
        shards = [_read_shard(file, splits[file.path], source) for file in files]
        name = shards[0].name + f" and {format_count(len(shards) - 1, 'other file')}" * (len(shards) > 1)
        class_names = get_card_class_names(card) | class_names
        return list_shards(
            shards, class_names, name, source.root, source.options, _find_side_tables(shards, source)
        )


def assign_splits[T](names: dict[T, str], warnings: list[str]) -> dict[T, str | None]:
    """Parse the split that each of `names` gives. If some are recognized, the other keys are left out."""
    splits = {key: parse_table_split(name) for key, name in names.items()}
    other_names = format_quoted_names(dict.fromkeys(names[key] for key, split in splits.items() if not split))
    if not any(splits.values()):
        if len(set(names.values())) > 1:
            raise DataError(
                f"The splits {other_names} are not train, validation or test. Rename them, or pass one."
            )
        return splits
    if other_names:
        warnings.append(f"Left out {other_names}: only train, validation and test splits are read.")
    return {key: split for key, split in splits.items() if split}


@cache_per_source
def _find_image_shards(source: DataSource) -> list[ArrowFile]:
    files = []
    # `cache-*.arrow` holds an intermediate result of `map`.
    for path in (path for path in source.find_files(*ARROW_SUFFIXES) if not path.name.startswith("cache-")):
        try:
            if (file := ArrowFile(path)).image_column:
                files.append(file)
        except DataError:
            if (
                source.path.is_file()
                or _SHARD_NAME_PATTERN.fullmatch(path.name)
                or files
                or not source.images
            ):
                raise
    return files


def _find_side_tables(shards: list[Shard], source: DataSource) -> list[TextTable]:
    """Return the tables and lists beside the shards that refer to the images' original file names."""
    if not source.path.is_dir():
        return []
    # An image without a file name is named after its row, which an unrelated id column would match.
    named_shards = [
        shard for shard in shards if any(path.stem != str(row) for row, path in enumerate(shard.paths))
    ]
    tables, warnings = find_tables(
        source.with_images([path for shard in named_shards for path in shard.paths])
    )
    source.warnings += warnings
    return tables


def _select_shards(source: DataSource, paths: list[Path], card: dict[str, Any]) -> dict[Path, str | None]:
    """Return the split of each shard of one configuration, in the order of priority of `datasets`."""
    names = match_data_files(paths, card)
    if names:
        if unlisted_paths := [source.format_path(path) for path in paths if path not in names]:
            source.warnings.append(
                f"Left out {format_quoted_names(unlisted_paths, 3)}: README.md lists no split for them."
            )
        return assign_splits(names, source.warnings)
    directories = {path: Path(source.format_path(path)).parent.parts for path in paths}
    for path in paths:
        prefix = (
            match[1] if (match := _SHARD_NAME_PATTERN.fullmatch(path.name)) and match[1] != "data" else ""
        )
        candidates = [prefix] if prefix else [*reversed(directories[path]), path.name]
        names[path] = next(
            filter(parse_table_split, candidates), prefix or "/".join(directories[path]) or "."
        )
    splits = assign_splits(names, source.warnings)
    configurations = {
        "/".join(name for name in directories[path] if not parse_table_split(name)) for path in splits
    }
    if len(configurations) > 1:
        raise DataError(
            f"{source.path} has multiple configurations: {format_quoted_names(sorted(configurations))}. "
            "Pass the directory of one."
        )
    return splits


def _read_shard(file: ArrowFile, split: str | None, source: DataSource) -> Shard:
    stems = file.list_image_stems()
    if len(stems) > MAX_FILE_COUNT:
        raise DataError(
            f"{file.path} has {len(stems):,} rows; the limit for one shard is {MAX_FILE_COUNT:,}."
        )
    columns = file.read_columns()
    extracted_paths = {path.stem: path for path in unpack_archive(file.path).iterdir()}
    rows = zip(stems, columns.pop(str(file.image_column)), strict=True)
    paths = [extracted_paths.get(stem) or _resolve_external_path(path, file, source) for stem, path in rows]
    return Shard(source.format_path(file.path), split, paths, columns)


def _resolve_external_path(text: str, file: ArrowFile, source: DataSource) -> Path:
    path = file.path.parent / text
    return path if os.path.isfile(path) else source.root / text
