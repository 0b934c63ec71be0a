"""Input normalization, memory formats and batch sizes for running a model."""

import torch
from torch import Tensor, nn

from visionkit.images import Preprocessing


def compute_inference_batch_size(image_size: int, device: torch.device) -> int:
    """Return the batch size: small on a CPU, so that activations fit its cache, and large on a GPU.

    Below 16 images, single-threaded torch uses a slow kernel for pointwise convolutions.
    """
    batch_size_at_224 = 16 if device.type == "cpu" else 64
    return max(1, min(1024, batch_size_at_224 * 224**2 // image_size**2))


def select_memory_format(network: nn.Module, device: torch.device) -> torch.memory_format:
    """Return channels-last, unless it is slower for `network` on `device`.

    On MPS, `use_mps_fallbacks` would convert it before each layer. On CUDA, it sends grouped convolutions to
    cuDNN, which compiles a kernel for each of their shapes in every process.
    """
    is_slower = device.type == "mps" or (device.type == "cuda" and has_grouped_convolution(network))
    return torch.contiguous_format if is_slower else torch.channels_last


def has_grouped_convolution(network: nn.Module) -> bool:
    return any(isinstance(layer, nn.Conv2d) and layer.groups > 1 for layer in network.modules())


def to_memory_format(inputs: Tensor, memory_format: torch.memory_format) -> Tensor:
    if memory_format is torch.contiguous_format and inputs.shape[1] == 1:
        return inputs.reshape(-1).view(inputs.shape)  # one channel is contiguous in both memory formats
    if memory_format is torch.preserve_format:
        return inputs
    return inputs.contiguous(memory_format=memory_format)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Normalizer:
    """A converter of uint8 pixels (N, H, W, C) to normalized inputs (N, C, H, W) on the device."""

    def __init__(self, preprocessing: Preprocessing, device: torch.device) -> None:
        mean, std = preprocessing.statistics()
        width = preprocessing.shape[1]
        # Tile `_scale` and `_offset` to `width`, to vectorize over image rows instead of 3 channels.
        self._scale = torch.from_numpy(1 / (255 * std)).repeat(width, 1).to(device)
        self._offset = torch.from_numpy(-mean / std).repeat(width, 1).to(device)

    def __call__(self, pixels: Tensor) -> Tensor:
        values = to_device(pixels, self._scale.device).float()
        inputs = values.mul_(self._scale).add_(self._offset).permute(0, 3, 1, 2)  # a channels-last view
        return inputs.contiguous() if inputs.is_mps else inputs


def has_cpu_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions. Emulated bfloat16 is slower than float32."""
    return torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
