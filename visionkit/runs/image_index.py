"""The index of a run's images, which identifies each image by its content, not by position or path."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from visionkit.model_card import FORMAT_VERSION
from visionkit.tasks import create_task
from visionkit.utils.csv_files import normalize_column_name, write_csv
from visionkit.utils.schema import declare_stored_keys, get_schema

# The key of `RunImage.columns` that names a group which was inferred from a path or another column.
INFERRED_GROUP_COLUMN = "inferred_group"
_SPLIT_COLUMNS = ("path", "label", "labels", "group", "split")
_GENERATED_GROUP_PATTERN = re.compile(r"image-[0-9a-f]{16}")


@declare_stored_keys("path", "label", "split", "content", "sketch", "group", "cluster", "columns")
class RunImage(NamedTuple):
    """One image of a run.

    Attributes:
        path: The original path, or `NAME#INDEX` for an in-memory image. It is not used as an identifier.
        content_hash: A prefix of the SHA-256 digest of the file or array.
        perceptual_hash: The hash that matches re-encoded or resized duplicates.
        group: The user-specified patient, part or scene id.
        cluster: The id of an independent case: a group merged with its duplicates.
        columns: The values of the other manifest columns.
    """

    path: str = ""
    label: str = ""
    split: str = "train"
    content_hash: str = ""
    perceptual_hash: str = ""
    group: str | None = None
    cluster: int = -1
    columns: Mapping[str, str] = {}


@dataclasses.dataclass(frozen=True)
class ImageIndex:
    """The content of `images.json`.

    Attributes:
        grouping: The column, pattern or `subfolder` that defined the groups; None for a `group` column.
        parent_run_images: Images that trained or validated a parent run's weights, but not this run's.
        task: The task name. With `multi`, each image's `label` contains all its labels.
    """

    images: Sequence[RunImage]
    grouping: str | None = None
    parent_run_images: Sequence[RunImage] = ()
    task: str = "single"

    @property
    def train_val_images(self) -> list[RunImage]:
        """The images that trained or validated the weights, including those of parent runs."""
        return [*(image for image in self.images if image.split != "test"), *self.parent_run_images]

    @property
    def inferred_group_names(self) -> set[str]:
        images = (*self.images, *self.parent_run_images)
        return {name for image in images if (name := image.columns.get(INFERRED_GROUP_COLUMN))}

    def add_parent_images(self, parent_run_images: Sequence[RunImage]) -> ImageIndex:
        """Return a copy with `parent_run_images` added, without test clusters that share a hash or group."""
        existing_keys = {(image.content_hash, image.group) for image in self.train_val_images}
        added_images = {
            key: image
            for image in parent_run_images
            if (key := (image.content_hash, image.group)) not in existing_keys
        }
        added_hashes = {content_hash for content_hash, _ in added_images} - {None}
        added_groups = {group for _, group in added_images} - {None}
        leaked_clusters = {
            image.cluster
            for image in self.images
            if image.content_hash in added_hashes or image.group in added_groups
        }
        images = [
            image for image in self.images if image.split != "test" or image.cluster not in leaked_clusters
        ]
        parent_images = [*self.parent_run_images, *added_images.values()]
        return dataclasses.replace(self, images=images, parent_run_images=parent_images)

    def to_json(self) -> str:
        fields = list(get_schema(RunImage))
        header = json.dumps(
            {"format_version": FORMAT_VERSION, "grouping": self.grouping, "task": self.task, "fields": fields}
        )
        rows = ",\n".join(map(json.dumps, self.images))
        parent_rows = ",\n".join(map(json.dumps, self.parent_run_images))
        return f'{header[:-1]},\n"images": [\n{rows}],\n"earlier": [\n{parent_rows}]}}\n'

    @classmethod
    def from_json(cls, text: bytes) -> ImageIndex:
        index_dict = json.loads(text)
        images, parent_images = (
            [RunImage._make(row) for row in index_dict[key]] for key in ("images", "earlier")
        )
        return cls(images, index_dict["grouping"], parent_images, index_dict.get("task", "single"))

    def write_split(self, path: Path) -> None:
        write_csv(path, *self.to_manifest())

    def to_manifest(self) -> tuple[list[str], list[list[str | None]]]:
        """Return the manifest's header and rows. An ungrouped image gets its cluster's group name."""
        group_names = {image.cluster: f"image-{image.content_hash}" for image in reversed(self.images)}
        group_names |= {image.cluster: image.group for image in reversed(self.images) if image.group}
        all_columns = dict.fromkeys(name for image in self.images for name in image.columns)
        columns = [name for name in all_columns if name.strip().casefold() not in _SPLIT_COLUMNS]
        rows = [
            [
                image.path,
                image.label,
                image.group or group_names[image.cluster],
                image.split,
                *map(image.columns.get, columns),
            ]
            for image in self.images
        ]
        label_column = create_task(self.task).label_column
        if label_column == "labels":  # a `class` column would take precedence when the manifest is read
            columns = [f"data_{name}" if normalize_column_name(name) == "class" else name for name in columns]
        return ["path", label_column, "group", "split", *columns], rows


def drop_generated_name(group: str | None) -> str | None:
    """Return `group`, or None if it is empty or was generated by `to_manifest`."""
    return None if not group or _GENERATED_GROUP_PATTERN.fullmatch(group) else group
