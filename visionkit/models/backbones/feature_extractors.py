"""Extractors of global and per-patch features from several depths of a pretrained network."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from visionkit.models.layers import cast_like_weights
from visionkit.models.runtime.batching import has_cpu_bfloat16

_MAX_GRID_SIZE = 14
_EXTREMA_STAGE_COUNT = 5


class TransformerFeatureExtractor(nn.Module):
    """An extractor of the tokens after 50%, 75% and 100% of a vision transformer's blocks.

    Args:
        network: The transformer as an `nn.Sequential`, built for `grid_shape`.
        grid_shape: The number of patch rows and columns.
        patch_size: The patch size in pixels. Images are resized to match `grid_shape`.
        output_depths: The depths to output, in twelfths of the network. Later blocks are removed.

    Attributes:
        feature_slices: The slices of the global features that each get a separate linear probe.
    """

    def __init__(
        self,
        network: Any,
        grid_shape: tuple[int, int],
        patch_size: int,
        output_depths: Sequence[int] = (6, 9, 12),
    ) -> None:
        super().__init__()
        self.embedding = network.embedding
        self._output_depths = [len(network.blocks) * twelfths // 12 for twelfths in output_depths]
        self.blocks = network.blocks[: max(self._output_depths)]
        self.grid_shape = grid_shape
        self._input_size = (grid_shape[0] * patch_size, grid_shape[1] * patch_size)
        width = self.embedding.transformer.embed_dim
        self.patch_width = len(self._output_depths) * width
        self.global_width = 6 * width
        # One slice for all global features, and one for the last block's class token.
        self.feature_slices = [slice(0, 6 * width), slice(2 * width, 3 * width)]

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return class tokens (batch_size, width) and patch tokens (batch_size, num_patches, width)."""
        if images.shape[2:] != self._input_size:
            images = functional.interpolate(images, self._input_size, mode="bilinear")
        tokens = self.embedding(cast_like_weights(images, self))
        outputs = []
        for depth, block in enumerate(self.blocks, 1):
            tokens = block(tokens)
            if depth in self._output_depths:
                outputs.append(functional.layer_norm(tokens, tokens.shape[-1:]))
        features = torch.cat(outputs, dim=2)
        return features[:, 0], features[:, -math.prod(self.grid_shape) :]

    @property
    def prunable_modules(self) -> list[nn.Module]:
        return [block.mlp for block in self.blocks]

    def optimize_for_inference(self, reduced_precision: bool) -> None:
        """Rewrite the layers in place for speed on the CPU. They cannot be trained or saved afterwards."""
        if next(self.parameters()).device.type != "cpu":
            return
        for block in self.blocks:  # fold each LayerScale into the preceding linear layer
            for layer, name in ((block.attn.proj, "ls1"), (block.mlp.fc2, "ls2")):
                scale = getattr(block, name).gamma
                layer.weight.mul_(scale[:, None])
                layer.bias.mul_(scale)
                setattr(block, name, nn.Identity())
        # int8 is no substitute for bfloat16: its error is five times as large, and biases the fitted head.
        if reduced_precision and has_cpu_bfloat16():
            self.to(torch.bfloat16)
            for block in self.blocks:
                block.attn.fused_attn = False  # unfused attention is faster for few tokens


class ConvFeatureExtractor(nn.Module):
    """A MobileNetV3 feature extractor. The compute cost is linear in the pixel count.

    The global features include each channel's spatial extrema, for sensitivity to very small objects.
    """

    def __init__(self, network: Any, height: int, width: int) -> None:
        super().__init__()
        self.network = network
        row_count, column_count = math.ceil(height / 16), math.ceil(width / 16)
        self._pool_size = math.ceil(math.sqrt(row_count * column_count) / _MAX_GRID_SIZE)
        self.grid_shape = (math.ceil(row_count / self._pool_size), math.ceil(column_count / self._pool_size))
        channel_counts = [getattr(stage[-1], "bn3", stage[-1].bn1).num_features for stage in network.blocks]
        self.patch_width = channel_counts[4] + channel_counts[5]
        extrema_widths = [2 * count for count in channel_counts[:_EXTREMA_STAGE_COUNT]]
        offsets = np.cumsum([0, network.conv_head.out_channels, *extrema_widths]).tolist()
        self.global_width = offsets[-1] + self.patch_width
        # Fit a separate linear probe to each early stage's extrema, which a joint probe would underweight.
        stage_slices = itertools.starmap(slice, itertools.pairwise(offsets[:5]))
        self.feature_slices = [*stage_slices, slice(offsets[1], self.global_width)]

    @property
    def prunable_modules(self) -> list[nn.Module]:
        return [block for stage in self.network.blocks for block in stage if hasattr(block, "conv_pwl")]

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return global features (batch_size, num_features) and patches (batch_size, num_patches, width)."""
        network = self.network
        extrema = []
        outputs: list[Tensor] = []
        activations = network.bn1(network.conv_stem(images))
        for index, stage in enumerate(network.blocks):
            activations = stage(activations)
            if index < _EXTREMA_STAGE_COUNT:
                extrema += [activations.amax((2, 3)), activations.amin((2, 3))]
            if index in (4, 5):
                outputs.append(
                    functional.interpolate(activations, outputs[0].shape[2:]) if outputs else activations
                )
        for layer in [*network.children()][3:]:
            activations = layer(activations)
        pooled_maps = [functional.max_pool2d(output, self._pool_size, ceil_mode=True) for output in outputs]
        stage_tokens = [pooled_map.flatten(2).mT for pooled_map in pooled_maps]
        patches = [functional.layer_norm(tokens, tokens.shape[-1:]) for tokens in stage_tokens]
        return torch.cat([activations, *extrema], dim=1), torch.cat(patches, dim=2)
