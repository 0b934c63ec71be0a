"""The least-squares problems of pruning: which input channels a layer loses, and its refitted weights."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from visionkit.models.layers import use_eval_mode

PrunableLayer = nn.Conv2d | nn.Linear
_PATCHES_PER_IMAGE = 64
_DAMPING_FACTOR = 0.01


def compute_input_moments(
    model: nn.Module, layers: list[PrunableLayer], batches: Iterable[Tensor]
) -> dict[PrunableLayer, Tensor]:
    """Return the Gram matrix (patch_size, patch_size) of sampled input patches for each of `layers`."""
    moments = {layer: layer.weight.new_zeros(2 * [layer.weight[0].numel()]) for layer in layers}
    generator = torch.Generator().manual_seed(0)

    def accumulate_moment(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        # Unfold one image at a time, because the patches of a batch can require gigabytes.
        patch_count = _unfold_patches(layer, inputs[0][:1]).shape[1]
        indices = torch.randperm(patch_count, generator=generator)[:_PATCHES_PER_IMAGE]
        patches = torch.cat([_unfold_patches(layer, image)[0, indices] for image in inputs[0].split(1)])
        moments[layer].addmm_(patches.T, patches)

    with contextlib.ExitStack() as hooks, use_eval_mode(model):
        for layer in moments:
            hooks.enter_context(layer.register_forward_pre_hook(accumulate_moment))
        for batch in batches:
            model(batch)
    return {layer: moment.cpu() for layer, moment in moments.items()}


def _unfold_patches(layer: PrunableLayer, inputs: Tensor) -> Tensor:
    """Return the input patches of `layer`, shape (batch_size, num_patches, channels * kernel_area)."""
    if isinstance(layer, nn.Linear):
        return inputs.reshape(len(inputs), -1, layer.in_features)
    pad_y, pad_x = (
        dilation * (size - 1) // 2 for dilation, size in zip(layer.dilation, layer.kernel_size, strict=True)
    )
    return functional.unfold(inputs, layer.kernel_size, layer.dilation, (pad_y, pad_x), layer.stride).mT


def _add_damping(moment: Tensor) -> Tensor:
    return moment + torch.eye(len(moment)) * (_DAMPING_FACTOR * moment.diagonal().mean() + 1e-12)


def select_channels_to_prune(
    consumers: dict[PrunableLayer, int], width: int, moments: dict[PrunableLayer, Tensor], prune_count: int
) -> list[int]:
    """Greedily select `prune_count` channels whose removal adds the least error (Optimal Brain Surgeon).

    `consumers` has each layer's offset of the `width` channels. Each of `moments` is a square Gram matrix.
    """
    *_, (consumer, start) = consumers.items()  # earlier consumers may be gating layers
    kernel_area = consumer.weight[0, 0].numel()
    stop = start + width
    center_slice = slice(start * kernel_area + kernel_area // 2, stop * kernel_area, kernel_area)
    inverse_moment = torch.linalg.inv(_add_damping(moments[consumer][center_slice, center_slice].double()))
    weights = consumer.weight[:, start:stop].cpu().double().transpose(0, 1).reshape(width, -1)
    gram_matrix = weights @ weights.T
    # Each removal subtracts s s' from `inverse_moment` and s t' + t s' from `gram_matrix`. A step needs only
    # their diagonals and one row, so the updates are stored as factors, as in pivoted Cholesky.
    s, t = inverse_moment.new_zeros(2, prune_count, width)
    inverse_diagonal = inverse_moment.diagonal().clone()
    gram_diagonal = gram_matrix.diagonal().clone()
    pruned_channels: list[int] = []
    for step in range(prune_count):
        saliency = gram_diagonal / inverse_diagonal
        saliency[pruned_channels] = torch.inf
        pruned_channels.append(channel := int(saliency.argmin()))
        inverse_row = inverse_moment[channel] - s[:step, channel] @ s[:step]
        gram_row = gram_matrix[channel] - s[:step, channel] @ t[:step] - t[:step, channel] @ s[:step]
        pivot = inverse_row[channel]
        s[step] = inverse_row / pivot.sqrt()
        t[step] = (gram_row - inverse_row * gram_row[channel] / (2 * pivot)) / pivot.sqrt()
        inverse_diagonal -= s[step] ** 2
        gram_diagonal -= 2 * s[step] * t[step]
    return sorted(pruned_channels)


def refit_weights(consumer: PrunableLayer, moment: Tensor, pruned_channels: list[int]) -> None:
    """Zero the weights of `pruned_channels`; refit the others using `moment` (patch_size, patch_size)."""
    is_pruned = torch.zeros(consumer.weight.shape[1:], dtype=torch.bool)
    is_pruned[pruned_channels] = True
    is_pruned = is_pruned.flatten()
    weights = consumer.weight.cpu().flatten(1).clone()
    residual = moment[~is_pruned][:, is_pruned] @ weights[:, is_pruned].T
    weights[:, ~is_pruned] += torch.linalg.solve(_add_damping(moment[~is_pruned][:, ~is_pruned]), residual).T
    weights[:, is_pruned] = 0
    consumer.weight.copy_(weights.view(consumer.weight.shape))
