"""Conversion of a reader's samples to a listing, under the same options and column rules as a table."""

import os
from collections.abc import Iterable
from dataclasses import replace
from itertools import repeat
from pathlib import Path

from visionkit.datasets.formats.discovery import (
    assign_directory_splits,
    find_named_label_tables,
    find_tables,
    report_unlisted_images,
    try_class_directories,
)
from visionkit.datasets.formats.listing import (
    SPLIT_ORDER,
    ImageListing,
    LabellingWarning,
    TooFewClassesError,
    format_quoted_names,
    normalize_unicode,
)
from visionkit.datasets.formats.manifests import build_listing, require_label_columns
from visionkit.datasets.formats.path_labels import create_path_matcher, is_generic_name
from visionkit.datasets.formats.protocol import Sample
from visionkit.datasets.formats.sidecars import pair_sidecars
from visionkit.datasets.formats.source import DataSource
from visionkit.datasets.label_normalization import normalize_class_names
from visionkit.datasets.tabular.columns import is_same_partition
from visionkit.datasets.tabular.joins import join_tables
from visionkit.datasets.tabular.labels import ParsedLabels, read_labels
from visionkit.datasets.tabular.size_limits import check_shape
from visionkit.datasets.tabular.table import TextTable
from visionkit.errors import DataError, OptionError
from visionkit.tasks.label_parsing import LABEL_SEPARATOR, format_label_set
from visionkit.utils.formatting import format_count

# Above this fraction, images without any label are negative examples of a multi-label task.
_MAX_EMPTY_FRACTION = 0.1


def list_samples(samples: Iterable[Sample], source: DataSource) -> ImageListing:
    """List `samples`, with the columns and splits of any other tables in `source` that name their images."""
    options = source.options
    samples = [replace(sample, path=Path(os.path.abspath(source.root / sample.path))) for sample in samples]
    if options.level:
        raise OptionError(f"`level` applies only to class directories; got {options.level}.")
    if not samples:
        raise DataError(" ".join([f"{source.path} lists no existing image.", *source.warnings[:3]]))
    table_name = _describe_files(source)
    if source.path.is_dir() and not (options.format or options.label):
        _reject_conflicting_tables(samples, source, table_name)
        samples = _reconcile_with_directories(samples, source, table_name)
    table = _create_table(samples, source, table_name)
    warnings: list[str] = []
    if source.path.is_dir():
        tables, warnings = find_tables(source)
        table = join_tables(table, tables)
        warnings = [*warnings, *report_unlisted_images(source, table.paths)]
    table = assign_directory_splits(table, source.root)
    default_label = options.default_label or ""
    if options.label or table.find_columns([default_label, *default_label.split(",")]):
        labels = read_labels(table, require_label_columns(table, options, warnings), options, warnings)
    else:
        labels = _parse_labels(samples, source, warnings)
    listing = build_listing(table, labels, source.root, options, warnings)
    accepts_one_class = options.classes or options.include_unlabelled or options.allow_one_class
    if not (listing.is_multilabel or accepts_one_class or len(set(listing.labels)) > 1):
        raise TooFewClassesError(
            f"{table_name} gives every image the class {listing.labels[0]!r}, and at least two classes are "
            "needed. Select an attribute with --label, or the directory names with --format directory."
        )
    return replace(listing, info_messages=listing.info_messages or [f"Read {table_name}."])


def _describe_files(source: DataSource) -> str:
    table_names = {table.source for table in find_tables(source)[0]} if source.path.is_dir() else set()
    name, *other_names = sorted(set(map(source.format_path, source.used_files)) - table_names) or [
        source.path.name
    ]
    return f"{name} and {format_count(len(other_names), 'other file')}" if other_names else name


def _reject_conflicting_tables(samples: list[Sample], source: DataSource, name: str) -> None:
    """Raise `DataError` if a table divides the images into other classes than `samples` do."""
    label_sets = {sample.path: frozenset(sample.labels) for sample in samples if sample.labels is not None}
    for table, columns in find_named_label_tables(source):
        cells_by_path: dict[Path, set[tuple[str, ...]]] = {}
        for row, path in enumerate(table.paths):
            if label_sets.get(path):
                cells_by_path.setdefault(path, set()).add(
                    tuple(table.columns[column][row] for column in columns)
                )
        if not is_same_partition(
            [*map(frozenset, cells_by_path.values())], [*map(label_sets.get, cells_by_path)]
        ):
            raise DataError(
                f"{name} and {table.source} label the images differently. Pass --format table to use the "
                "table, or name the other format with --format."
            )


