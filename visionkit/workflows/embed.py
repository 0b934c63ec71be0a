"""The `embed` workflow: export of image embeddings to a NumPy archive."""

import contextlib
import os
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from visionkit.deploy import Predictor
from visionkit.errors import DataError, ImageError, OptionError
from visionkit.utils.output_files import OutputFile

_ARCHIVE_COMMENT = b"visionkit embeddings"


def embed_files(
    predictor: Predictor, paths: Sequence[str | os.PathLike[str]], output_path: Path
) -> tuple[tuple[int, int], list[ImageError]]:
    """Write `paths` and `embeddings`; return the shape (num_images, num_features) and decoding errors."""
    if output_path.suffix.lower() != ".npz":
        raise OptionError(f"--out is a NumPy archive, so its name must end in .npz; got {output_path}.")
    output_file = OutputFile(output_path, "file of embeddings", _is_embedding_archive)
    embedded_paths = []
    errors = []
    # Embeddings are buffered on disk, so that memory use is constant.
    with (
        output_file.stage_write() as temporary_path,
        tempfile.TemporaryFile(dir=temporary_path.parent) as buffer,
    ):
        for path, embedding in predictor.embeddings(paths):
            if isinstance(embedding, ImageError):
                errors.append(embedding)
            else:
                embedded_paths.append(os.fspath(path))
                buffer.write(embedding.astype(np.float32).tobytes())
        if not embedded_paths:
            raise errors[0] if errors else DataError("`paths` contains no images to embed; got 0.")
        buffer.flush()
        embeddings = np.memmap(buffer, np.float32, "r").reshape(len(embedded_paths), -1)
        with temporary_path.open("wb") as file:
            np.savez(file, paths=np.array(embedded_paths), embeddings=embeddings)
        with zipfile.ZipFile(temporary_path, "a") as archive:
            archive.comment = _ARCHIVE_COMMENT
        return (len(embedded_paths), embeddings.shape[1]), errors


def _is_embedding_archive(path: Path) -> bool:
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.comment == _ARCHIVE_COMMENT
    return False
