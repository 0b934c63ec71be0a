"""CVAT's own XML format, and the JSON format of its library Datumaro."""

from pathlib import Path

from visionkit.datasets.formats.annotations import base
from visionkit.datasets.formats.path_labels import parse_table_split
from visionkit.datasets.formats.protocol import Sample
from visionkit.datasets.formats.source import DataSource, cache_per_source
from visionkit.datasets.tabular.reader import read_json_document, read_xml_document
from visionkit.errors import DataError
from visionkit.registry import register


@register("format", "cvat")
class CvatReader:
    """The XML export 'CVAT for images', with tags or regions."""

    def detect(self, source: DataSource) -> bool:
        return bool(_read_cvat_files(source))

    def read(self, source: DataSource) -> list[Sample]:
        return base.create_samples(source, _read_cvat_files(source))


@register("format", "datumaro")
class DatumaroReader:
    """Datumaro JSON files, one for each subset, as CVAT exports them."""

    def detect(self, source: DataSource) -> bool:
        return bool(_read_datumaro_files(source))

    def read(self, source: DataSource) -> list[Sample]:
        return base.create_samples(source, _read_datumaro_files(source))


@cache_per_source
def _read_cvat_files(source: DataSource) -> base.AnnotationsByFile:
    return base.read_annotation_files(source, ".xml", (b"<annotations", b" label="), _parse_cvat_file)


@cache_per_source
def _read_datumaro_files(source: DataSource) -> base.AnnotationsByFile:
    return base.read_annotation_files(source, ".json", (b'"items"', b'"categories"'), _parse_datumaro_file)


def _parse_cvat_file(path: Path) -> list[base.ImageAnnotation] | None:
    root = read_xml_document(path)
    if root.find("track") is not None and root.find("image") is None:
        raise DataError(f"{path} has the format 'CVAT for video'. Export it as 'CVAT for images'.")
    if root.tag != "annotations" or root.find("image[@name]/*[@label]") is None:
        return None
    annotations = []
    for image in root.iterfind("image"):
        children = [child for child in image if child.get("label", "").strip()]
        tags = frozenset(child.attrib["label"].strip() for child in children if child.tag == "tag")
        objects = frozenset(child.attrib["label"].strip() for child in children if child.tag != "tag")
        pairs = [(item.attrib["name"], item.text) for item in image.iterfind("*/attribute")]
        subset = image.get("subset", "")  # a project's export has a directory for each subset
        annotations.append(
            base.ImageAnnotation(
                Path("images", subset, image.attrib["name"]),
                tags or None,
                objects,
                parse_table_split(subset),
                base.collect_attributes(pairs),
            )
        )
    return annotations


def _parse_datumaro_file(path: Path) -> list[base.ImageAnnotation] | None:
    document = read_json_document(path)
    if not (
        isinstance(document, dict) and "items" in document and isinstance(document.get("categories"), dict)
    ):
        return None
    labels = document["categories"].get("label", {}).get("labels", ())
    names = {str(index): base.parse_label_name(label["name"]) for index, label in enumerate(labels)}
    annotations = []
    for item in document["items"]:
        entries = [entry for entry in item.get("annotations", ()) if entry.get("label_id") is not None]
        typed_labels = [
            (entry["type"].strip().lower(), base.get_label_name(names, entry["label_id"]))
            for entry in entries
        ]
        pairs = [*item.get("attr", {}).items()]
        pairs += [pair for entry in entries for pair in entry.get("attributes", {}).items()]
        annotations.append(
            base.ImageAnnotation(
                Path("images", path.stem, str(item["id"])),
                tags=frozenset(name for kind, name in typed_labels if kind == "label") or None,
                objects=frozenset(name for kind, name in typed_labels if kind != "label"),
                columns=base.collect_attributes(pairs),
            )
        )
    return annotations
