"""The exponential moving average (EMA) of the weights."""

from typing import Any

import torch
from torch import Tensor

from visionkit.engine.callbacks.base import Callback
from visionkit.engine.state import State
from visionkit.errors import OptionError
from visionkit.registry import register

# During warmup, the EMA lags the weights by `step / (_DECAY_WARMUP_FACTOR + 1)` steps on average.
_DECAY_WARMUP_FACTOR = 9


@register("callback", "weight_average")
class WeightAverage(Callback):
    """Use an exponential moving average (EMA) of the weights for validation, saving and the final model.

    The EMA covers about the last tenth of the steps, so the initial weights do not affect a short run.
    Between epochs the model holds the EMA. Training continues from the non-averaged weights.

    Args:
        decay: The maximum EMA decay per step, which is reached in long runs.
    """

    def __init__(self, decay: float = 0.999) -> None:
        if not 0 < decay < 1:
            raise OptionError(f"`decay` must be in (0, 1), such as 0.999; got {decay}.")
        self.decay = decay
        # The EMA or, while the model holds the EMA, the non-averaged weights.
        self._shadow_weights: dict[str, Tensor] = {}
        self._model_weights: dict[str, Tensor] = {}
        self._model_holds_average = False

    def on_train_start(self, state: State) -> None:
        self._shadow_weights = {}
        self._model_weights = {}
        self._model_holds_average = False
        state.settings["schedule and clipping"].append(f"weight_average(decay={self.decay})")

    def on_epoch_start(self, state: State) -> None:
        self._track_parameters(state)
        if self._model_holds_average:
            self._swap_weights()

    def on_step_end(self, state: State) -> None:
        if not self._model_weights:  # a mid-epoch resume skips `on_epoch_start`
            self._track_parameters(state)
        update_rate = max(1 - self.decay, _DECAY_WARMUP_FACTOR / (state.step + _DECAY_WARMUP_FACTOR - 1))
        ema_weights = [self._shadow_weights[name] for name in self._model_weights]
        torch._foreach_lerp_(ema_weights, [*self._model_weights.values()], update_rate)

    def on_validation_start(self, state: State) -> None:
        self._track_parameters(state)
        self._swap_weights()

    def state_dict(self) -> dict[str, Any]:
        return {"other": self._shadow_weights, "model_holds_average": self._model_holds_average}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._shadow_weights = saved["other"]
        self._model_holds_average = saved["model_holds_average"]

    def _track_parameters(self, state: State) -> None:
        """Track trainable parameters. Buffers are excluded: `TrainingLoop` re-estimates norm statistics."""
        self._model_weights = {
            name: parameter.detach()
            for name, parameter in state.model.named_parameters()
            if parameter.requires_grad or name in self._shadow_weights
        }
        self._shadow_weights = {
            name: torch.empty_like(weight).copy_(self._shadow_weights.get(name, weight))
            for name, weight in self._model_weights.items()
        }

    def _swap_weights(self) -> None:
        for name, weight in self._model_weights.items():
            previous_weight = weight.clone()
            weight.copy_(self._shadow_weights[name])
            self._shadow_weights[name] = previous_weight
        self._model_holds_average = not self._model_holds_average
