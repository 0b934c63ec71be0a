"""YOLO: a text file of objects for each image, with the class names and splits in `data.yaml`."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from visionkit.datasets.formats.annotations import base
from visionkit.datasets.formats.discovery import find_named_label_tables
from visionkit.datasets.formats.listing import SPLIT_ORDER
from visionkit.datasets.formats.protocol import Sample
from visionkit.datasets.formats.sidecars import pair_sidecars
from visionkit.datasets.formats.source import DataSource, cache_per_source, contains_markers
from visionkit.datasets.tabular.reader import read_text_lines
from visionkit.errors import DataError
from visionkit.registry import register

_YAML_SUFFIXES = (".yaml", ".yml")
_MAX_YAML_BYTES = 10**6
_DETECTION_FILE_COUNT = 50
# A class id, followed by the coordinates of a box, a polygon or keypoints.
_OBJECT_PATTERN = re.compile(r"(\d{1,9})(?:\.0*)?(?:\s+[-+.\deE]++){4,}+")
# Coordinates are fractions of the image size, unlike the pixel boxes of other formats.
_FRACTION_PATTERN = re.compile(
    rb"\s*\d+(\.0*)?[ \t]+(0?\.\d+|[01](\.0*)?)[ \t]+(0?\.\d+|[01](\.0*)?)([ \t]+\S+){2}"
)


@register("format", "yolo")
class YoloReader:
    """YOLO label files, one for each image, with `data.yaml`, `obj.names` or `classes.txt`."""

    def detect(self, source: DataSource) -> bool:
        if source.path.is_file():
            return bool(_find_configurations(source))
        files = [*_pair_label_files(source)]
        if not any(map(_starts_with_object, files[:: len(files) // _DETECTION_FILE_COUNT + 1])):
            return False
        # Classification datasets often add boxes, which are not their labels.
        return bool(
            source.options.format or _find_configurations(source) or not find_named_label_tables(source)
        )

    def read(self, source: DataSource) -> list[Sample]:
        directory = (
            source if source.path.is_dir() else DataSource(source.root, replace(source.options, root=None))
        )
        label_files = {image: file for file, image in _pair_label_files(directory).items()}
        if not label_files:
            raise DataError(
                f"Found no YOLO label files under {source.root}. Set their directory with --root."
            )
        names: dict[str, str] | None = None
        splits: dict[Path, str] = {}
        if configuration := _read_configuration(source):
            path, document = configuration
            with base.explain_structure_errors(path):
                names = _parse_names(document["names"])
                splits = _read_splits(source, directory, path, document)
        elif (names := _read_name_file(source)) is None:
            source.warnings.append("Found no data.yaml, obj.names or classes.txt that names the class ids.")
        source.used_files |= set(label_files.values()) if source.path.is_dir() else set()
        # An image without a label file has no objects, unless its whole directory is not annotated.
        annotated_directories = {image.parent for image in label_files}
        samples = []
        for image in directory.images:
            labels: list[str] | None = [] if image.parent in annotated_directories else None
            if image in label_files:
                labels = _read_labels(label_files[image], names)
            samples.append(Sample(image, labels, split=splits.get(image)))
        return samples


@cache_per_source
def _pair_label_files(source: DataSource) -> dict[Path, Path]:
    return pair_sidecars(source, source.find_files(".txt"))


def _starts_with_object(path: Path) -> bool:
    with base.explain_structure_errors(path), path.open("rb") as file:
        return bool(_FRACTION_PATTERN.match(file.read(200).removeprefix(b"\xef\xbb\xbf")))


def _find_configurations(source: DataSource) -> list[Path]:
    return [path for path in source.find_files(*_YAML_SUFFIXES) if contains_markers(path, [b"names"])]


def _read_configuration(source: DataSource) -> tuple[Path, dict[str, Any]] | None:
    documents: dict[Path, dict[str, Any]] = {}
    for path in _find_configurations(source):
        if path.stat().st_size > _MAX_YAML_BYTES:
            raise DataError(f"{path} exceeds the limit of {_MAX_YAML_BYTES:,} bytes for a YAML file.")
        try:
            # `BaseLoader` constructs only strings, lists and dicts, so the class `no` stays a name.
            document = yaml.load(path.read_bytes(), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            raise DataError(f"{path} is not valid YAML: {' '.join(str(error).split())[:200]}") from None
        if isinstance(document, dict) and "names" in document:
            documents[path] = document
    if len(documents) > 1:
        first_name, second_name, *_ = map(source.format_path, documents)
        raise DataError(f"Both {first_name} and {second_name} define classes. Pass one of them as `data`.")
    source.used_files |= documents.keys()
    return next(iter(documents.items()), None)


def _parse_names(names: Any) -> dict[str, str]:
    items = [*(names.items() if isinstance(names, dict) else enumerate(names))]
    if isinstance(names, str) or not all(isinstance(name, str) for _, name in items):
        raise ValueError("`names` must be a list of class names, or a mapping from ids to names")
    return {str(index): base.parse_label_name(name) for index, name in items}


def _read_name_file(source: DataSource) -> dict[str, str] | None:
    paths = source.find_files(".names", "classes.txt", ".labels")
    name_lists = {tuple(filter(None, read_text_lines(path))): path for path in paths}
    if len(name_lists) > 1:
        first_name, second_name, *_ = map(source.format_path, name_lists.values())
        raise DataError(f"{first_name} and {second_name} list different classes. Remove the incorrect file.")
    source.used_files |= set(paths)
    return next((_parse_names(names) for names in name_lists), None)


def _read_labels(path: Path, names: dict[str, str] | None) -> list[str]:
    labels = set()
    with base.explain_structure_errors(path):
        for line in filter(None, read_text_lines(path)):
            if not (match := _OBJECT_PATTERN.fullmatch(line)):
                raise ValueError(f"expected a class id and at least 4 coordinates; got {line[:60]!r}")
            label_id = str(int(match[1]))
            labels.add(label_id if names is None else base.get_label_name(names, label_id))
    return sorted(labels)


def _read_splits(
    source: DataSource, directory: DataSource, path: Path, document: dict[str, Any]
) -> dict[Path, str]:
    splits: dict[Path, str] = {}
    train_images: set[Path] = set()
    for split in SPLIT_ORDER:
        entries = document.get(split) or (document.get("valid") if split == "val" else None) or []
        entries = [] if entries in ("null", "~") else entries
        images: set[Path] = set()
        for entry in dict.fromkeys([entries] if isinstance(entries, str) else entries):
            if (target := _resolve_entry(directory.root, path, document.get("path", ""), entry)) is None:
                source.warnings.append(f"The {split} split {entry[:80]!r} of {path.name} was not found.")
            elif target in directory.image_set:
                images.add(target)
            elif target.is_dir():
                images |= {image for image in directory.images if target in image.parents}
            else:
                source.used_files.add(target)
                listed = [base.ImageAnnotation(Path(line)) for line in read_text_lines(target) if line]
                images |= {annotation.path for annotation in base.locate_images(directory, target, listed)}
        if split == "train":
            train_images = images
        if split == "train" or not (train_images and train_images <= images):  # `val` often repeats `train`
            splits |= dict.fromkeys(images, split)
    return splits


def _resolve_entry(root: Path, path: Path, dataset_path: str, entry: str) -> Path | None:
    """Return the longest end of `entry` that exists under `root`. Its start often names another machine."""
    names = [name for name in re.split(r"[/\\]", f"{dataset_path}/{entry}") if name not in ("", ".", "..")]
    bases = [path.parent, root] if path.is_relative_to(root) else [root]
    candidates = (start.joinpath(*names[index:]) for index in range(len(names))[-16:] for start in bases)
    return next((target for target in candidates if target.is_relative_to(root) and target.exists()), None)
