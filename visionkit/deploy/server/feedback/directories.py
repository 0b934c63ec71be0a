"""Multi-class feedback, stored in one directory per class."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from visionkit.datasets.formats.listing import normalize_unicode
from visionkit.datasets.formats.path_labels import create_path_matcher, escape_class_name, unescape_class_name
from visionkit.datasets.label_normalization import is_unlabelled_name
from visionkit.deploy.server.feedback.files import make_hashed_filename
from visionkit.errors import DataError, OptionError
from visionkit.images import natural_key
from visionkit.images.discovery import is_directory, is_image, list_visible_entries
from visionkit.utils.class_matching import ClassMatcher
from visionkit.utils.storage import write_atomically


class DirectoryFeedbackStore:
    """A store that reads `directory` on each call, so that manual edits take effect immediately."""

    def __init__(self, directory: Path, classes: Sequence[str]) -> None:
        self._directory = directory
        self._classes = classes
        self._path_matcher = create_path_matcher(classes)

    def list_new_classes(self) -> list[str]:
        directories = {
            normalize_unicode(unescape_class_name(entry.name)): entry
            for entry in _list_entries(self._directory)
            if is_directory(entry) and not is_unlabelled_name(entry.name)
        }
        new_names = (name for name in directories if not self._path_matcher.find_class(name))
        non_empty_names = (name for name in new_names if any(map(is_image, _list_entries(directories[name]))))
        return sorted(non_empty_names, key=natural_key)

    def add_correction(self, content: bytes, file_name: str, correction: str) -> dict[str, Any]:
        label = ClassMatcher([*self._classes, *self.list_new_classes()]).resolve_label(correction)
        directory_name = escape_class_name(label, self._classes)
        # A truncated `directory_name` can be mapped back to `label` only if `label` is a model class.
        if label not in self._classes and unescape_class_name(directory_name) != label:
            raise OptionError(f"`label` is too long for a directory name; got {len(label)} characters")
        path = self._directory / directory_name / make_hashed_filename(content, file_name)
        existing_files = list(self._directory.glob(f"*/{path.stem}.*"))
        path.parent.mkdir(parents=True, exist_ok=True)
        # Compare with `samefile` before writing: on a case-insensitive file system, paths may be aliases.
        stale_files = [file for file in existing_files if not (path.exists() and file.samefile(path))]
        write_atomically(path, content)
        for file in stale_files:
            file.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # `rmdir` fails if the directory is not empty
                file.parent.rmdir()
        return {"label": label, "new_class": label not in self._classes}


def _list_entries(directory: os.PathLike[str]) -> list[os.DirEntry[str]]:
    """Return the visible entries, or an empty list if `directory` was moved or removed concurrently."""
    try:
        return list_visible_entries(Path(directory))
    except DataError:
        return []
