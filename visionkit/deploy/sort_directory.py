"""Copying of images into one directory per predicted class."""

import contextlib
import filecmp
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from visionkit.datasets.formats.path_labels import escape_class_name
from visionkit.datasets.label_normalization import REVIEW_DIRECTORY
from visionkit.errors import DataError, OptionError
from visionkit.images import find_images
from visionkit.prediction import Prediction
from visionkit.utils.storage import (
    compute_sha256,
    remove_stale_temporary_files,
    replace_atomically,
    shorten_name,
)

_NO_LABEL_DIRECTORY = "_no_label"
_LOG_NAME = ".visionkit-sorted.jsonl"


class SortedOutputDirectory:
    """The output of `predict --sort`. A hidden log stores the relative path and checksum of each copy.

    Raises:
        OptionError: `path` contains an image that is not in the log and may be manually labelled, or `path`
            is inside a dataset with directories for `classes`.
    """

    def __init__(self, path: Path, classes: Sequence[str]) -> None:
        self._path = path.expanduser()
        if dataset_root := _find_enclosing_dataset(self._path.resolve(), classes):
            raise OptionError(
                f"--sort {path} is inside {dataset_root}, which contains labelled images, so training on it "
                "would use the predictions as labels. Choose a directory outside it."
            )
        if not self._path.exists():
            return
        if not self._path.is_dir():
            raise OptionError(f"--sort must name a directory; {path} is a file.")
        checksums = self._read_log()
        for image in find_images(self._path):
            checksum = checksums.get(image.relative_to(self._path).as_posix())
            if not (checksum and image.is_file() and compute_sha256(image) == checksum):
                raise OptionError(
                    f"--sort {path} contains images that --sort did not write there, such as {image}, so "
                    "predictions would be mixed with labels. Choose a new or empty directory."
                )
        for directory in self._path.glob("*/"):
            remove_stale_temporary_files(directory)

    def add_image(self, prediction: Prediction) -> None:
        """Copy the predicted file. Nothing is overwritten, and an identical copy is not repeated."""
        source_path = Path(str(prediction.path))
        names = [escape_class_name(label, prediction.probabilities) for label in prediction.given]
        for name in [REVIEW_DIRECTORY] if prediction.needs_review else names or [_NO_LABEL_DIRECTORY]:
            try:
                self._copy_file(source_path, self._path / name)
            except OSError as error:
                raise OptionError(
                    f"Cannot copy {source_path} into {self._path / name}: {error.strerror or error}."
                ) from error

    def _copy_file(self, source_path: Path, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        checksum = compute_sha256(source_path)
        target_path = directory / source_path.name
        while target_path.exists() or target_path.is_symlink():
            if target_path.is_file() and filecmp.cmp(source_path, target_path, shallow=False):
                return
            # Append `checksum`: a counter would need O(n^2) comparisons for n files of the same name.
            target_path = target_path.with_name(
                shorten_name(f"{target_path.stem}-{checksum[:8]}", target_path.suffix)
            )
        # Write the log entry before copying, so that every image is in the log after an interruption.
        # The leading newline terminates a previous, partially written entry.
        with (self._path / _LOG_NAME).open("a", encoding="ascii") as log:
            log.write("\n" + json.dumps([f"{directory.name}/{target_path.name}", checksum]))
        with replace_atomically(target_path) as temporary_path:
            shutil.copyfile(source_path, temporary_path)

    def _read_log(self) -> dict[str, str]:
        log_path = self._path / _LOG_NAME
        checksums: dict[str, str] = {}
        for line in log_path.read_bytes().splitlines() if log_path.is_file() else ():
            with contextlib.suppress(ValueError, TypeError):  # an empty or truncated entry
                relative_path, checksum = json.loads(line)
                checksums[relative_path] = checksum
        return checksums


def _find_enclosing_dataset(path: Path, classes: Sequence[str]) -> Path | None:
    """Return the ancestor of `path` with image directories for most of `classes`, if there is one."""
    class_names = {escape_class_name(name, classes) for name in classes}
    for ancestor in path.parents:
        if os.path.exists(ancestor / _LOG_NAME):
            continue
        class_directories = [ancestor / name for name in class_names if os.path.isdir(ancestor / name)]
        with contextlib.suppress(DataError):  # `train` also fails on an unreadable directory
            if 2 * len(class_directories) > len(class_names) and any(map(find_images, class_directories)):
                return ancestor
    return None
