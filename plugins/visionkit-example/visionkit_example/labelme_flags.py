"""A format reader for the image-level flags of the annotation tool Labelme."""

import json
from collections.abc import Iterator
from pathlib import Path

from visionkit.datasets import DataSource, Sample
from visionkit.errors import DataError

# Labelme's classification example reserves this flag for images to exclude.
IGNORE_FLAG = "__ignore__"


class LabelmeFlagsReader:
    """Labelme's JSON files, one next to each image, whose checked flags are the labels."""

    def detect(self, source: DataSource) -> bool:
        # This runs for every dataset, so it parses only a few files.
        return any(read_flags(path) for path in list(find_sidecars(source))[:3])

    def read(self, source: DataSource) -> Iterator[Sample]:
        for path, image in find_sidecars(source).items():
            source.used_files.add(path)
            labels = [name for name, is_checked in read_flags(path).items() if is_checked]
            yield Sample(image, labels if labels and IGNORE_FLAG not in labels else None)


def find_sidecars(source: DataSource) -> dict[Path, Path]:
    """Return the image of each JSON file that has the same directory and name."""
    if not (paths := source.find_files(".json")):
        return {}
    images = {image.with_suffix(".json"): image for image in source.images}
    return {path: images[path] for path in paths if path in images}


def read_flags(path: Path) -> dict[str, bool]:
    """Return the flags in `path`, which are empty if another tool wrote it."""
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise DataError(f"{path} is not valid JSON: {error}.") from None
    is_labelme_file = isinstance(document, dict) and "imagePath" in document
    return (document.get("flags") or {}) if is_labelme_file else {}
