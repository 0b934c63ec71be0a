"""Micro-batching, which splits batches that do not fit in device memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from visionkit.models.runtime.devices import is_out_of_memory, raise_if_device_error
from visionkit.models.runtime.mps import use_mps_fallbacks
from visionkit.models.runtime.precision import disable_tf32
from visionkit.utils.resources import get_memory_limit

# Memory reserved for the interpreter, libraries and input batches, excluded from the activation budget.
_RESERVED_BYTES = 1280 * 2**20
# A training step's peak memory is twice its saved activations, due to the backward pass and fragmentation.
_ACTIVATION_MEMORY_FRACTION = 0.5
# An upper bound, for common networks, on the ratio of stored activation bytes to input bytes.
_MAX_ACTIVATION_RATIO = 2000


@dataclass
class MicroBatcher:
    """A batch splitter that adapts to out-of-memory errors. `max_size` is None until one occurs."""

    max_size: int | None = None

    def split_batch(self, batch: Tensor) -> Sequence[Tensor]:
        """Split `batch` (batch_size, ...) into nearly equal micro-batches, which avoids a small remainder."""
        if self.max_size is None or len(batch) <= self.max_size:
            return [batch]
        return batch.tensor_split(math.ceil(len(batch) / self.max_size))

    def retry_on_oom[T](self, function: Callable[[], T], batch_size: int) -> T:
        """Call `function`, halving `max_size` from `batch_size` after each out-of-memory error."""
        while True:
            try:
                return function()
            except (RuntimeError, MemoryError) as error:
                batch_size = min(batch_size, self.max_size or batch_size)
                if batch_size == 1 or not is_out_of_memory(error):
                    raise_if_device_error(error)
                    raise
            # The traceback releases the failed call's tensors only after the `except` block.
            self.max_size = math.ceil(batch_size / 2)

    def map_batch[T](self, function: Callable[[Tensor], T], batch: Tensor) -> list[T]:
        with use_mps_fallbacks(batch.device), disable_tf32():
            return self.retry_on_oom(lambda: [*map(function, self.split_batch(batch))], len(batch))


def estimate_micro_batch_size(network: nn.Module, sample: Tensor, batch_size: int) -> int | None:
    """Return the maximum training micro-batch size, or None if `batch_size` fits or OOM is recoverable.

    CUDA raises an out-of-memory error, whereas the CPU and MPS swap or have the process killed.
    The estimate uses the process's memory limit instead of the free memory, so that runs are reproducible.
    `sample` is an example input of shape (num_samples, ...).
    """
    budget_bytes = _get_activation_budget(network)
    max_activation_bytes = sample[0].nbytes * batch_size * _MAX_ACTIVATION_RATIO
    if sample.device.type not in ("cpu", "mps") or max_activation_bytes < budget_bytes:
        return None
    dense_weights = (weight for weight in network.parameters() if not weight.is_sparse)
    weight_pointers = {weight.untyped_storage().data_ptr() for weight in dense_weights}
    storages: dict[int, torch.UntypedStorage] = {}

    def record_storage(tensor: Tensor) -> None:
        storage = tensor.untyped_storage() if tensor.layout == torch.strided else None
        if storage is not None and storage.data_ptr() not in weight_pointers:
            storages[storage.data_ptr()] = storage

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(record_storage, lambda _: sample):
        network(sample.clone())  # cloned because a view would count its entire base storage
    bytes_per_image = sum(storage.nbytes() for storage in storages.values()) / len(sample)
    return (
        None if bytes_per_image * batch_size <= budget_bytes else max(1, int(budget_bytes / bytes_per_image))
    )


def _get_activation_budget(network: nn.Module) -> float:
    """Return the bytes that a training step may store for its backward pass."""
    # A trainable parameter needs 4 tensors: the weight, its gradient and two optimizer moments.
    parameter_bytes = sum(
        weight.numel() * weight.element_size() * (4 if weight.requires_grad else 1)
        for weight in network.parameters()
    )
    limit_bytes = get_memory_limit()
    # The lower bound avoids splitting small batches when `limit_bytes` is below `_RESERVED_BYTES`.
    return max(limit_bytes - _RESERVED_BYTES - parameter_bytes, limit_bytes / 8) * _ACTIVATION_MEMORY_FRACTION
