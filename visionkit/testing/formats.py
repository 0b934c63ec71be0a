"""Conformance checks for format readers."""

import os
import tempfile
from pathlib import Path
from typing import Any

from PIL import Image

from visionkit.datasets import DataSource, FormatReader, ImageDataset
from visionkit.datasets.formats.detection import GENERIC_FORMATS, run_reader
from visionkit.datasets.formats.files import create_dataset_from_listing
from visionkit.testing.contract import ComponentUnderTest, require_condition
from visionkit.testing.datasets import get_dataset_content


def check_format(reader: Any, path: str | os.PathLike[str], /) -> None:
    """Check that a reader detects and reads an example of its format, and detects no ordinary dataset.

    Every image is read, so use a small example.

    Args:
        reader: A registered name, a class, or an instance.
        path: A directory or file of the reader's format, with at least two classes.
    """
    subject = ComponentUnderTest("format", reader, {})
    instance = subject.create_typed_instance(FormatReader, "an object with the methods `detect` and `read`")
    original_files = _list_file_states(Path(path))
    with subject.check_clause("detect the example"):
        result = instance.detect(DataSource(path))
        require_condition(result is True, f"`detect` returned {result!r} for {path}.")
    with subject.check_clause("read the example, without a previous call of `detect`"):
        dataset = _read_dataset(subject.create_instance(), path)
    with subject.check_clause("return only readable images"):
        for index, reason in dataset.store.decode_errors.items():
            require_condition(False, f"{dataset.paths[index]}: {reason}")
    with subject.check_clause("return each image once"):
        require_condition(len(set(dataset.paths)) == len(dataset), "Merge an image's labels into one sample.")
    with subject.check_clause("return the same content and order each time"):
        content = get_dataset_content(_read_dataset(instance, path))
        for key, value in get_dataset_content(dataset).items():
            require_condition(content[key] == value, f"The {key} changed.")
    with subject.check_clause("not modify the data"):
        require_condition(_list_file_states(Path(path)) == original_files, f"The files of {path} changed.")
    if subject.name not in GENERIC_FORMATS:
        with tempfile.TemporaryDirectory() as directory, subject.check_clause("not detect other data"):
            for description, other_path in _write_ordinary_datasets(Path(directory)).items():
                require_condition(not instance.detect(DataSource(other_path)), f"It detected {description}.")


def _read_dataset(reader: FormatReader, path: str | os.PathLike[str]) -> ImageDataset:
    source = DataSource(path)
    result = run_reader(reader, source)
    return result if isinstance(result, ImageDataset) else create_dataset_from_listing(result, source.options)


def _list_file_states(path: Path) -> dict[Path, int]:
    return {file: file.stat().st_mtime_ns for file in (path, *path.rglob("*")) if file.is_file()}


def _write_ordinary_datasets(root: Path) -> dict[str, Path]:
    for name in ("cat", "dog"):
        (root / "photos" / name).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(root / "photos" / name / "1.png")
    (root / "photos/README.txt").write_text("Photos of pets.")
    (root / "photos/info.json").write_text('{"year": 2020}')
    (root / "labels.csv").write_text("path,label\nphotos/cat/1.png,cat\nphotos/dog/1.png,dog\n")
    (root / "empty").mkdir()
    return {
        "class directories": root / "photos",
        "a CSV table": root / "labels.csv",
        "an empty directory": root / "empty",
    }
