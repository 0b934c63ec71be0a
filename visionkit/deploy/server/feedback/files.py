"""File names in a feedback directory."""

import hashlib
import os
from pathlib import Path

from visionkit.images.discovery import IMAGE_SUFFIXES

VOCABULARY_FILENAME = "vocabulary.txt"
IMAGE_DIRECTORY = "images"
_HASH_LENGTH = 32


def make_hashed_filename(content: bytes, file_name: str) -> Path:
    suffix = os.path.splitext(file_name)[1].lower()
    # The underscore prevents the hash prefix from being parsed as a class name, such as "7" or "a".
    stem = f"_{hashlib.sha256(content).hexdigest()[:_HASH_LENGTH]}"
    return Path(stem + (suffix if suffix in IMAGE_SUFFIXES else ".png"))


def has_multilabel_feedback(directory: Path) -> bool | None:
    """Return whether the feedback in `directory` is multi-label, or None if there is no feedback."""
    if (directory / VOCABULARY_FILENAME).exists():
        return True
    image_paths = directory.glob(f"*/_{'[0-9a-f]' * _HASH_LENGTH}.*")
    return False if any(path.parent.name != IMAGE_DIRECTORY for path in image_paths) else None
