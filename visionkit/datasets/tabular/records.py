"""Flattening of nested JSON and XML records from annotation tools into a table."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import Element

from visionkit.datasets.formats.listing import parse_split_name
from visionkit.datasets.tabular import column_names
from visionkit.datasets.tabular.size_limits import check_shape
from visionkit.datasets.tabular.table import TextTable
from visionkit.images.discovery import IMAGE_SUFFIXES
from visionkit.utils.csv_files import normalize_column_name

_MISSING_LABEL = "#N/A"
_MAX_TEXT_BYTES = 1000
# Class names repeat, unlike captions, URLs and checksums.
_MAX_UNIQUE_FRACTION = 0.9
_MIN_CAPTION_COUNT = 10


def format_cell(value: Any) -> str:
    """Format `value` as a CSV cell. A collection of multiple values becomes a JSON list."""
    if type(value) is str:  # Skip the slower type checks for the most common type.
        return value
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | set | frozenset):
        items = sorted(map(format_cell, value))
        return json.dumps(items, ensure_ascii=False) if len(items) > 1 else "".join(items)
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):  # NumPy and TensorFlow store text as bytes.
        text = value.decode(errors="replace") if len(value) <= _MAX_TEXT_BYTES else "\ufffd"
        return f"<{len(value)} bytes>" if "\ufffd" in text else text
    if value is None or str(value) in ("nan", "<NA>", "NaT"):
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def extract_json_records(document: Any) -> list[Any]:
    """Return the records of `document`: a list, or a dict of record lists, of columns or by image path."""
    if not isinstance(document, dict):
        items = document if isinstance(document, list) else []
        return [{"path": item} for item in items] if _is_image_list(items) else items
    values = document.values()
    record_lists = [
        value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    if record_lists:
        return max(record_lists, key=len)
    if not set(map(normalize_column_name, document)).isdisjoint(column_names.IMAGE):
        columns = [[*value.values()] if isinstance(value, dict) else value for value in values]
        if all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
            return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
    if all(map(_is_image_list, values)) and not _is_image_list([*document]):
        return [{"path": path, "category": key} for key, paths in document.items() for path in paths]
    column = _name_value_column([*values])
    records = (value if isinstance(value, dict) else {column: value} for value in values)
    return [{"path": path, **record} for path, record in zip(document, records, strict=True)]


def _is_image_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) and has_image_suffix(item) for item in value)


def _name_value_column(values: list[Any]) -> str:
    """Return the role of the `values` of a JSON object whose keys are images."""
    if not all(isinstance(value, str) for value in values):
        return "label"
    if all(map(parse_split_name, set(values))):
        return "split"
    is_unique = len(set(values)) > max(_MAX_UNIQUE_FRACTION * len(values), _MIN_CAPTION_COUNT)
    return "caption" if is_unique else "label"


def has_image_suffix(text: str) -> bool:
    return os.path.splitext(text.strip())[1].lower() in IMAGE_SUFFIXES


def extract_xml_records(root: Element) -> list[Any]:
    """Extract a record from each child of `root` that has the most frequent tag."""

    def convert_element(element: Element) -> Any:
        children = defaultdict(list)
        for child in element:
            children[child.tag].append(convert_element(child))
        return {**element.attrib, **children} or (element.text or "").strip()

    top_tags = Counter(child.tag for child in root).most_common(1)
    return [convert_element(child) for tag, _ in top_tags for child in root if child.tag == tag]


def flatten_records(source: str, records: list[Any]) -> TextTable:
    """Build a table with one column per leaf, named by its key, or by its dotted path if keys collide."""
    check_shape(source, len(records), 1)
    annotation_lists = [_extract_annotations(item) if isinstance(item, dict) else [] for item in records]
    annotation_keys = {
        key for annotations in annotation_lists for annotation in annotations for key in annotation
    }
    rows = []
    for number, (record, annotations) in enumerate(zip(records, annotation_lists, strict=True), 1):
        if not annotations and isinstance(record, dict):
            # An unannotated task is unlabelled, which differs from having an empty label set.
            annotations = [dict.fromkeys(sorted(annotation_keys), _MISSING_LABEL) | record["data"]]
        for annotation in annotations:
            leaves = defaultdict(list)
            for keys, value in _iterate_leaves(annotation, ()):
                leaves[keys].append(value)
            rows.append((f"record {number}", leaves))
    key_paths = list(dict.fromkeys(keys for _, leaves in rows for keys in leaves))
    check_shape(source, len(rows), len(key_paths))  # Records with different keys make a large, sparse table.
    key_counts = Counter(keys[-1] for keys in key_paths)
    header = [keys[-1] if key_counts[keys[-1]] == 1 else ".".join(keys) for keys in key_paths]
    text_rows = (
        (location, [_format_leaf_values(keys[-1], leaves.get(keys)) for keys in key_paths])
        for location, leaves in rows
    )
    return TextTable.from_rows(source, header, text_rows)


def _format_leaf_values(key: str, values: list[Any] | None) -> str:
    """Format `values` as a cell. In a label-list column, null is unlabelled and [] is an empty label set."""
    is_unlabelled = values == [None] and normalize_column_name(key) in column_names.PLURAL_LABEL
    return _MISSING_LABEL if is_unlabelled else format_cell(values)


def _iterate_leaves(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _iterate_leaves(child, keys if keys and [*value] == ["choices"] else (*keys, key))
    elif isinstance(value, list):
        for child in value:
            yield from _iterate_leaves(child, keys)
    else:
        yield keys, value


def _extract_annotations(record: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a Label Studio task's annotations without drafts and predictions; otherwise `[record]`."""
    if not (isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list)):
        return [record]
    results = [entry.get("result", []) for entry in record["annotations"] if not entry.get("was_cancelled")]
    choices = ([item for item in result if "choices" in item.get("value", ())] for result in results)
    return [
        record["data"] | {item.get("from_name", "choice"): item["value"] for item in items}
        for items in choices
    ]
