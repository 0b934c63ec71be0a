"""Structured pruning, which removes entire channels so that the model is smaller on any runtime.

Only a block's internal channels are pruned. Residual streams and output features retain their width, so the
head and the other layers remain valid. Layers that consume a pruned channel are refitted by least squares,
which reduces the error that the subsequent fine-tuning must correct.
"""

import contextlib
import copy
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from visionkit.errors import ModelError, VisionkitError, describe_missing_extra
from visionkit.models.classifier import Classifier
from visionkit.models.layers import attach_forward_hooks, use_eval_mode
from visionkit.models.lora import add_lora, get_lora_rank, merge_lora
from visionkit.models.pruning_solver import (
    PrunableLayer,
    compute_input_moments,
    refit_weights,
    select_channels_to_prune,
)
from visionkit.models.runtime.devices import raise_if_device_error
from visionkit.models.runtime.mps import use_mps_fallbacks
from visionkit.models.serialization import record_resized_layers

_MIN_KEEP_FRACTION = 0.1
# Round pruned widths to a multiple of this value, because SIMD kernels process channels in fixed blocks.
_CHANNEL_ALIGNMENT = 8
# Name prefixes of the autograd operations that couple a channel to other channels.
_NORMALIZATION_OPERATIONS = ("NativeLayerNorm", "NativeGroupNorm")
_COUPLING_OPERATIONS = ("AddBackward", "Split", "Unbind", "Bmm", "ScaledDot", *_NORMALIZATION_OPERATIONS)


@dataclass(frozen=True)
class _ChannelGroup:
    """Channels that must be pruned jointly in the layers that produce and consume them.

    `consumers` maps each layer, in execution order, to the offset of these channels in its input.
    """

    dependency_group: Any
    width: int
    producers: list[PrunableLayer]
    consumers: dict[PrunableLayer, int]

    def compute_pruned_width(self, fraction: float) -> int:
        alignment = _CHANNEL_ALIGNMENT if self.width >= 8 * _CHANNEL_ALIGNMENT else 1
        return min(self.width, max(alignment, round(self.width * fraction / alignment) * alignment))


def import_torch_pruning() -> Any:
    try:
        import torch_pruning
    except ImportError:
        raise VisionkitError(f"Pruning {describe_missing_extra('prune', 'torch-pruning')}") from None
    return torch_pruning


def count_operations(model: nn.Module, image: Tensor) -> int:
    """Count the multiply-adds of convolution and linear layers for `image` (1, channels, height, width)."""
    return sum(_count_layer_operations(model, image).values())


class Pruner:
    """A channel pruner. The constructor raises if `keep_fraction` is infeasible, before any training.

    Args:
        model: The model to prune, which may be frozen. It is not modified.
        image: An example input of shape (1, channels, height, width) on the model's device.
        keep_fraction: The maximum fraction of operations that remain.

    Attributes:
        model: The copy that `prune_channels` modifies.
    """

    def __init__(self, model: nn.Module, image: Tensor, keep_fraction: float) -> None:
        # Enable gradients, because torch-pruning traces the autograd graph, which omits frozen layers.
        self.model = copy.deepcopy(model).eval().requires_grad_(True)
        self._lora_rank = get_lora_rank(model)
        merge_lora(self.model)
        self._example_input = image
        operation_counts = _count_layer_operations(self.model, image)
        self._channel_groups = [
            group
            for module, inputs in _capture_prunable_inputs(self.model, image).items()
            for group in _find_channel_groups(module, inputs, list(operation_counts))
        ]
        if not self._channel_groups:
            raise _create_pruning_error("it has no prunable internal channels")
        self._target_widths = _plan_widths(self._channel_groups, operation_counts, keep_fraction)

    def prune_channels(self, batches: Iterable[Tensor]) -> nn.Module:
        """Return the pruned model, calibrated on training `batches` (batch_size, channels, height, width)."""
        model = self.model
        original_shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        consumers = [layer for group in self._channel_groups for layer in group.consumers]
        pruned_inputs: dict[PrunableLayer, list[int]] = {layer: [] for layer in consumers}
        moments = compute_input_moments(model, list(pruned_inputs), batches)
        with use_eval_mode(model):
            pruned_channels_by_group = [
                (group, select_channels_to_prune(group.consumers, group.width, moments, group.width - width))
                for group, width in zip(self._channel_groups, self._target_widths, strict=True)
            ]
            for group, pruned_channels in pruned_channels_by_group:
                for consumer, offset in group.consumers.items():
                    pruned_inputs[consumer] += [offset + channel for channel in pruned_channels]
            for consumer, channels in pruned_inputs.items():
                refit_weights(consumer, moments.pop(consumer), channels)
            expected_logits = model(self._example_input)
            try:
                for group, pruned_channels in pruned_channels_by_group:
                    if pruned_channels:
                        group.dependency_group.prune(pruned_channels)
                # `refit_weights` zeroed the weights of the pruned channels: the logits must be unchanged.
                torch.testing.assert_close(model(self._example_input), expected_logits, rtol=0.01, atol=0.01)
            except (AssertionError, RuntimeError, IndexError) as error:
                raise_if_device_error(error)
                raise _create_pruning_error("its forward pass is invalid with fewer channels") from error
        resized_keys = (
            name for name, tensor in model.state_dict().items() if tensor.shape != original_shapes[name]
        )
        record_resized_layers(model, [name.rpartition(".")[0] for name in resized_keys])
        add_lora(model, self._lora_rank)  # the model's options and its recovery training still use LoRA
        return model


