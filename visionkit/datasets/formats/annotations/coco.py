"""COCO JSON, and its extension COCO Camera Traps."""

from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from visionkit.datasets.formats.annotations import base
from visionkit.datasets.formats.protocol import Sample
from visionkit.datasets.formats.source import DataSource, cache_per_source
from visionkit.datasets.tabular.reader import read_json_document
from visionkit.datasets.tabular.records import format_cell
from visionkit.registry import register

_MARKERS = (b'"images"', b'"categories"', b'"file_name"')
# These files annotate the images of `instances_*.json` again, with other categories.
_SECONDARY_PREFIXES = ("person_keypoints", "stuff", "panoptic")
_IGNORED_FIELDS = frozenset(
    ("id", "file_name", "width", "height", "license", "coco_url", "flickr_url", "date_captured")
)
# With fewer locations, three splits and cross-validation folds cannot each have their own.
_MIN_LOCATION_COUNT = 5


@register("format", "coco")
class CocoReader:
    """COCO JSON files with image-level labels or boxes, including those of camera traps."""

    def detect(self, source: DataSource) -> bool:
        return bool(_read_files(source))

    def read(self, source: DataSource) -> list[Sample]:
        files = _read_files(source)
        primary_files = {path: files[path] for path in files if not path.name.startswith(_SECONDARY_PREFIXES)}
        has_labels = any(item.tags or item.objects for items in primary_files.values() for item in items)
        samples = base.create_samples(source, primary_files if has_labels else files)
        if source.options.group or not (field := _select_group_field(samples)):
            return samples
        source.info_messages.append(f"The groups are the values of {field!r}.")
        return [replace(sample, group=sample.columns.get(field)) for sample in samples]


@cache_per_source
def _read_files(source: DataSource) -> base.AnnotationsByFile:
    return base.read_annotation_files(source, ".json", _MARKERS, _parse_file)


def _parse_file(path: Path) -> list[base.ImageAnnotation] | None:
    document = read_json_document(path)
    if not (isinstance(document, dict) and {"images", "categories"} <= document.keys()):
        return None
    if "annotations" not in document and any(
        "label" in key or "categor" in key for key in _list_keys(document)
    ):
        return None  # a table of images that holds its own labels
    names = {format_cell(item["id"]): base.parse_label_name(item["name"]) for item in document["categories"]}
    _require_unique_ids(document["images"], "image")
    _require_unique_ids(document["categories"], "category")
    regions_by_image: dict[str, list[Any]] = defaultdict(list)
    for annotation in document.get("annotations") or ():
        if "caption" not in annotation:
            regions_by_image[format_cell(annotation["image_id"])] += annotation.get(
                "segments_info", [annotation]
            )
    has_regions = any(
        region.get("bbox") or region.get("segmentation")
        for regions in regions_by_image.values()
        for region in regions
    )
    annotations = []
    for image in document["images"]:
        regions = regions_by_image[format_cell(image["id"])]
        labels = frozenset(base.get_label_name(names, region["category_id"]) for region in regions)
        pairs = [(key, value) for key, value in image.items() if key not in _IGNORED_FIELDS]
        pairs += [pair for region in regions for pair in dict(region.get("attributes") or {}).items()]
        annotations.append(
            base.ImageAnnotation(
                Path(image["file_name"]),
                tags=None if has_regions else labels or None,
                objects=labels if has_regions else None,
                columns=base.collect_attributes(pairs),
            )
        )
    return annotations


def _list_keys(document: dict[str, Any]) -> set[str]:
    return {key for image in document["images"] for key in image}


def _require_unique_ids(items: list[Any], kind: str) -> None:
    for item_id, count in Counter(format_cell(item["id"]) for item in items).most_common(1):
        if count > 1:
            raise ValueError(f"the {kind} id {item_id!r} is declared {count:,} times")


def _select_group_field(samples: list[Sample]) -> str | None:
    """Select `location` if the split can keep each location whole, and otherwise the sequence id."""
    location_splits = {
        (sample.columns["location"], sample.split or "train")
        for sample in samples
        if "location" in sample.columns
    }
    locations = {location for location, _ in location_splits}
    if len(location_splits) == len(locations) >= _MIN_LOCATION_COUNT:
        return "location"
    return "seq_id" if any("seq_id" in sample.columns for sample in samples) else None
