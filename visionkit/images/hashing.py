"""Content hashes, which identify an image independently of its path."""

import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image


def hash_image(image: Any) -> bytes:
    """Return the SHA-256 digest of a file, a PIL image, encoded bytes or an array."""
    if isinstance(image, str | os.PathLike):
        with Path(image).open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    if isinstance(image, Image.Image):
        image = repr((image.mode, image.size, image.getpalette())).encode() + image.tobytes()
    elif not isinstance(image, bytes):
        array = np.asarray(image)
        image = repr((array.shape, array.dtype.str)).encode() + array.tobytes()
    return hashlib.sha256(image).digest()


def compute_content_hash(image: Any) -> str:
    return hash_image(image)[:8].hex()
