"""Streaming of Parquet and Arrow files, with the features that Hugging Face's `datasets` stores in them."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from visionkit.datasets.formats.listing import casefold_text
from visionkit.datasets.tabular import column_names, size_limits
from visionkit.datasets.tabular.cell_values import find_image_values_column, get_class_names
from visionkit.errors import DataError, describe_missing_extra
from visionkit.images.discovery import IMAGE_SUFFIXES
from visionkit.images.formats import SIGNATURE_LENGTH, detect_format
from visionkit.utils.csv_files import normalize_column_name
from visionkit.utils.formatting import shorten_text

ARROW_SUFFIXES = (".parquet", ".arrow")
_IMAGE_BATCH_SIZE = 16
_CELL_BATCH_SIZE = 1024
_READ_BUFFER_BYTES = 2**20
_MAX_STEM_BYTES = 200
_SUFFIX_BY_FORMAT = {"JPEG": ".jpg", "JPEG2000": ".jp2", "DICOM": ".dcm"}


class ArrowFile:
    """A Parquet file or an Arrow stream. `datasets` stores an image as a struct of `bytes` and `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as reader:
            self._schema = reader.schema_arrow if hasattr(reader, "schema_arrow") else reader.schema

    @cached_property
    def image_column(self) -> str | None:
        """The column of encoded images or image structs, or None."""
        import pyarrow

        def may_be_image(data_type: Any) -> bool:
            is_struct = pyarrow.types.is_struct(data_type) and "bytes" in data_type.names
            return is_struct or "binary" in str(data_type).partition("<")[0]

        names = [field.name for field in self._schema if may_be_image(field.type)]
        batch = next(self._iterate_batches(names, _IMAGE_BATCH_SIZE), {}) if names else {}
        return find_image_values_column(batch, str(self.path))

    @cached_property
    def class_names(self) -> dict[str, list[str]]:
        """The names of each `ClassLabel` column."""
        try:
            features = json.loads(self._schema.metadata[b"huggingface"])["info"]["features"]
            return get_class_names(features)
        except TypeError, LookupError, ValueError, AttributeError:
            return {}

    def read_columns(self) -> dict[str, list[Any]]:
        """Return the columns of scalars and of label lists. An image column holds the original paths."""
        import pyarrow

        def is_cell_field(field: Any) -> bool:
            if field.name == self.image_column or pyarrow.types.is_struct(field.type):
                return False
            is_label = (
                normalize_column_name(field.name) in column_names.RECOGNIZED or field.name in self.class_names
            )
            return is_label or not re.search(
                r"binary|(list|map).*(float|double|struct|list)", str(field.type)
            )

        names = [field.name for field in self._schema if is_cell_field(field)]
        columns: dict[str, list[Any]] = {name: [] for name in names}

        def collect_rows() -> Iterator[list[str]]:
            for batch in self._iterate_batches(names, _CELL_BATCH_SIZE):
                for name, values in batch.items():
                    columns[name] += values
                yield from ([*map(str, row)] for row in zip(*batch.values(), strict=True))

        size_limits.check_rows(str(self.path), len(names), collect_rows())
        return ({self.image_column: self._image_paths} if self.image_column else {}) | columns

    def list_image_stems(self) -> list[str]:
        """Return a unique, portable file stem for each row: the original one, or else the row's index."""
        stems = []
        used_stems = set()
        for row, path in enumerate(self._image_paths):
            stem, suffix = os.path.splitext(name := re.split(r"[/\\]", path or "")[-1])
            stem = stem if suffix.lower() in IMAGE_SUFFIXES else name
            stem = (
                re.sub(r'[\x00-\x1f:*?"<>|]|^\.', "_", stem)
                .encode()[:_MAX_STEM_BYTES]
                .decode(errors="ignore")
            )
            stem = stem or str(row)
            while casefold_text(stem) in used_stems:
                stem += f"-{row}"
            used_stems.add(casefold_text(stem))
            stems.append(stem)
        return stems

    def iterate_images(self) -> Iterator[tuple[str, bytes]]:
        """Yield each image's file name and content. A missing image is empty, which the audit reports."""
        if self.image_column is None:
            return
        batches = self._iterate_batches([self.image_column], _IMAGE_BATCH_SIZE)
        values = itertools.chain.from_iterable(batch[self.image_column] for batch in batches)
        for stem, path, value in zip(self.list_image_stems(), self._image_paths, values, strict=True):
            content = (value["bytes"] if isinstance(value, dict) else value) or b""
            if content or not path:  # otherwise the row refers to an external file
                format_name = detect_format(content[:SIGNATURE_LENGTH]) or "PNG"
                yield stem + _SUFFIX_BY_FORMAT.get(format_name, f".{format_name.lower()}"), content

    @cached_property
    def _image_paths(self) -> list[str | None]:
        name = str(self.image_column)
        has_paths = "path" in getattr(self._schema.field(name).type, "names", ())
        with self._open() as reader:
            if self.path.suffix.lower() == ".parquet":
                size_limits.check_shape(str(self.path), reader.metadata.num_rows, 1)
                if not has_paths:
                    return [None] * reader.metadata.num_rows
                reader = reader.iter_batches(_CELL_BATCH_SIZE, columns=[f"{name}.path"], use_threads=False)
            return [
                path
                for batch in reader
                for path in (batch[name].field("path").to_pylist() if has_paths else [None] * len(batch))
            ]

    def _iterate_batches(self, names: Sequence[str], batch_size: int) -> Iterator[dict[str, list[Any]]]:
        with self._open() as reader:
            if self.path.suffix.lower() == ".parquet":
                reader = reader.iter_batches(batch_size, columns=names, use_threads=False)
            for batch in reader:
                for start in range(0, len(batch), batch_size):
                    yield batch.select(names).slice(start, batch_size).to_pydict()

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            import pyarrow.parquet
        except ImportError:
            raise DataError(f"{self.path} {describe_missing_extra('parquet', 'pyarrow')}") from None
        try:
            if self.path.suffix.lower() == ".parquet":
                # Without a buffer size, a whole column of a row group is loaded at once.
                with self.path.open("rb") as file:
                    yield pyarrow.parquet.ParquetFile(file, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)
            else:
                with pyarrow.memory_map(str(self.path)) as file:
                    yield pyarrow.ipc.open_stream(file)
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise DataError(
                f"Cannot read {self.path}: {shorten_text(' '.join(str(error).split()), 200)} "
                "If it is incomplete or a Git LFS pointer, download it again."
            ) from None
