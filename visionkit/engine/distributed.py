"""Distributed training (DDP) under `torchrun`. With one process, every method is a no-op."""

import atexit
import gc
import importlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn

from visionkit.errors import TrainingError, VisionkitError
from visionkit.runs.resume import find_differences

# A long timeout, because another rank may be building its cache or the report. Crashes are detected at once.
_PROCESS_GROUP_TIMEOUT = timedelta(hours=1)


class DistributedContext:
    """The process group of a run. Every process iterates over the same batches and computes one shard."""

    def __init__(self, device: torch.device) -> None:
        is_distributed = int(os.environ.get("WORLD_SIZE", "1")) > 1
        if is_distributed and device.type == "cuda":  # NCCL sends objects through the current GPU
            torch.cuda.set_device(device)
        if is_distributed and not distributed.is_initialized():
            # Import before the process group exists, or the module's default arguments keep it alive.
            importlib.import_module("torch.distributed.nn")
            use_nccl = device.type == "cuda" and distributed.is_nccl_available()
            distributed.init_process_group("nccl" if use_nccl else "gloo", timeout=_PROCESS_GROUP_TIMEOUT)
            atexit.register(_destroy_process_group)
        is_initialized = distributed.is_available() and distributed.is_initialized()
        self.count = distributed.get_world_size() if is_initialized else 1
        self.rank = distributed.get_rank() if is_initialized else 0
        self.writes = self.rank == 0

    def get_shard(self, batch_size: int) -> slice:
        """Return this rank's slice of a batch. A rank with no rows gets row 0, to run the collective ops."""
        return slice(self.rank, None, self.count) if self.rank < batch_size else slice(1)

    def gather_logits(self, local_logits: Tensor, batch_size: int) -> Tensor:
        """Gather (shard_size, num_classes) logits into (batch_size, num_classes), with local gradients.

        Every process then computes the loss of the full batch, so the gradient equals the single-process
        gradient regardless of the loss's reduction.
        """
        if self.count == 1:
            return local_logits
        shard_indices = torch.arange(batch_size, device=local_logits.device)[self.rank :: self.count]
        local_logits = local_logits[: len(shard_indices)]
        logits = local_logits.new_zeros(batch_size, *local_logits.shape[1:])
        logits = logits.index_copy(0, shard_indices, local_logits.detach())
        distributed.all_reduce(logits)
        return logits.index_copy(0, shard_indices, local_logits)

    def wrap_network(
        self, network: nn.Module, device: torch.device, *, uses_all_parameters: bool = False
    ) -> nn.Module:
        """Wrap `network` in DDP. `uses_all_parameters` means that no trainable parameter is ever unused."""
        if self.count == 1:
            return network
        device_ids = [device] if device.type == "cuda" else None
        return nn.parallel.DistributedDataParallel(
            network, device_ids=device_ids, find_unused_parameters=not uses_all_parameters
        )

    def broadcast_weights(self, model: nn.Module) -> None:
        """Broadcast the weights and batch norm statistics from rank 0."""
        if self.count > 1:
            for tensor in model.state_dict().values():
                contiguous_tensor = tensor.contiguous()
                distributed.broadcast(contiguous_tensor, 0)
                tensor.copy_(contiguous_tensor)

    def gather_objects[T](self, value: T) -> list[T]:
        """Return the picklable `value` of every rank, in rank order."""
        values = [value] * self.count
        if self.count > 1:
            with self.translate_errors():
                distributed.all_gather_object(values, value)
        return values

    def require_equal_settings(self, settings: Mapping[str, Any]) -> None:
        """Raise if `settings` differ between ranks, which could pair images with another rank's labels."""
        if self.count == 1:
            return
        settings_by_rank = self.gather_objects(settings)
        for rank, rank_settings in enumerate(settings_by_rank):
            if keys := [key for key, *_ in find_differences(settings_by_rank[0], rank_settings)]:
                raise TrainingError(
                    f"Processes 0 and {rank} differ in: {', '.join(keys)}. Use the same data and settings in "
                    "every process, and seed any random data preparation."
                )

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert the communication error caused by a crashed process to a `TrainingError`."""
        try:
            yield
        except RuntimeError as error:
            if self.count > 1 and (isinstance(error, distributed.DistError) or "gloo" in str(error)):
                raise TrainingError(
                    f"Another process has exited or is unreachable from rank {self.rank} of {self.count}. "
                    "The last checkpoint is intact: restart with --resume (resume=True in Python)."
                ) from error
            raise

    def run_on_rank_zero[T](self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, and broadcast its result or its `VisionkitError` to all ranks."""
        if self.count == 1:
            return action()
        result: list[T | VisionkitError | None] = [None]
        if self.writes:
            try:
                result[0] = action()
            except VisionkitError as error:
                result[0] = error
        distributed.broadcast_object_list(result, 0)
        if isinstance(result[0], VisionkitError):
            raise result[0]
        return result[0]  # type: ignore[return-value]


def _destroy_process_group() -> None:
    if distributed.is_initialized():
        # DDP wrappers in reference cycles keep the group's threads alive, and a thread that still holds a
        # tensor at interpreter shutdown aborts the process.
        gc.collect()
        distributed.destroy_process_group()
