import json
from pathlib import Path

import pytest
from PIL import Image

from visionkit.datasets import open_data


@pytest.fixture
def open_files(tmp_path):
    """Return a function that writes placeholder images and other files, and opens them as a dataset."""

    def write_and_open(image_names, files=None, relative_path=".", **options):
        names = image_names.split() if isinstance(image_names, str) else image_names
        for name, content in ({name: name for name in names} | (files or {})).items():
            (path := tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Image.Image):
                content.save(path)
            else:
                text = json.dumps(content) if isinstance(content, dict | list) else content
                path.write_bytes(text.encode() if isinstance(text, str) else text)
        return open_data(tmp_path / "root" / relative_path, **options)

    return write_and_open


@pytest.fixture
def read_rows(open_files):
    """Like `open_files`, but return `stem labels [group] [split]` for each image, joined by commas."""

    def open_and_format(*arguments, **options):
        dataset = open_files(*arguments, **options)
        columns = [column for column in (dataset.user_groups, dataset.user_splits) if column is not None]
        labels = [text or "-" for text in dataset.label_texts]
        rows = zip((Path(path).stem for path in dataset.paths), labels, *columns, strict=True)
        return ", ".join(sorted(" ".join(map(str, row)) for row in rows))

    return open_and_format
