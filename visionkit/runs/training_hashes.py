"""The images and groups that trained a model, and the non-identifying subset stored in an export."""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from visionkit.runs.image_index import INFERRED_GROUP_COLUMN, ImageIndex, RunImage
from visionkit.runs.perceptual_hash import PERCEPTUAL_HASH_BYTES
from visionkit.utils.csv_files import normalize_id

PRIMARY_GROUP_KEY = ""
_FORMAT_2_HASH_BYTES = 8


@dataclass(frozen=True)
class TrainingHashes:
    """The images that trained or validated a model.

    Attributes:
        holdout_hashes: The hashes of the test images that match no training or validation image.
        groups: The normalized group ids under `PRIMARY_GROUP_KEY`, and other columns' values by name.
        salt: Set for a format 2 export, whose `groups` holds salted hashes.
        uses_perceptual_keys: Whether `content_hashes` and `holdout_hashes` hold perceptual hashes.
        omits_group_ids: Whether the run has group ids that are absent from `groups`.
        unhashed_count: The number of images that are absent from `content_hashes`.
    """

    content_hashes: frozenset[str]
    perceptual_hashes: Sequence[str]
    holdout_hashes: frozenset[str]
    groups: Mapping[str, set[str]]
    grouping: str | None
    salt: str | None = None
    uses_perceptual_keys: bool = False
    omits_group_ids: bool = False
    unhashed_count: int = 0

    @classmethod
    def from_index(cls, image_index: ImageIndex) -> TrainingHashes:
        images = image_index.train_val_images
        groups = defaultdict(set)
        for image in images:
            for column, name in {**image.columns, PRIMARY_GROUP_KEY: image.group}.items():
                groups[column].update([normalize_id(name)] if name else [])
        holdout_hashes = frozenset(image.content_hash for image in _select_holdout_images(image_index)) - {""}
        hashes = {image.content_hash: image.perceptual_hash for image in images if image.content_hash}
        return cls(frozenset(hashes), [*hashes.values()], holdout_hashes, dict(groups), image_index.grouping)

    def match_groups(self, names: Sequence[str | None], column: str = PRIMARY_GROUP_KEY) -> list[bool]:
        group_ids = self.groups.get(column, set())
        keys = (normalize_id(name or "") for name in names)
        return [
            bool(key) and (_compute_salted_hash(key, self.salt) if self.salt else key) in group_ids
            for key in keys
        ]

    @classmethod
    def from_table(cls, table: Mapping[str, Any]) -> TrainingHashes:
        """Parse the result of `build_export_hashes`, or its format 2 equivalent."""
        perceptual_hashes = _decode_hashes(table["sketches"], PERCEPTUAL_HASH_BYTES)
        if "salt" in table:
            return cls(
                content_hashes=frozenset(_decode_hashes(table["contents"], _FORMAT_2_HASH_BYTES)),
                perceptual_hashes=perceptual_hashes,
                holdout_hashes=frozenset(_decode_hashes(table["held_out"], _FORMAT_2_HASH_BYTES)),
                groups={PRIMARY_GROUP_KEY: set(_decode_hashes(table["groups"], _FORMAT_2_HASH_BYTES))},
                grouping=table["grouping"],
                salt=table["salt"],
            )
        return cls(
            content_hashes=frozenset(perceptual_hashes),
            perceptual_hashes=perceptual_hashes,
            holdout_hashes=frozenset(_decode_hashes(table["holdout_sketches"], PERCEPTUAL_HASH_BYTES)),
            groups={},
            grouping=table["grouping"],
            uses_perceptual_keys=True,
            omits_group_ids=table["omits_group_ids"],
            unhashed_count=table["unhashed_count"],
        )


def build_export_hashes(image_index: ImageIndex) -> dict[str, Any]:
    """Return the `seen` field of an export's model card: perceptual hashes, which depend on pixels only.

    Ids have so little entropy that any hash of one can be brute-forced, with or without a salt. The same
    holds for the digest of a file, whose DICOM, EXIF or PNG header may contain the id.
    """
    images = image_index.train_val_images
    hashes = {image.content_hash: image.perceptual_hash for image in images if image.content_hash}
    return {
        "sketches": _encode_hashes(hashes.values()),
        "holdout_sketches": _encode_hashes(
            image.perceptual_hash for image in _select_holdout_images(image_index)
        ),
        "grouping": image_index.grouping,
        "omits_group_ids": any(image.group or image.columns.get(INFERRED_GROUP_COLUMN) for image in images),
        "unhashed_count": sum(not hex_hash for hex_hash in hashes.values()),
    }


def _select_holdout_images(image_index: ImageIndex) -> list[RunImage]:
    training_clusters = {image.cluster for image in image_index.images if image.split != "test"}
    return [image for image in image_index.images if image.cluster not in training_clusters]


def _compute_salted_hash(name: str | None, salt: str) -> str:
    digest = hashlib.sha256(f"{salt}{name}".encode(errors="surrogatepass")).digest()
    return digest[:_FORMAT_2_HASH_BYTES].hex()


def _encode_hashes(hashes: Iterable[str]) -> str:
    """Encode `hashes` as base64, sorted because their original order reveals file names and groups."""
    return base64.b64encode(bytes.fromhex("".join(sorted(hashes)))).decode()


def _decode_hashes(text: str, hash_bytes: int) -> list[str]:
    content = base64.b64decode(text)
    return [content[start : start + hash_bytes].hex() for start in range(0, len(content), hash_bytes)]
