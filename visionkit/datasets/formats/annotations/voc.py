"""Pascal VOC: an XML file for each image, and the lists in `ImageSets/Main`."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from visionkit.datasets.formats.annotations import base
from visionkit.datasets.formats.discovery import find_named_label_tables
from visionkit.datasets.formats.listing import select_held_out_split
from visionkit.datasets.formats.path_labels import parse_table_split
from visionkit.datasets.formats.protocol import Sample
from visionkit.datasets.formats.sidecars import pair_sidecars
from visionkit.datasets.formats.source import DataSource, cache_per_source, contains_markers
from visionkit.datasets.tabular.reader import read_text_lines, read_xml_document
from visionkit.errors import DataError
from visionkit.registry import register

_DETECTION_FILE_COUNT = 50
# The flags of a class list. 0 means that the image has only objects that are marked as difficult.
_PRESENT = "1"
_DIFFICULT = "0"
_FLAGS = (_PRESENT, _DIFFICULT, "-1")


@register("format", "voc")
class VocReader:
    """Pascal VOC: an XML file for each image, or the class lists and splits in `ImageSets/Main`."""

    def detect(self, source: DataSource) -> bool:
        if not source.path.is_dir():
            return False
        files = [*_pair_xml_files(source)]
        stride = len(files) // _DETECTION_FILE_COUNT + 1
        has_objects = any(contains_markers(path, (b"<annotation", b"<object")) for path in files[::stride])
        if lists := _find_lists(source):
            return has_objects or any("_" in path.stem for path in lists)
        # Classification datasets often add boxes, which are not their labels.
        return has_objects and (source.options.format == "voc" or not find_named_label_tables(source))

    def read(self, source: DataSource) -> list[Sample]:
        annotations_by_file, splits = _read_lists(source)
        for file, image in _pair_xml_files(source).items():
            with base.explain_structure_errors(file):
                annotations_by_file[file] = [_parse_xml_file(file, image)]
        source.used_files |= annotations_by_file.keys()
        source.used_files |= {path for path in source.find_files(".txt") if "ImageSets" in path.parts[-3:]}
        samples = base.create_samples(source, annotations_by_file)
        # Images outside the lists belong to other challenges, and may be their test images.
        if "train" in splits.values():
            samples = [sample for sample in samples if sample.path in splits]
        return [replace(sample, split=splits.get(sample.path)) for sample in samples]


@cache_per_source
def _pair_xml_files(source: DataSource) -> dict[Path, Path]:
    return pair_sidecars(source, source.find_files(".xml"))


def _find_lists(source: DataSource) -> list[Path]:
    return [path for path in source.find_files(".txt") if path.parts[-3:-1] == ("ImageSets", "Main")]


def _parse_xml_file(file: Path, image: Path) -> base.ImageAnnotation:
    labels_by_difficulty: dict[bool, set[str]] = {False: set(), True: set()}
    for element in read_xml_document(file).iterfind("object"):
        is_difficult = element.findtext("difficult", "").strip() == "1"
        labels_by_difficulty[is_difficult].add(base.parse_label_name(element.findtext("name")))
    return base.ImageAnnotation(
        image,
        objects=frozenset(labels_by_difficulty[False]),
        unknown_labels=frozenset(labels_by_difficulty[True]),
    )


def _read_lists(source: DataSource) -> tuple[base.AnnotationsByFile, dict[Path, str | None]]:
    """Return the annotations in the class lists of each `Main` directory, and each listed image's split."""
    flags: dict[Path, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    splits_by_id: dict[Path, dict[str, str | None]] = defaultdict(dict)
    for path in _find_lists(source):
        label, _, subset = path.stem.rpartition("_")  # `train_val.txt` lists the class `train`
        split = parse_table_split(subset)
        id_splits = splits_by_id[path.parent]
        for line in filter(None, read_text_lines(path)):
            image_id, *rest = line.rsplit(maxsplit=1)
            if label and rest and rest[0] in _FLAGS:
                flags[path.parent][image_id][label] = rest[0]
                line_split = split
            elif label and rest and rest[0].lstrip("-").isdecimal():
                raise DataError(f"{path}: a flag must be 1, 0 or -1; got {line[:80]!r}.")
            else:
                image_id, line_split = line, parse_table_split(path.stem)
            id_splits[image_id] = select_held_out_split([id_splits.get(image_id), line_split])
    annotations_by_file = {}
    splits: dict[Path, str | None] = {}
    for directory, id_splits in splits_by_id.items():
        image_directory = directory.parents[1] / "JPEGImages"
        annotations = [
            replace(_create_annotation(image_directory / image_id, flags[directory][image_id]), split=split)
            for image_id, split in id_splits.items()
        ]
        annotations_by_file[directory] = base.locate_images(source, directory, annotations)
        splits |= {annotation.path: annotation.split for annotation in annotations_by_file[directory]}
    return annotations_by_file, splits


def _create_annotation(path: Path, flags: dict[str, str]) -> base.ImageAnnotation:
    if set(flags.values()) <= {_DIFFICULT}:  # withheld test labels are all 0
        return base.ImageAnnotation(path)
    return base.ImageAnnotation(
        path,
        tags=frozenset(label for label, flag in flags.items() if flag == _PRESENT),
        unknown_labels=frozenset(label for label, flag in flags.items() if flag == _DIFFICULT),
    )