def _create_pruning_error(reason: str) -> ModelError:
    return ModelError(f"This model cannot be pruned: {reason}. Train a smaller model, or export it as int8.")


def _count_layer_operations(model: nn.Module, image: Tensor) -> dict[nn.Module, int]:
    operation_counts: dict[nn.Module, int] = {}

    def record_operations(layer: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(layer, PrunableLayer):
            operation_counts[layer] = (
                operation_counts.get(layer, 0) + output.numel() * layer.weight[0].numel()
            )

    with use_eval_mode(model), attach_forward_hooks(model, record_operations):
        model(image)
    return operation_counts


def _capture_prunable_inputs(model: nn.Module, image: Tensor) -> dict[nn.Module, Tensor]:
    """Return the input of each of `prunable_modules` (default: `model`) for `image` (1, C, H, W)."""
    inputs: dict[nn.Module, Tensor] = {}

    def record_input(module: nn.Module, args: tuple[Tensor, ...]) -> None:
        inputs[module] = args[0].clone()

    with contextlib.ExitStack() as hooks, use_eval_mode(model):
        for module in getattr(model, "prunable_modules", [model]):
            hooks.enter_context(module.register_forward_pre_hook(record_input))
        model(image)
    return inputs


def _find_channel_groups(model: nn.Module, image: Tensor, layers: list[nn.Module]) -> list[_ChannelGroup]:
    """Return the channel groups of `model`, traced on `image` (1, ...). `layers` is in execution order."""
    torch_pruning = import_torch_pruning()
    head = model.head if isinstance(model, Classifier) else ()
    head_input_layer = next((layer for layer in head if isinstance(layer, nn.Linear)), None)
    groups = []
    try:
        with warnings.catch_warnings(action="ignore"), torch.enable_grad(), use_mps_fallbacks(image.device):
            graph = torch_pruning.DependencyGraph().build_dependency(model, example_inputs=image)
            for dependency_group in graph.get_all_groups():
                group = _build_channel_group(graph, dependency_group, layers)
                if group and head_input_layer not in group.consumers:
                    groups.append(group)
    except Exception as error:  # torch-pruning raises many exception types for unsupported layers
        raise_if_device_error(error)
        raise _create_pruning_error(f"torch-pruning cannot trace its layers ({str(error)[:200]})") from error
    return groups


def _build_channel_group(graph: Any, group: Any, layers: list[nn.Module]) -> _ChannelGroup | None:
    """Return the channels of a dependency `group`, or None if they are summed, split or normalized."""
    width = len(group[0].idxs)
    producers: dict[PrunableLayer, None] = {}
    consumers: dict[PrunableLayer, int] = {}
    for dependency, indices in group:
        module = dependency.target.module
        is_producer = graph.is_out_channel_pruning_fn(dependency.handler)
        if isinstance(module, PrunableLayer):
            conv_groups = getattr(module, "groups", 1)
            is_producer = is_producer or conv_groups > 1  # depthwise: each channel maps to itself
            is_contiguous = list(indices) == list(range(indices[0], indices[0] + width))
            if not is_contiguous or (conv_groups > 1 and (conv_groups, module.weight.shape[1]) != (width, 1)):
                return None
            if not is_producer:
                consumers[module] = indices[0]
            elif len(module.weight) == width:
                producers[module] = None
            else:
                return None
        elif not isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            operation = type(dependency.target.grad_fn).__name__
            has_parameters = isinstance(module, Tensor) or list(module.parameters())
            if has_parameters or operation.startswith(_COUPLING_OPERATIONS):
                return None
    ordered_consumers = {layer: consumers[layer] for layer in layers if layer in consumers}
    return _ChannelGroup(group, width, [*producers], ordered_consumers) if consumers else None


def _plan_widths(
    groups: Sequence[_ChannelGroup], operation_counts: dict[nn.Module, int], keep_fraction: float
) -> list[int]:
    """Return each group's width at the largest uniform channel fraction that satisfies `keep_fraction`."""

    def compute_cost_ratio(width_fraction: float) -> float:
        out_ratios = dict.fromkeys(operation_counts, 1.0)
        in_ratios = dict.fromkeys(operation_counts, 1.0)
        for group in groups:
            pruned_count = group.width - group.compute_pruned_width(width_fraction)
            for layer in group.producers:
                out_ratios[layer] -= pruned_count / group.width
            for layer in group.consumers:
                in_ratios[layer] -= pruned_count / layer.weight.shape[1]
        cost = sum(count * out_ratios[layer] * in_ratios[layer] for layer, count in operation_counts.items())
        return cost / sum(operation_counts.values())

    for thousandths in range(1000, round(1000 * _MIN_KEEP_FRACTION) - 1, -1):
        if compute_cost_ratio(thousandths / 1000) <= keep_fraction:
            return [group.compute_pruned_width(thousandths / 1000) for group in groups]
    if (min_fraction := compute_cost_ratio(_MIN_KEEP_FRACTION)) > 0.9:
        raise _create_pruning_error("nearly all its operations are in channels that are not prunable")
    raise ModelError(
        f"Pruning cannot reduce this model to {keep_fraction:.0%} of its operations. "
        f"Keep a fraction of at least {min_fraction + 0.005:.2f}, or train a smaller model."
    )
