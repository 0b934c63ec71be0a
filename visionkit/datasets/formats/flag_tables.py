"""The formats that specify which 0/1 columns of their tables are labels: Roboflow and CheXpert."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from visionkit.datasets.formats.listing import format_quoted_names
from visionkit.datasets.formats.protocol import Sample
from visionkit.datasets.formats.source import DataSource, cache_per_source
from visionkit.datasets.label_normalization import is_unlabelled_name
from visionkit.datasets.tabular import column_names
from visionkit.datasets.tabular.columns import parse_flag, reject_invalid_flags
from visionkit.datasets.tabular.label_columns import is_mostly_flags
from visionkit.datasets.tabular.path_resolution import resolve_image_paths
from visionkit.datasets.tabular.reader import read_table
from visionkit.datasets.tabular.table import TextTable, get_header_text, raise_row_errors
from visionkit.errors import DataError
from visionkit.registry import register
from visionkit.utils.formatting import format_count

_PREVIEW_LINE_COUNT = 30
_HEADER_BYTES = 4096
_CHEXPERT_OBSERVATIONS = (
    *("No Finding", "Enlarged Cardiomediastinum", "Cardiomegaly", "Lung Opacity", "Lung Lesion", "Edema"),
    *("Consolidation", "Pneumonia", "Atelectasis", "Pneumothorax", "Pleural Effusion", "Pleural Other"),
    *("Fracture", "Support Devices"),
)
# The test table has no view columns, so it is recognized by an observation that is particular to CheXpert.
_CHEXPERT_MARKER_COLUMNS = ("Frontal/Lateral", "AP/PA", "Enlarged Cardiomediastinum")


@register("format", "roboflow")
class RoboflowReader:
    """Roboflow's multi-label export: a `_classes.csv` with a 0/1 column for each label, in each split."""

    def detect(self, source: DataSource) -> bool:
        return bool(_find_roboflow_tables(source))

    def read(self, source: DataSource) -> Iterator[Sample]:
        for path in _find_roboflow_tables(source):
            table = _read_image_table(path, source)
            # A user may have added columns, such as patient ids. A split omits the labels that it lacks.
            labels = [
                name for name, cells in table.columns.items() if is_mostly_flags(cells, allow_numbers=True)
            ]
            if other_columns := [name for name in table.columns if name not in labels and len(table)]:
                source.warnings.append(
                    f"Only 0/1 columns are labels, unlike {format_quoted_names(other_columns)}."
                )
            yield from _create_samples(table, labels, source, unknown_flags=(-1, None))


@register("format", "chexpert")
class CheXpertReader:
    """CheXpert's tables of observations, in which a blank is negative and -1 is unknown."""

    def detect(self, source: DataSource) -> bool:
        return bool(_find_chexpert_tables(source))

    def read(self, source: DataSource) -> Iterator[Sample]:
        listed_paths: set[Path] = set()
        # `train.csv` precedes its alternatives from other labellers, such as `train_cheXbert.csv`.
        for path in sorted(_find_chexpert_tables(source), key=lambda path: len(path.name)):
            table = _read_image_table(path, source)
            if len(listed_paths.intersection(table.paths)) > len(table) / 2:
                source.warnings.append(
                    f"Skipped {source.format_path(path)}, which repeats another table's images."
                )
                continue
            listed_paths.update(table.paths)
            observations = table.find_columns(_CHEXPERT_OBSERVATIONS)
            metadata_columns = table.find_columns((*column_names.METADATA, *column_names.RECOGNIZED))
            labels = [
                name
                for name, cells in table.columns.items()
                if name in observations or (name not in metadata_columns and is_mostly_flags(cells))
            ]
            yield from _create_samples(table, labels, source, unknown_flags=(-1,))


def _preview_tables(paths: Iterable[Path]) -> Iterator[tuple[Path, TextTable]]:
    for path in paths:
        with contextlib.suppress(DataError):  # the generic reader reports an invalid table
            yield path, read_table(path, max_lines=_PREVIEW_LINE_COUNT)


@cache_per_source
def _find_roboflow_tables(source: DataSource) -> list[Path]:
    # The segmentation export has a file of the same name, which maps pixel values to classes.
    return [
        path
        for path, table in _preview_tables(source.find_files(f"{os.sep}_classes.csv"))
        if table.find_columns(["filename"])
    ]


@cache_per_source
def _find_chexpert_tables(source: DataSource) -> list[Path]:
    return [
        path
        for path, table in _preview_tables(filter(_has_chexpert_header, source.find_files(".csv", ".tsv")))
        if table.find_columns(["Path"])
        and table.find_columns(_CHEXPERT_MARKER_COLUMNS)
        and table.find_columns(_CHEXPERT_OBSERVATIONS)
        and not table.find_columns(column_names.PRIMARY_LABEL)  # a manifest that was derived from CheXpert
    ]


def _has_chexpert_header(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        text = file.read(_HEADER_BYTES).lower()
        return any(name.lower().encode() in text for name in _CHEXPERT_MARKER_COLUMNS)
    return False


def _read_image_table(path: Path, source: DataSource) -> TextTable:
    """Return the rows of `path` whose images exist. A missing image is an error if `source` is the table."""
    source.used_files.add(path)
    name = source.format_path(path)
    if not len(table := read_table(path)):
        return table
    base = source.root if source.path.is_file() else path.parent
    table, errors = resolve_image_paths(table, base, source.path_index, source.infer_split(path))
    if source.path.is_file():
        raise_row_errors((table.row_locations[row], message) for row, message in errors.items())
    for row in [*errors][:1]:
        example = f"In {table.row_locations[row].split(', ')[-1]}, {errors[row]}."
        source.warnings.append(f"Left out {format_count(len(errors), 'row')} of {name}. {example}")
    return table.select_rows([row for row in range(len(table)) if row not in errors])


def _create_samples(
    table: TextTable, label_columns: list[str], source: DataSource, unknown_flags: tuple[int | None, ...]
) -> Iterator[Sample]:
    reject_invalid_flags(table, label_columns)
    label_option = source.options.label or source.options.default_label or ""
    selected_columns = table.find_columns([label_option, *label_option.split(",")])
    other_columns = table.drop_columns(label_columns).columns
    for row, path in enumerate(table.paths):
        flags = {name: parse_flag(table.columns[name][row]) for name in label_columns}
        labels = [get_header_text(name) for name, flag in flags.items() if flag == 1]
        unknown_columns = [
            name
            for name, flag in flags.items()
            if flag in unknown_flags or table.columns[name][row].startswith("#")  # a spreadsheet error
        ]
        columns = {name: cells[row] for name, cells in other_columns.items()}
        for name in flags.keys() & selected_columns:  # the table rules apply, in which a blank is unknown
            columns[name] = "" if name in unknown_columns else str(flags[name] or 0)
        yield Sample(
            path,
            None if any(map(is_unlabelled_name, labels)) else labels,
            split=table.splits[row],
            columns=columns,
            unknown_labels=[*map(get_header_text, unknown_columns)],
        )
