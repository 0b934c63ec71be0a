"""Readers that present the files of older runs in the current format.

`RunDirectory.read_model_card` migrates the model card, and `provenance.format_1` rebuilds a full image index.
"""

from pathlib import Path
from typing import Any

import numpy as np

from visionkit.errors import ModelError
from visionkit.runs.directory import RunDirectory, RunFile
from visionkit.runs.image_index import ImageIndex, RunImage


def read_image_index(run: RunDirectory) -> ImageIndex:
    """Return the image index of `run` without opening its images.

    Format 1 has only `split.csv`, so its images have no content hashes, and its evaluations have no images.
    """
    if image_index := run.read_index():
        return image_index
    rows = run.read_rows(RunFile.SPLIT)
    clusters = np.unique([row["group"] for row in rows], return_inverse=True)[1].tolist()
    images = [RunImage(row["path"], cluster=index) for row, index in zip(rows, clusters, strict=True)]
    return ImageIndex(images)


def read_unindexed_hashes(run: RunDirectory) -> set[str] | None:
    """Return the content hashes of the training and validation images, which `train` stored in format 1."""
    path = run.path / "seen.txt"
    return set(path.read_text("ascii", "replace").split()) if path.is_file() else None


def read_corrected_paths(run: RunDirectory) -> set[str]:
    """Return the paths of the corrected images, which format 1 stored instead of their content hashes."""
    return set(run.read_metrics().get("data", {}).get("corrections", ()))


def migrate_recipe(path: Path, table: dict[str, Any]) -> None:
    """Reset the trackers' `files = true`, which formats 1 and 2 stored by default rather than on request."""
    try:
        run = RunDirectory(path.parent)
        if path.name != RunFile.RECIPE or run.read_model_card(allow_unfinished=True).format_version >= 3:
            return
    except ModelError:
        return
    for section in (table, *table.get("stages", ())):
        for callback in section.get("callbacks", ()):
            if callback.get("name") in ("mlflow", "wandb"):
                callback["files"] = False
