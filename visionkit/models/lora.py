"""Low-rank adaptation (LoRA) of the linear layers in transformer blocks."""

import re
from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from visionkit.errors import OptionError

# The (parameter name, axis) pairs whose length is the rank, and not a width of the layer.
RANK_AXES = {("lora_a", 0), ("lora_b", 1)}
_ATTENTION_CLASS_PATTERN = re.compile(r"(Attention|Attn)(?!Pool)")


class LoraLinear(nn.Linear):
    """A linear layer plus the update `lora_b @ lora_a`, of shapes (out_features, rank), (rank, in_features).

    `add_lora` converts layers to this class in place, which preserves their state dict keys.
    """

    lora_a: nn.Parameter
    lora_b: nn.Parameter

    @property
    def base_weight(self) -> nn.Parameter:
        return cast(nn.Parameter, self._parameters["weight"])

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The updated weight, for modules that bypass `forward`, such as `nn.MultiheadAttention` and BEiT."""
        return self.base_weight + self.lora_b @ self.lora_a

    def forward(self, inputs: Tensor) -> Tensor:
        # Unlike `self.weight`, the side path needs no (out_features, in_features) gradient.
        update = functional.linear(functional.linear(inputs, self.lora_a), self.lora_b)
        return functional.linear(inputs, self.base_weight, self.bias) + update


def list_adaptable_layers(module: nn.Module) -> list[nn.Linear]:
    """Return the plain linear layers of the blocks in `module` that have an attention submodule."""
    layers = (
        layer
        for block in module.modules()
        if any(_ATTENTION_CLASS_PATTERN.search(type(child).__name__) for child in block.children())
        for layer in block.modules()
        if isinstance(layer, nn.Linear) and type(layer).forward is nn.Linear.forward
    )
    return list(dict.fromkeys(layers))


def add_lora(module: nn.Module, rank: int) -> None:
    """Add updates of `rank` to `module` in place. They start at zero, so the outputs are unchanged."""
    if not isinstance(rank, int) or rank < 0:
        raise OptionError(f"`lora_rank` must be an integer >= 0; got {rank!r}.")
    if rank == 0:
        return
    if not (layers := list_adaptable_layers(module)):
        raise OptionError(
            f"`lora_rank` requires transformer blocks with linear layers; got {rank} for a model without "
            "any. Omit `lora_rank`."
        )
    # A separate generator leaves the initialization of the head independent of `rank`.
    generator = torch.Generator().manual_seed(0)
    for layer in layers:
        uniform_values = 2 * torch.rand(rank, layer.in_features, generator=generator) - 1
        layer.lora_a = nn.Parameter((uniform_values / layer.in_features**0.5).to(layer.weight))
        layer.lora_b = nn.Parameter(layer.weight.new_zeros(layer.out_features, rank))
        layer.__class__ = LoraLinear


def get_lora_rank(module: nn.Module) -> int:
    """Return the rank of the updates in `module`, or 0 if it has none."""
    return next((len(layer.lora_a) for layer in module.modules() if isinstance(layer, LoraLinear)), 0)


def freeze_base_weights(module: nn.Module) -> None:
    """Freeze all parameters of `module` except the LoRA matrices and those of normalization layers."""
    for layer in module.modules():
        # Match the class name, because several of timm's normalization layers subclass only `nn.Module`.
        if "Norm" not in type(layer).__name__:
            for name, parameter in layer.named_parameters(recurse=False):
                if not name.startswith("lora_"):
                    parameter.requires_grad_(False)


@torch.no_grad()
def merge_lora(module: nn.Module) -> None:
    """Add each update to its base weight in place, and convert the layer back to `nn.Linear`."""
    for layer in module.modules():
        if isinstance(layer, LoraLinear):
            if layer.lora_b.any():  # adding zero would turn -0.0 into 0.0, and change the module digest
                layer.base_weight.addmm_(layer.lora_b, layer.lora_a)
            del layer.lora_a, layer.lora_b
            layer.__class__ = nn.Linear  # type: ignore[assignment]


def merge_lora_state(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the state dict of the equivalent model without LoRA."""
    merged_state = dict(state_dict)
    for prefix in (key.removesuffix("lora_a") for key in state_dict if key.endswith(".lora_a")):
        lora_a, lora_b = (merged_state.pop(prefix + name) for name in ("lora_a", "lora_b"))
        if lora_b.any():
            merged_state[f"{prefix}weight"] = state_dict[f"{prefix}weight"].addmm(lora_b, lora_a)
    return merged_state
