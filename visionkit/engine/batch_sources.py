"""Batch sources backed by an array or by a user's DataLoader."""

import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler

from visionkit.augmentations import ImageAugmentation
from visionkit.datasets.threads import map_in_threads
from visionkit.engine.seeding import derive_seed, seed_globals
from visionkit.errors import DataError, OptionError
from visionkit.models.runtime.batching import to_device
from visionkit.tasks import ClassificationTask, Task

ShardSelector = Callable[[int], slice]
# The minimum sample size for norm statistics: about the window of batch norm's EMA at a batch size of 32.
_MIN_STATISTICS_IMAGES = 512
# The fraction of batches sampled for norm statistics. It lowers variance and costs about 1% of an epoch.
_STATISTICS_FRACTION = 0.04


class Batch(NamedTuple):
    """A batch of tensors on the device.

    Attributes:
        inputs: The shard of the batch that this process requested, of shape (shard_size, ...).
        labels: The targets of the full batch, of shape (batch_size,) or (batch_size, num_classes).
        indices: The (batch_size,) dataset indices of `labels`, or None for a user's DataLoader.
    """

    inputs: Tensor
    labels: Tensor
    indices: Tensor | None = None


class TorchDatasetReader:
    """A reader for the inputs of a torch dataset. The dataset's transforms run on every read."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def read_inputs(self, indices: np.ndarray, seeds: Iterable[int]) -> Tensor:
        inputs = []
        for index, seed in zip(indices.tolist(), seeds, strict=True):
            seed_globals(seed)
            inputs.append(self.dataset[index][0])
        return torch.stack(inputs).float()


@dataclass
class ArrayBatchSource:
    """A batch source that indexes the rows of an array.

    Attributes:
        array: Pixels, cached features, tensors or a `TorchDatasetReader`, with one row per dataset image.
        indices: The (num_samples,) indices of the rows that belong to this split.
        labels: A label for every row of `array`, in the format of `task`.
        to_input: Moves rows to the device and converts them to model inputs.
        augmentations: Per-image augmentations, each with its class indices, or None for all classes.
        dataset_indices: The dataset index of each row of `array`, if `array` is a subset of a dataset.
    """

    array: Any
    indices: np.ndarray
    labels: np.ndarray
    task: Task
    to_input: Callable[[Tensor], Tensor]
    device: torch.device
    batch_size: int
    shuffle: bool = False
    oversample: bool = False
    passes: int = 1
    augmentations: Sequence[tuple[ImageAugmentation, list[int] | None]] = field(default_factory=list)
    dataset_indices: np.ndarray | None = None

    def __len__(self) -> int:
        return math.ceil(len(self.indices) * self.passes / self.batch_size)

    def get_example_input(self) -> Tensor:
        return self.to_input(self._read_rows(np.resize(self.indices, 2), 0, range(2), augment=False))

    def iterate_batches(self, seed: int, start: int, get_shard: ShardSelector) -> Iterator[Batch]:
        epoch_indices = self._draw_epoch_indices(np.random.default_rng(seed))
        targets = self.task.to_targets(self.labels[epoch_indices])
        labels = torch.from_numpy(targets).to(self.device)
        dataset_indices = (
            epoch_indices if self.dataset_indices is None else self.dataset_indices[epoch_indices]
        )
        indices = torch.tensor(dataset_indices, device=self.device)

        def read_batch(batch_index: int) -> tuple[Tensor, slice]:
            offset = batch_index * self.batch_size
            span = slice(offset, min(offset + self.batch_size, len(epoch_indices)))
            shard = get_shard(span.stop - span.start)
            positions = range(span.start, span.stop)[shard]
            return self._read_rows(epoch_indices[span][shard], seed, positions, augment=True), span

        # Prefetching gives no speedup on a CPU, where the model uses every core. A user's transforms use
        # the global RNGs, so a prefetch thread would race with the training step.
        uses_global_rng = isinstance(self.array, TorchDatasetReader) or any(
            augmentation.draws_globally for augmentation, _ in self.augmentations
        )
        # A prefetch thread would index `array` on the device, and MPS crashes on concurrent access.
        is_on_device = isinstance(self.array, Tensor) and not self.array.is_cpu
        can_prefetch = self.device.type != "cpu" and not (uses_global_rng or is_on_device)
        steps = range(start, len(self))
        for rows, span in _prefetch_batches(read_batch, steps) if can_prefetch else map(read_batch, steps):
            yield Batch(self.to_input(rows), labels[span], indices[span])

    def sample_inputs(self, seed: int) -> Generator[Tensor]:
        """Yield unaugmented (batch_size, ...) inputs, sampled as in training, for norm statistics."""
        yield from _take_inputs(replace(self, augmentations=[], passes=1), seed, _STATISTICS_FRACTION)

    def _read_rows(self, indices: np.ndarray, seed: int, positions: range, *, augment: bool) -> Tensor:
        if isinstance(self.array, TorchDatasetReader):
            return self.array.read_inputs(indices, (derive_seed(seed, position) for position in positions))
        rows = self.array[indices]
        if augment and self.augmentations:
            augment_row = functools.partial(self._augment_image, rows, self.labels[indices], seed, positions)
            rows = np.stack(map_in_threads(augment_row, range(len(rows))))
        return torch.as_tensor(rows)

    def _draw_epoch_indices(self, rng: np.random.Generator) -> np.ndarray:
        if self.oversample:
            strata = self.task.compute_strata(self.labels[self.indices])
            weights = 1 / np.bincount(strata)[strata]
            return rng.choice(self.indices, len(self.indices) * self.passes, p=weights / weights.sum())
        if self.shuffle:
            return np.concatenate([rng.permutation(self.indices) for _ in range(self.passes)])
        return self.indices

    def _augment_image(
        self, rows: np.ndarray, labels: np.ndarray, seed: int, positions: range, row_index: int
    ) -> np.ndarray:
        rng = np.random.default_rng((seed, positions[row_index]))
        image = rows[row_index]
        image_classes = set(self.task.find_present_labels(labels[row_index : row_index + 1])[1].tolist())
        for augmentation, target_classes in self.augmentations:
            if target_classes is None or image_classes.intersection(target_classes):
                image = augmentation(image, rng)
        if image.shape != rows.shape[1:] or image.dtype != np.uint8:
            raise OptionError(
                f"An augmentation must return uint8 {rows.shape[1:]}; got {image.dtype} {image.shape}."
            )
        return image


class LoaderBatchSource:
    """A batch source that wraps a user's DataLoader of `(inputs, labels)` without modifying it."""

    def __init__(
        self, loader: DataLoader[Any], device: torch.device, has_labels: bool = True, task: Task | None = None
    ) -> None:
        if isinstance(loader.sampler, DistributedSampler):
            raise OptionError(
                "Remove the DistributedSampler from `sampler`: the Engine shards batches across processes."
            )
        try:
            is_empty = not len(loader)
        except TypeError:
            message = "The DataLoader's `dataset` must define __len__ for schedules and resume"
            raise DataError(f"{message}; got a {type(loader.dataset).__name__}.") from None
        if is_empty:
            raise DataError(
                f"The DataLoader has no batches; got batch_size={loader.batch_size} and "
                f"drop_last={loader.drop_last}. Check `drop_last` and `batch_size`."
            )
        self.loader = loader
        self.device = device
        self.batch_size = loader.batch_size
        self._has_labels = has_labels
        self._task = task
        generators = (loader.generator, getattr(loader.sampler, "generator", None))
        self._generators = [generator for generator in generators if generator is not None]

    def __len__(self) -> int:
        return len(self.loader)

    def get_generator_states(self) -> list[Tensor]:
        """Return the (num_bytes,) states of the loader's generators, which persist across epochs."""
        return [generator.get_state() for generator in self._generators]

    def restore_generators(self, states: list[Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=False):
            generator.set_state(state)

    def get_example_input(self) -> Tensor:
        return self.peek_first_batch().inputs

    def peek_first_batch(self) -> Batch:
        generator_states = self.get_generator_states()
        batch = next(self.iterate_batches(0, 0, lambda size: slice(2)))
        self.restore_generators(generator_states)
        return batch

    def sample_inputs(self, seed: int) -> Generator[Tensor]:
        """Yield (batch_size, ...) inputs for norm statistics: every batch if the loader is not shuffled."""
        is_ordered = isinstance(self.loader.sampler, SequentialSampler)
        generator_states = self.get_generator_states()
        try:
            yield from _take_inputs(self, seed, 1.0 if is_ordered else _STATISTICS_FRACTION)
        finally:
            self.restore_generators(generator_states)

    def read_targets(self, max_batch_count: int | None = None) -> np.ndarray:
        """Return the (num_samples, ...) targets of the first `max_batch_count` batches (all if None)."""
        generator_states = self.get_generator_states()
        batches = self.iterate_batches(0, 0, lambda size: slice(0))
        targets = [batch.labels for batch in itertools.islice(batches, max_batch_count)]
        self.restore_generators(generator_states)
        return torch.cat(targets).cpu().numpy()

    def iterate_batches(self, seed: int, start: int, get_shard: ShardSelector) -> Iterator[Batch]:
        seed_globals(seed)
        loader_iterator = iter(self.loader)
        for batch_index in itertools.count():
            seed_globals(derive_seed(seed, batch_index))
            if (item := next(loader_iterator, None)) is None:
                return
            if batch_index >= start:
                inputs, labels = _unpack_batch(
                    item if self._has_labels else _add_dummy_labels(item), self._task
                )
                shard = inputs[get_shard(len(labels))]
                yield Batch(to_device(shard, self.device), to_device(labels, self.device))


BatchSource = ArrayBatchSource | LoaderBatchSource


def _take_inputs(source: BatchSource, seed: int, fraction: float) -> Iterator[Tensor]:
    """Yield (batch_size, ...) inputs until `fraction` of `source` and `_MIN_STATISTICS_IMAGES` are read."""
    image_count = 0
    batches = source.iterate_batches(seed, 0, lambda size: slice(None))
    for batch_count, (inputs, _, _) in enumerate(batches, 1):
        yield inputs
        image_count += len(inputs)
        if image_count >= _MIN_STATISTICS_IMAGES and batch_count >= fraction * len(source):
            return


def _unpack_batch(item: Any, task: Task | None) -> tuple[Tensor, Tensor]:
    if isinstance(item, Mapping | Tensor) or len(item) < 2 or not all(map(torch.is_tensor, item[:2])):
        raise DataError(f"A DataLoader must yield (inputs, labels) tensor pairs; got {type(item).__name__}.")
    inputs = item[0].float() if item[0].dtype == torch.float64 else item[0]  # NumPy defaults to float64
    if task and not isinstance(task, ClassificationTask):
        _, values = task.encode_labels(item[1].tolist(), None)
        return inputs, torch.from_numpy(task.to_targets(values))
    labels = item[1].squeeze(1) if item[1].ndim == 2 else item[1]
    return inputs, labels.long() if labels.ndim == 1 else labels.float().masked_fill(labels < 0, torch.nan)


def _add_dummy_labels(raw_batch: Any) -> tuple[Any, Tensor]:
    inputs = raw_batch[0] if isinstance(raw_batch, tuple | list) else raw_batch
    return inputs, torch.zeros(len(inputs))


def _prefetch_batches[T](read_batch: Callable[[int], T], batch_indices: Iterable[int]) -> Iterator[T]:
    with ThreadPoolExecutor(1) as pool:
        pending_future = None
        for batch_index in batch_indices:
            previous_future = pending_future
            pending_future = pool.submit(read_batch, batch_index)
            if previous_future is not None:
                yield previous_future.result()
        if pending_future is not None:
            yield pending_future.result()
