"""Registered optimizers, fused where torch provides a fused kernel."""

import fnmatch
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from visionkit.errors import OptionError
from visionkit.registry import register

ParameterIterable = Iterable[Any]


def _build_parameter_groups(
    params: ParameterIterable, decay_only: Sequence[str] | None = None
) -> list[dict[str, Any]]:
    """Return parameter groups. With `decay_only`, `params` must be `model.named_parameters()`."""
    named_params = [item if isinstance(item, tuple) else ("", item) for item in params]
    if decay_only is None:
        return [{"params": [parameter for _, parameter in named_params]}]
    names = [name for name, _ in named_params]
    for pattern in decay_only:
        if not fnmatch.filter(names, pattern):
            raise OptionError(
                f"`decay_only` pattern {pattern!r} matches no parameter. Last names: {', '.join(names[-6:])}."
            )
    matched_names = {name for pattern in decay_only for name in fnmatch.filter(names, pattern)}
    decayed_params = [parameter for name, parameter in named_params if name in matched_names]
    undecayed_params = [parameter for name, parameter in named_params if name not in matched_names]
    return [{"params": decayed_params}, {"params": undecayed_params, "weight_decay": 0.0}]


def get_loss_parameters(loss: object, model: nn.Module) -> list[nn.Parameter]:
    """Return the trainable parameters of `loss`, excluding `model` parameters that a regularizer holds."""
    parameters = loss.parameters() if isinstance(loss, nn.Module) else ()
    model_parameters = set(model.parameters())
    return [param for param in parameters if param.requires_grad and param not in model_parameters]


def add_parameter_group(optimizer: Optimizer, parameters: list[nn.Parameter]) -> None:
    if parameters:
        optimizer.add_param_group({"params": parameters, "weight_decay": 0.0})


def initialize_momentum(optimizer: Optimizer) -> None:
    """Zero the momentum buffers of fused SGD, which does not change its updates.

    Otherwise the buffers stay uninitialized if the first step overflows, as is common in float16, and
    `optimizer.step` fails when a parameter is added later.
    """
    if isinstance(optimizer, torch.optim.SGD):
        for group in optimizer.param_groups:
            if group["fused"] and group["momentum"] and not group["dampening"]:
                for parameter in filter(lambda parameter: parameter.requires_grad, group["params"]):
                    optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))


@register("optimizer", "adam")
def create_adam(
    params: ParameterIterable,
    lr: float = 1e-3,
    weight_decay: float = 0.0,
    decay_only: Sequence[str] | None = None,
) -> Optimizer:
    """Create Adam. `weight_decay` is an L2 penalty on all parameters, or on those matching `decay_only`."""
    param_groups = _build_parameter_groups(params, decay_only)
    return torch.optim.Adam(param_groups, lr=lr, weight_decay=weight_decay, fused=True)


@register("optimizer", "adamw")
def create_adamw(
    params: ParameterIterable,
    lr: float = 1e-3,
    weight_decay: float = 0.01,
    decay_only: Sequence[str] | None = None,
    head_factor: float = 1.0,
) -> Optimizer:
    """Create Adam with decoupled weight decay. `head_factor` scales the learning rate of `head.*`."""
    named_params = [item if isinstance(item, tuple) else ("", item) for item in params]
    param_groups = _build_parameter_groups(named_params, decay_only)
    if head_factor != 1:
        if not (head_params := {parameter for name, parameter in named_params if name.startswith("head.")}):
            raise OptionError(
                "`head_factor` requires the `named_parameters()` of a model with a `head`; got "
                f"{head_factor} and no `head.*` parameter."
            )
        param_groups = [
            group
            | {
                "params": [param for param in group["params"] if (param in head_params) == is_head],
                "lr": group_lr,
            }
            for group in param_groups
            for is_head, group_lr in ((False, lr), (True, lr * head_factor))
        ]
    return torch.optim.AdamW(param_groups, lr=lr, weight_decay=weight_decay, fused=True)


@register("optimizer", "muon")
def create_muon(
    params: ParameterIterable, lr: float = 3e-3, weight_decay: float = 0.3, momentum: float = 0.9
) -> Optimizer:
    """Create Muon, which orthogonalizes the updates of hidden layers and suits training from scratch.

    The first and last weights, biases and norm parameters use Adam without weight decay.
    """
    from timm.optim import Muon  # torch's Muon does not support convolutions

    parameters = _build_parameter_groups(params)[0]["params"]
    hidden_weights = [parameter for parameter in parameters if parameter.ndim > 1][1:-1]
    hidden_weight_set = set(hidden_weights)
    adam_params = [param for param in parameters if param not in hidden_weight_set]
    param_groups: list[dict[str, Any]] = [
        {"params": hidden_weights},
        {"params": adam_params, "use_fallback": True, "weight_decay": 0.0},
    ]
    # Three Newton-Schulz iterations are sufficient, and each is expensive on a CPU.
    options: dict[str, Any] = {"nesterov": True, "ns_steps": 3, "ns_coefficients": "original"}
    return Muon(param_groups, lr, weight_decay=weight_decay, momentum=momentum, **options)


@register("optimizer", "sgd")
def create_sgd(
    params: ParameterIterable,
    lr: float = 1e-2,
    momentum: float = 0.9,
    nesterov: bool = False,
    weight_decay: float = 0.0,
    decay_only: Sequence[str] | None = None,
) -> Optimizer:
    """Create stochastic gradient descent with momentum, using Nesterov momentum if `nesterov` is true."""
    param_groups = _build_parameter_groups(params, decay_only)
    return torch.optim.SGD(
        param_groups, lr=lr, momentum=momentum, nesterov=nesterov, weight_decay=weight_decay, fused=True
    )


@register("optimizer", "rmsprop")
def create_rmsprop(
    params: ParameterIterable, lr: float = 1e-3, alpha: float = 0.99, weight_decay: float = 0.0
) -> Optimizer:
    """Create RMSprop. `alpha` is the decay rate of the moving average of squared gradients."""
    param_groups = _build_parameter_groups(params)
    return torch.optim.RMSprop(param_groups, lr=lr, alpha=alpha, weight_decay=weight_decay, foreach=True)
