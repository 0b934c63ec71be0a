"""The image pool: embeddings, duplicates and groups of the images under review."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from visionkit import __version__
from visionkit.annotation.embedding import PcaProjection, compute_record_keys, load_embedding_records
from visionkit.annotation.intensity_window import select_pool_scaling
from visionkit.annotation.rows import ManifestRow
from visionkit.datasets.cache.array_cache import compute_cache_key, get_or_create_array
from visionkit.datasets.duplicate_index import DuplicateIndex
from visionkit.datasets.duplicates.grouping import build_graph
from visionkit.datasets.image_store import ImageStore
from visionkit.datasets.label_normalization import normalize_group_ids
from visionkit.datasets.splitting import merge_groups
from visionkit.datasets.tabular.columns import find_group_columns
from visionkit.datasets.tabular.table import TextTable
from visionkit.errors import DataError
from visionkit.images import Preprocessing
from visionkit.images.windows import Scaling
from visionkit.utils import progress
from visionkit.utils.formatting import format_count
from visionkit.utils.schema import encode_record

MAX_IMAGE_COUNT = 100_000


@dataclass(frozen=True)
class ImagePool:
    """The readable images, sorted by content hash: a pseudo-random order that is independent of file names.

    Attributes:
        row_ids: The id of each image's manifest row.
        embeddings: Shape (num_images, at most `EMBEDDING_DIM`), L2-normalized.
        duplicate_ids: Shape (num_images,), equal for duplicates and for frames of one scene.
        duplicate_pairs: Direct matches, shape (num_pairs, 2). The images of a pair have different
            `duplicate_ids` if their connected component was split.
        group_ids: Shape (num_images,); `duplicate_ids` merged with the user's groups.
        read_errors: The error message of each unreadable image, by row id.
        window: The intensity scaling of high-bit-depth images.
    """

    row_ids: list[str]
    digests: list[bytes]
    embeddings: np.ndarray
    duplicate_ids: np.ndarray
    duplicate_pairs: np.ndarray
    group_ids: np.ndarray
    read_errors: dict[str, str]
    window: Scaling = "each"

    def __len__(self) -> int:
        return len(self.row_ids)

    def compute_duplicate_mask(self, indices: np.ndarray) -> np.ndarray:
        """Return a (num_images,) mask that is true for the (num_indices,) `indices` and their duplicates."""
        same_id_mask = np.isin(self.duplicate_ids, self.duplicate_ids[indices])
        indicator = np.zeros(len(self))
        indicator[indices] = 1
        duplicate_graph = build_graph(len(self), self.duplicate_pairs)
        return same_id_mask | (duplicate_graph @ indicator + indicator @ duplicate_graph > 0)


def build_image_pool(
    rows: Sequence[ManifestRow], device: str, preprocessing: Preprocessing | None = None
) -> ImagePool:
    if len(rows) > MAX_IMAGE_COUNT:
        raise DataError(f"The image count must be <= {MAX_IMAGE_COUNT:,}; got {len(rows):,}. Use a subset.")
    paths = [row.path for row in rows]
    store = ImageStore(paths, [*map(str, paths)])
    window = select_pool_scaling(store, rows, preprocessing)
    records, errors = load_embedding_records(paths, compute_record_keys(store, window), device, window)
    if errors:
        first_index = min(errors)
        details = f"{format_count(len(errors), 'image')}, such as {paths[first_index]}: {errors[first_index]}"
        if not records:
            raise DataError(f"Cannot read any image: {details}")
        progress.log_message(f"Warning: cannot read {details}")
    sorted_indices = sorted(records, key=store.digests.__getitem__)
    readable_store = ImageStore(
        [paths[index] for index in sorted_indices], [str(paths[index]) for index in sorted_indices]
    )
    readable_store.reuse_scan_results([(store, index) for index in sorted_indices])
    sorted_records = [records[index] for index in sorted_indices]
    duplicate_ids, duplicate_pairs = _find_duplicates(readable_store, sorted_records, window)
    return ImagePool(
        row_ids=[rows[index].id for index in sorted_indices],
        digests=readable_store.digests,
        embeddings=PcaProjection(sorted_records).project_records(sorted_records),
        duplicate_ids=duplicate_ids,
        duplicate_pairs=duplicate_pairs,
        group_ids=merge_groups(duplicate_ids, *_iterate_group_ids([rows[index] for index in sorted_indices])),
        read_errors={rows[index].id: error for index, error in errors.items()},
        window=window,
    )


def _iterate_group_ids(rows: Sequence[ManifestRow]) -> Iterator[np.ndarray]:
    """Yield the group ids of each group column, with shape (num_rows,)."""
    header = list(dict.fromkeys(name for row in rows for name in row.column_values))
    for name in find_group_columns(TextTable.from_rows("", header, [])):
        group_ids = normalize_group_ids([row.column_values.get(name, "").strip() for row in rows], name, [])
        yield np.array([group_id or f" alone {index}" for index, group_id in enumerate(group_ids)])


def _find_duplicates(
    store: ImageStore, records: Sequence[np.ndarray], window: Scaling
) -> tuple[np.ndarray, np.ndarray]:
    """Return (num_images,) duplicate ids and (num_pairs, 2) pairs, given one 0-d record per image.

    The cache key is `store.combined_hash`, because both arrays depend on every image in `store`.
    """

    def search_duplicates(metadata: dict[str, Any]) -> list[np.ndarray]:
        progress.log_message(f"Searching for duplicates among {format_count(len(store), 'image')}.")
        pixels = [record["pixels"] for record in records]
        features = np.array([record["pooled"] for record in records])
        duplicates = DuplicateIndex(store, (pixels, features)).find_duplicates("near")
        metadata["pairs"] = duplicates.pairs.tolist()
        return [duplicates.groups]

    cache_key = compute_cache_key("copies", __version__, store.combined_hash, encode_record(window))
    description = f"duplicates among {len(store)} images"
    cache_entry = get_or_create_array(cache_key, (len(store),), np.int64, search_duplicates, description)
    metadata: dict[str, Any] = {}
    duplicate_ids, metadata = cache_entry or (search_duplicates(metadata)[0], metadata)
    return np.array(duplicate_ids), np.array(metadata["pairs"], np.int64).reshape(-1, 2)
