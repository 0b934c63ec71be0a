"""Per-image lookup in cached arrays, so that only new images are computed.

Each array has a small index with the SHA-256 digest of each row. Both are ordinary cached arrays:
checksummed, limited in size, and cleared with the rest. A `namespace` is a hash of all the inputs of a row
other than the image, such as the model and preprocessing.
"""

from collections.abc import Callable, Iterator, Sequence, Set
from functools import partial
from itertools import batched
from typing import Any

import numpy as np

from visionkit.datasets.cache.array_cache import (
    compute_cache_key,
    get_or_create_array,
    list_cache_entries,
    load_cached_array,
)
from visionkit.utils import progress

# Records per shard. Each shard uses a file descriptor, and macOS allows 256 per process by default.
_SHARD_SIZE = 512
DIGEST_BYTES = 32


def get_array_key(index_key: str) -> str:
    return compute_cache_key(index_key)


def write_index(namespace: str, index_key: str, digests: Sequence[bytes]) -> None:
    """Make the rows of the array under `get_array_key(index_key)` available to `find_rows`."""
    index = np.frombuffer(b"".join(digests), np.uint8).reshape(-1, DIGEST_BYTES)
    is_current = partial(np.array_equal, index)
    description = _describe_index(namespace)
    get_or_create_array(index_key, index.shape, np.uint8, lambda _: [index], description, is_current)


def find_rows(
    namespace: str, digests: Set[bytes], row_shape: tuple[int, ...], dtype: type
) -> Iterator[tuple[np.ndarray, dict[bytes, int]]]:
    """Yield ((num_rows, *row_shape) array, row index by digest) pairs that cover each cached digest once."""
    remaining_digests = set(digests)
    for entry in reversed(list_cache_entries()):
        if not remaining_digests or entry.description != _describe_index(namespace):
            continue
        index_key = entry.path.stem
        row_count = entry.size // DIGEST_BYTES
        index_entry = load_cached_array(index_key, (row_count, DIGEST_BYTES), np.uint8, lambda _: True)
        row_digests = [row.tobytes() for row in index_entry[0]] if index_entry else []
        row_by_digest = {digest: row for row, digest in enumerate(row_digests) if digest in remaining_digests}
        shape = (row_count, *row_shape)
        if row_by_digest and (
            cache_entry := load_cached_array(get_array_key(index_key), shape, dtype, lambda _: True)
        ):
            remaining_digests -= row_by_digest.keys()
            yield cache_entry[0], row_by_digest


def load_records(
    title: str,
    namespace: str,
    digests: dict[int, bytes],
    dtype: np.dtype[Any],
    compute: Callable[[list[int]], dict[int, np.ndarray]],
    chunk_size: int = _SHARD_SIZE,
) -> dict[int, np.ndarray]:
    """Return the structured record, of shape (), of each image by index, from the cache or `compute`.

    Args:
        title: The title of the progress bar.
        digests: The SHA-256 digest of each image, by index.
        dtype: The structured dtype of a record.
        compute: Returns the records of up to `chunk_size` indices, omitting images that have none.
    """
    record_by_digest: dict[bytes, np.ndarray] = {}
    for shard, row_by_digest in find_rows(namespace, set(digests.values()), (dtype.itemsize,), np.uint8):
        shard_records = np.asarray(shard).view(dtype)[:, 0]
        record_by_digest |= {digest: shard_records[row] for digest, row in row_by_digest.items()}
    missing_indices = list(
        {digest: index for index, digest in digests.items() if digest not in record_by_digest}.values()
    )
    if missing_indices:
        progress.log_message(
            f"{title}: {len(missing_indices):,} new, {len(digests) - len(missing_indices):,} cached."
        )
    with progress.ProgressBar(title, len(missing_indices)) as bar:
        for indices in batched(missing_indices, _SHARD_SIZE, strict=False):
            new_records: dict[int, np.ndarray] = {}
            for chunk in batched(indices, chunk_size, strict=False):
                new_records |= compute(list(chunk))
                bar.update_progress(len(chunk))
            if new_records:
                shard_digests = [digests[index] for index in new_records]
                shard = _write_shard(namespace, shard_digests, np.array([*new_records.values()], dtype))
                record_by_digest |= zip(shard_digests, shard, strict=True)
    return {
        index: record_by_digest[digest] for index, digest in digests.items() if digest in record_by_digest
    }


def _write_shard(namespace: str, digests: Sequence[bytes], records: np.ndarray) -> np.ndarray:
    """Cache the (num_images,) `records` and return them, memory-mapped unless the cache has no space."""
    index_key = compute_cache_key(namespace, [digest.hex() for digest in digests])
    raw_bytes = records.view(np.uint8).reshape(len(records), -1)
    description = f"{len(records)} images, for labelling"
    shard = get_or_create_array(
        get_array_key(index_key), raw_bytes.shape, np.uint8, lambda _: [raw_bytes], description
    )
    if not shard:
        return records
    write_index(namespace, index_key, digests)
    return np.asarray(shard[0]).view(records.dtype)[:, 0]


def _describe_index(namespace: str) -> str:
    return f"index of images by content, {namespace}"
