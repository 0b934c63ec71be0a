"""The `labels.json` of FiftyOne's image classification and image detection exports."""

from pathlib import Path

from visionkit.datasets.formats.annotations import base
from visionkit.datasets.formats.protocol import Sample
from visionkit.datasets.formats.source import DataSource, cache_per_source
from visionkit.datasets.tabular.reader import read_json_document
from visionkit.registry import register


@register("format", "fiftyone")
class FiftyOneReader:
    """FiftyOne's `labels.json`, with classifications or detections of the images in `data/`."""

    def detect(self, source: DataSource) -> bool:
        return bool(_read_files(source))

    def read(self, source: DataSource) -> list[Sample]:
        return base.create_samples(source, _read_files(source))


@cache_per_source
def _read_files(source: DataSource) -> base.AnnotationsByFile:
    return base.read_annotation_files(source, ".json", (b'"labels"',), _parse_file)


def _parse_file(path: Path) -> list[base.ImageAnnotation] | None:
    with path.open("rb") as file:  # many tables also have the key `labels`, so check that it comes first
        if (
            not b"".join(file.read(200).split())
            .lstrip(b"\xef\xbb\xbf")
            .startswith((b'{"classes"', b'{"labels"'))
        ):
            return None
    document = read_json_document(path)
    if not (isinstance(document.get("labels"), dict) and document.keys() <= {"classes", "labels"}):
        return None
    names = {
        str(index): base.parse_label_name(name) for index, name in enumerate(document.get("classes") or ())
    }
    annotations = []
    for image_id, target in document["labels"].items():
        items = target if isinstance(target, list) else [target]
        entries = [item if isinstance(item, dict) else {"label": item} for item in items]
        values = [entry["label"] for entry in entries if entry.get("label") is not None]
        labels = frozenset(_resolve_label(value, names) for value in values)
        pairs = [pair for entry in entries for pair in (entry.get("attributes") or {}).items()]
        tags = labels if labels or target == [] else None
        annotations.append(
            base.ImageAnnotation(Path("data", image_id), tags, columns=base.collect_attributes(pairs))
        )
    return annotations


def _resolve_label(value: object, names: dict[str, str]) -> str:
    """Return the class of `value`, which is a name or an index into the declared `names`."""
    is_index = not isinstance(value, str) or (value.isdecimal() and value not in names.values())
    return base.get_label_name(names, value) if names and is_index else base.parse_label_name(value)
