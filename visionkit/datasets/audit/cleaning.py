"""Export of a cleaned manifest, without unreadable files, duplicates and label conflicts."""

import copy
import hashlib
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from visionkit.datasets import ImageDataset
from visionkit.datasets.formats.persistent_images import PersistentImages
from visionkit.datasets.index_builder import build_image_index
from visionkit.datasets.partition import SPLITS
from visionkit.errors import DataError
from visionkit.runs import ImageIndex
from visionkit.utils.csv_files import encode_csv, format_csv
from visionkit.utils.output_files import OutputFile
from visionkit.utils.storage import shorten_name

# An image has 8 flips and rotations, so a larger duplicate group is a video clip or a slice series.
_MAX_DUPLICATE_COUNT = 8


class CleanManifestWriter:
    """A writer that validates its two output paths early. It never overwrites a file with other content."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser()
        conflicts_name = shorten_name(self._path.stem, f"-conflicts{self._path.suffix}")
        self._conflicts_path = self._path.with_name(conflicts_name)
        for output_path in (self._path, self._conflicts_path):
            OutputFile(output_path, "cleaned manifest", lambda _: True)

    def write_manifest(self, dataset: ImageDataset, duplicate_groups: list[list[int]]) -> dict[str, Any]:
        """Keep one image of each of `duplicate_groups` whose labels agree, and return the counts."""
        if not os.path.isabs(dataset.paths[0]):
            raise DataError(
                "Cannot write a manifest for in-memory images, which have no file paths. "
                f"`data` must consist of image files; got {dataset.paths[0]!r}."
            )
        dataset = copy.copy(dataset)
        dataset.labels = dataset.labels.copy()
        keep_mask = dataset.readable.copy()
        conflict_mask = np.zeros(len(dataset), bool)
        for group in duplicate_groups:
            for indices in _split_duplicate_group(dataset, group):
                keep_mask[indices] = False
                conflict_mask[indices] = dataset.has_label_conflict(indices)
                best_index = max(indices, key=lambda index: _get_keep_priority(dataset, index))
                if not conflict_mask[best_index]:
                    keep_mask[best_index] = True
                    # The maximum fills unknown labels from the other duplicates.
                    dataset.labels[best_index] = dataset.labels[indices].max(axis=0)
        copies = PersistentImages(map(Path, dataset.paths), self._path)
        if copies.conflicting_paths:
            raise DataError(
                f"{copies.conflicting_paths[0]} differs from the archive's image of that name, and was not "
                "overwritten. Choose another name for the manifest."
            )
        csv_by_path = {self._path: _encode_manifest(dataset, keep_mask, copies.persistent_paths)}
        if conflict_mask.any():
            csv_by_path[self._conflicts_path] = _encode_manifest(
                dataset, conflict_mask, copies.persistent_paths
            )
        # Users edit manifests, so only an identical file may be replaced.
        outputs = [
            OutputFile(path, "cleaned manifest", lambda file: file.read_bytes() == csv_by_path[file])
            for path in csv_by_path
        ]
        copies.copy_missing_files()
        for output in outputs:
            output.write_bytes(csv_by_path[output.path])
        return {
            "path": str(self._path),
            "images": int(keep_mask.sum()),
            "unreadable": len(dataset.store.decode_errors),
            "surplus_copies": int((dataset.readable & ~keep_mask & ~conflict_mask).sum()),
            "conflicting": int(conflict_mask.sum()),
            "conflicts_path": str(self._conflicts_path) if conflict_mask.any() else None,
        }


def _split_duplicate_group(dataset: ImageDataset, group: list[int]) -> list[list[int]]:
    """Split a large `group`, which is a video clip or a slice series, into sets of identical images."""
    if len(group) <= _MAX_DUPLICATE_COUNT:
        return [group]
    pixels = dataset.store.get_pixels(dataset.store.audit_preprocessing)
    indices_by_digest = defaultdict(list)
    for index in group:
        indices_by_digest[hashlib.sha256(pixels[index].tobytes()).digest()].append(index)
    return list(indices_by_digest.values())


def _get_keep_priority(dataset: ImageDataset, index: int) -> tuple[int, int]:
    """Rank held-out duplicates first, so that the test split is unchanged, and then larger images."""
    split_rank = 0 if dataset.user_splits is None else SPLITS.index(str(dataset.user_splits[index]))
    return split_rank, int(dataset.store.sizes[index].prod())


def _encode_manifest(
    dataset: ImageDataset, image_mask: np.ndarray, persistent_paths: dict[Path, Path]
) -> bytes:
    splits = np.full(len(dataset), "train") if dataset.user_splits is None else dataset.user_splits
    image_index = build_image_index(dataset, np.where(image_mask, splits, ""))
    # Give each cluster one group name, because the duplicates that linked its groups may have been removed.
    group_by_cluster = {image.cluster: image.group for image in reversed(image_index.images) if image.group}
    images = [image._replace(group=group_by_cluster.get(image.cluster)) for image in image_index.images]
    images = [image._replace(split="") if dataset.user_splits is None else image for image in images]
    images = [
        image._replace(path=str(persistent_paths.get(Path(image.path), image.path))) for image in images
    ]
    header, rows = ImageIndex(images, task=image_index.task).to_manifest()
    has_groups = dataset.user_groups is not None or len({image.cluster for image in images}) < len(images)
    # An empty `split` column prevents another column from being detected as the split.
    is_unused_by_name = {"group": not has_groups, "split": dataset.user_splits is None and len(header) == 4}
    columns = [i for i, name in enumerate(header) if not is_unused_by_name.get(name)]
    return encode_csv(format_csv([header[i] for i in columns], ([row[i] for i in columns] for row in rows)))
