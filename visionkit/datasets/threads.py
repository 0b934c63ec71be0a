"""Multi-threaded and chunked iteration over image indices."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from visionkit.utils import progress

CHUNK_SIZE = 128


def map_in_threads[T](
    function: Callable[[int], T], indices: Sequence[int] | np.ndarray, *, is_gil_bound: bool = False
) -> list[T]:
    """Apply `function` to each of the (N,) `indices` in threads (processes need a `__main__` guard).

    With `is_gil_bound`, run serially, because GIL contention would double the run time.
    """
    worker_count = min(torch.get_num_threads(), 16, len(indices))
    if is_gil_bound or worker_count <= 1:
        return [function(int(index)) for index in indices]
    with ThreadPoolExecutor(worker_count) as pool:
        shards = np.array_split(indices, 4 * worker_count)
        results = pool.map(lambda shard: [function(int(index)) for index in shard], shards)
        return [result for shard_results in results for result in shard_results]


def iterate_index_chunks(title: str, count: int, chunk_size: int = CHUNK_SIZE) -> Iterator[np.ndarray]:
    """Yield `range(count)` in chunks of shape (<= chunk_size,), updating a progress bar after each."""
    with progress.ProgressBar(title, count) as bar:
        for start in range(0, count, chunk_size):
            yield (chunk := np.arange(start, min(start + chunk_size, count)))
            bar.update_progress(len(chunk))
