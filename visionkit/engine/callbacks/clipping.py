"""Gradient clipping."""

from torch import nn

from visionkit.engine.callbacks.base import Callback
from visionkit.engine.state import State
from visionkit.errors import OptionError
from visionkit.registry import register


@register("callback", "gradient_clipping")
class GradientClipping(Callback):
    """Clip the global gradient norm to `max_norm`, or each tensor's gradient norm if `per_tensor`."""

    def __init__(self, max_norm: float = 1.0, per_tensor: bool = False) -> None:
        if max_norm <= 0:
            raise OptionError(f"`max_norm` must be > 0; got {max_norm}.")
        self.max_norm = max_norm
        self.per_tensor = per_tensor

    def on_gradients(self, state: State) -> None:
        param_groups = state.optimizer.param_groups
        parameters = [param for group in param_groups for param in group["params"] if param.grad is not None]
        for tensors in [[parameter] for parameter in parameters] if self.per_tensor else [parameters]:
            nn.utils.clip_grad_norm_(tensors, self.max_norm)
