"""Conversion of in-memory tables: DataFrames and Hugging Face datasets."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from visionkit.datasets.dataset import ImageDataset
from visionkit.datasets.formats.files import create_dataset_from_listing
from visionkit.datasets.formats.hugging_face import assign_splits
from visionkit.datasets.formats.in_memory import to_channels_last_image
from visionkit.datasets.formats.listing import NONE_OPTION, format_quoted_names
from visionkit.datasets.formats.manifests import list_rows
from visionkit.datasets.formats.typed_tables import Shard, list_shards
from visionkit.datasets.options import DatasetOptions
from visionkit.datasets.tabular import column_names
from visionkit.datasets.tabular.cell_values import (
    find_image_values_column,
    get_class_names,
    is_image_value,
    select_image_column,
)
from visionkit.datasets.tabular.records import has_image_suffix
from visionkit.errors import DataError
from visionkit.utils.csv_files import normalize_column_name

_SAMPLE_SIZE = 16
# The table rules identify an image by its path, so each row gets a placeholder in this directory.
_PLACEHOLDER_ROOT = Path("/<in memory>")


class _LazyImages(Sequence[Any]):
    """The images at `(table, row)` locations, which are loaded on access."""

    def __init__(self, locations: list[tuple[Any, int]], column: str) -> None:
        self._locations = locations
        self._column = column

    def __len__(self) -> int:
        return len(self._locations)

    def __getitem__(self, index: Any) -> Any:
        table, row = self._locations[index]
        image = table[row][self._column]
        if isinstance(image, dict):  # `Image(decode=False)`
            image = image.get("bytes") or image.get("path")
        if image is None or isinstance(image, float | bytearray):
            return bytes(image) if isinstance(image, bytearray) else b""  # the audit reports an empty image
        return to_channels_last_image(image)


def open_data_frame(frame: Any, options: DatasetOptions) -> ImageDataset:
    """Open a DataFrame whose images are paths, encoded bytes, PIL images or arrays."""
    samples = {str(name): [*column.dropna().iloc[:_SAMPLE_SIZE]] for name, column in frame.items()}
    image_column = find_image_values_column(samples, "The table")
    has_paths = any(
        isinstance(cell, str) and has_image_suffix(cell) for cells in samples.values() for cell in cells
    )
    if image_column is None or (has_paths and normalize_column_name(image_column) not in column_names.IMAGE):
        root = Path(options.root or "").expanduser()
        return create_dataset_from_listing(
            list_rows(frame.columns, frame.itertuples(index=False), root, options), options
        )
    columns = {str(name): column.astype(object).where(column.notna(), None) for name, column in frame.items()}
    rows = [{image_column: image} for image in columns.pop(image_column)]
    columns = {
        name: column for name, column in columns.items() if not any(map(is_image_value, samples[name]))
    }
    return _open_tables([("The table", None, rows, columns)], image_column, {}, options)


def open_hugging_face_dataset(data: Any, options: DatasetOptions) -> ImageDataset:
    tables = {str(name): table for name, table in data.items()} if isinstance(data, Mapping) else {"": data}
    if not all(hasattr(table, "__len__") for table in tables.values()):
        raise DataError("`data` is a streaming dataset, which has no length. Load it with `streaming=False`.")
    warnings: list[str] = []
    splits = assign_splits({name: name for name in tables}, warnings)
    features = tables[next(iter(splits))].features
    image_columns = [
        name for name, feature in features.items() if type(feature).__name__ == "Image" or name == "image"
    ]
    if not image_columns:
        raise DataError(
            f"`data` must have an Image column, or one named 'image'; got {format_quoted_names(features)}."
        )
    class_names = get_class_names(features)
    cell_columns = [
        name
        for name, feature in features.items()
        if name not in image_columns
        and (
            name in (*class_names, options.label)
            or normalize_column_name(name) in column_names.RECOGNIZED
            or (type(feature).__name__ == "Value" and "binary" not in getattr(feature, "dtype", ""))
        )
    ]
    parts = [
        (
            name or "The dataset",
            split,
            tables[name],
            {column: tables[name][column] for column in cell_columns},
        )
        for name, split in splits.items()
    ]
    dataset = _open_tables(parts, select_image_column(image_columns, "`data`"), class_names, options)
    dataset.warnings += warnings
    dataset.has_index_labels = not class_names and all(map(str.isdecimal, dataset.classes))
    return dataset


def _open_tables(
    parts: Sequence[tuple[str, str | None, Any, Mapping[str, Any]]],
    image_column: str,
    class_names: Mapping[str, list[str]],
    options: DatasetOptions,
) -> ImageDataset:
    """Open `parts`, each of which is a name, a split, a sequence of rows and the other columns."""
    locations: dict[Path, tuple[Any, int]] = {}
    shards = []
    for name, split, rows, columns in parts:
        paths = [_PLACEHOLDER_ROOT / f"{len(locations) + row}.png" for row in range(len(rows))]
        locations |= {path: (rows, row) for row, path in enumerate(paths)}
        values = {
            column: [value.tolist() if hasattr(value, "tolist") else value for value in cells]
            for column, cells in columns.items()
        }
        shards.append(Shard(name, split, paths, values))
    names = shards[0].columns
    if options.group not in (None, NONE_OPTION) and normalize_column_name(str(options.group)) not in map(
        normalize_column_name, names
    ):
        raise DataError(
            f"`group` is invalid: there is no column {options.group!r} among {format_quoted_names(names)}."
        )
    listing = list_shards(shards, class_names, "the table", _PLACEHOLDER_ROOT, options)
    images = _LazyImages([locations[path] for path in listing.paths], image_column)
    return create_dataset_from_listing(listing, options, images)
