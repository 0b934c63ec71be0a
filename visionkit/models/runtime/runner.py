"""Batch inference with PyTorch, for evaluation, prediction and feature extraction."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from visionkit.images import Preprocessing
from visionkit.models.runtime.batching import (
    Normalizer,
    compute_inference_batch_size,
    select_memory_format,
    to_memory_format,
)
from visionkit.models.runtime.micro_batching import MicroBatcher


@dataclass
class InferenceRunner:
    """An executor of `network` in eval mode, without gradients or TF32, that micro-batches on OOM.

    Attributes:
        network: Already on `device`. It returns a tensor or a tuple of tensors.
        preprocessing: How uint8 pixels are normalized. None if the inputs are not images.
        memory_format: The memory format that inputs are converted to. By default, images stay channels-last
            unless that is slower for `network`.
    """

    network: nn.Module
    device: torch.device
    preprocessing: Preprocessing | None = None
    memory_format: torch.memory_format = torch.preserve_format
    micro_batcher: MicroBatcher = field(default_factory=MicroBatcher)

    def __post_init__(self) -> None:
        self.network.eval()
        is_contiguous = select_memory_format(self.network, self.device) is torch.contiguous_format
        if self.preprocessing and is_contiguous and self.memory_format is torch.preserve_format:
            self.memory_format = torch.contiguous_format

    @torch.no_grad()
    def run_batch(self, batch: np.ndarray | Tensor) -> list[Tensor]:
        """Return each (batch_size, ...) output on the device. A tensor `batch` skips `prepare_inputs`."""
        if not isinstance(batch, Tensor):
            batch = prepare_inputs(batch, self.preprocessing, self.device)
        micro_batch_outputs = self.micro_batcher.map_batch(
            self.network, to_memory_format(batch, self.memory_format)
        )
        outputs = (
            zip(*micro_batch_outputs, strict=True)
            if isinstance(micro_batch_outputs[0], tuple)
            else [micro_batch_outputs]
        )
        return [chunks[0] if len(chunks) == 1 else torch.cat(chunks) for chunks in outputs]


def prepare_inputs(batch: np.ndarray, preprocessing: Preprocessing | None, device: torch.device) -> Tensor:
    """Return float32 inputs on `device`: pixels (N, H, W, C) normalized to (N, C, H, W), or floats as is."""
    values = torch.from_numpy(np.require(batch, requirements="W"))
    if values.is_floating_point() or preprocessing is None:
        return values.float().to(device)
    return Normalizer(preprocessing, device)(values)


def get_batch_size(preprocessing: Preprocessing | None, device: torch.device) -> int:
    """Return the inference batch size. Without `preprocessing`, an image size of 112 is assumed."""
    return compute_inference_batch_size(preprocessing.side if preprocessing else 112, device)