def _reconcile_with_directories(samples: list[Sample], source: DataSource, name: str) -> list[Sample]:
    """Add the other images if the directory names equal the labels. Else raise if most are unlisted."""
    if isinstance(listing := try_class_directories(source), DataError):
        return samples
    directory_labels = dict(zip(listing.paths, listing.labels, strict=True))
    annotated = [
        sample for sample in samples if sample.labels is not None and sample.path in directory_labels
    ]
    matcher = create_path_matcher([*dict.fromkeys(listing.labels)])
    pairs = {
        (directory_labels[sample.path], label) for sample in annotated for label in sample.labels or ("",)
    }
    has_equal_names = all(matcher.find_class(label) == directory for directory, label in pairs)
    ids = {label for _, label in pairs if label.isdecimal()}
    has_equivalent_ids = 1 < len(pairs) == len(ids) == len(dict(pairs))
    classes = format_quoted_names(dict.fromkeys(listing.labels), 4)
    is_consistent = has_equal_names or has_equivalent_ids
    if pairs and (is_consistent or _are_auxiliary_labels(pairs, set(listing.labels), source)):
        if not is_consistent:
            source.warnings.append(f"The classes are the names {classes}, not the labels of {name}.")
        spellings = dict(pairs) if has_equal_names else {}
        sample_by_path = {sample.path: sample for sample in samples}
        for path, label, split in zip(
            listing.paths, listing.labels, listing.splits or repeat(None), strict=False
        ):
            sample = sample_by_path.get(path, Sample(path, None, split=split))
            sample_by_path[path] = replace(sample, labels=[spellings.get(label, label)])
        return [*sample_by_path.values()]
    listed_count = sum(sample.path in directory_labels for sample in samples)
    if listed_count < len(directory_labels) / 2:
        raise DataError(
            f"{name} annotates only {listed_count:,} of the {len(directory_labels):,} images, whose paths "
            f"define the classes {classes}. Pass --format directory to use those, or name the annotations' "
            "format with --format."
        )
    source.warnings.append(
        f"The labels are those of {name}, not the names {classes}. To use those, pass --format directory."
    )
    return samples


def _are_auxiliary_labels(pairs: set[tuple[str, str]], directory_names: set[str], source: DataSource) -> bool:
    """Return whether the directories, and not the labels, of the `(directory, label)` pairs are classes."""
    labels = {label for _, label in pairs} - {""}
    if classes := source.options.classes:
        return labels.isdisjoint(classes) and directory_names <= set(classes)
    # Sidecars with boxes of one kind, such as `lesion`, only locate the object in the images of each class.
    has_one_label = len(labels) == 1 and len(pairs) == len(dict(pairs))
    has_class_names = not any(map(is_generic_name, directory_names))
    return has_one_label and has_class_names and bool(pair_sidecars(source, source.used_files))


def _create_table(samples: list[Sample], source: DataSource, name: str) -> TextTable:
    if invalid_splits := {sample.split for sample in samples} - {None, *SPLIT_ORDER}:
        raise DataError(f"A sample's `split` must be train, val, test or None; got {invalid_splits.pop()!r}.")
    column_names = dict.fromkeys(key for sample in samples for key in sample.columns)
    check_shape(name, len(samples), len(column_names))
    columns = {key: [sample.columns.get(key, "") for sample in samples] for key in column_names}
    if any(sample.group is not None for sample in samples):
        columns["group"] = ["" if sample.group is None else str(sample.group) for sample in samples]
    return TextTable(
        name,
        columns,
        [source.format_path(sample.path) for sample in samples],
        paths=[sample.path for sample in samples],
        splits=[sample.split for sample in samples],
    )


def _parse_labels(samples: list[Sample], source: DataSource, warnings: list[str]) -> ParsedLabels:
    options = source.options
    if text := next((sample.labels for sample in samples if isinstance(sample.labels, str)), None):
        raise DataError(f"A sample's `labels` must be a list of names, not a string; got {text!r}.")
    names = {name for sample in samples for name in (*(sample.labels or ()), *sample.unknown_labels)}
    class_names = normalize_class_names(map(normalize_unicode, sorted(names)), options.classes)
    states_by_row = {
        row: {class_names[normalize_unicode(name)]: None for name in sample.unknown_labels}
        | {class_names[normalize_unicode(name)]: True for name in sample.labels}
        for row, sample in enumerate(samples)
        if sample.labels is not None
    }
    positive_counts = {row: [*states.values()].count(True) for row, states in states_by_row.items()}
    multilabel_rows = [row for row, count in positive_counts.items() if count > 1]
    empty_count = [*positive_counts.values()].count(0)
    is_multilabel = bool(multilabel_rows) or empty_count > _MAX_EMPTY_FRACTION * len(states_by_row)
    is_multilabel |= len(class_names) == 1 and empty_count > 0
    if options.task:
        is_multilabel = options.is_multilabel
    if multilabel_rows and not is_multilabel:
        sample = samples[multilabel_rows[0]]
        raise DataError(
            f"The task is single-label, but {format_count(len(multilabel_rows), 'image')} in {source.path} "
            f"would have several labels, such as {source.format_path(sample.path)}."
        )
    if is_multilabel and (name := next((name for name in sorted(names) if LABEL_SEPARATOR in name), None)):
        raise DataError(f"A label cannot contain '{LABEL_SEPARATOR}'. Rename {name!r} in {source.path}.")
    if not is_multilabel:
        states_by_row = {
            row: {name: True for name, state in states.items() if state}
            for row, states in states_by_row.items()
            if positive_counts[row]
        }
    if not (
        any(positive_counts.values()) or options.include_unlabelled or (states_by_row and options.classes)
    ):
        raise TooFewClassesError(f"None of the {len(samples):,} images in {source.path} has a label.")
    if unlabelled_count := len(samples) - len(states_by_row):
        message = f"Left out {format_count(unlabelled_count, 'unlabelled image')}."
        if empty_count and not is_multilabel:
            message += " To keep those without any object as negative examples, pass --task multi."
        warnings.append(LabellingWarning(message))
    return ParsedLabels([*states_by_row], [*map(format_label_set, states_by_row.values())], is_multilabel, [])
