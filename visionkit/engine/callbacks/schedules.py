"""Learning rate schedules, each a pure function of the step."""

import math

from visionkit.engine.callbacks.base import Callback
from visionkit.engine.state import State
from visionkit.errors import OptionError
from visionkit.registry import register
from visionkit.utils import progress


class LearningRateSchedule(Callback):
    _allows_override = False

    def factor(self, step: int, total_steps: int, steps_per_epoch: int) -> float:
        """Return the multiplier of each parameter group's base learning rate at the zero-based `step`."""
        raise NotImplementedError

    def on_gradients(self, state: State) -> None:
        if self._allows_override and _detect_lr_override(state):
            return
        factor = self.factor(state.step, state.total_steps, state.steps_per_epoch)
        for group in state.optimizer.param_groups:
            group["lr"] = group["scheduled_lr"] = group.setdefault("unscheduled_lr", group["lr"]) * factor

    def on_train_end(self, state: State) -> None:
        for group in state.optimizer.param_groups:
            group["lr"] = group.pop("unscheduled_lr", group["lr"])
            group.pop("scheduled_lr", None)


def _detect_lr_override(state: State) -> bool:
    """Return whether another callback set `lr`. An override is stored as `scheduled_lr=None` for resume."""
    param_groups = state.optimizer.param_groups
    if param_groups[0].get("scheduled_lr", 0) is None:
        return True
    if all(group.get("scheduled_lr", group["lr"]) == group["lr"] for group in param_groups):
        return False
    progress.log_message("Another callback has set the learning rate, so the schedule is now disabled.")
    param_groups[0]["scheduled_lr"] = None
    return True


@register("callback", "cosine_lr")
class CosineLR(LearningRateSchedule):
    """Decay the learning rate by cosine annealing, with optional warmup and warm restarts.

    Args:
        final: The final learning rate, as a fraction of the base learning rate.
        warmup: The fraction of all steps over which the learning rate increases linearly from near 0.
        restart_epochs: The number of epochs between warm restarts.
        gives_way: Whether to disable the schedule once another callback sets the learning rate.
    """

    def __init__(
        self,
        final: float = 0.0,
        warmup: float = 0.0,
        restart_epochs: int | None = None,
        gives_way: bool = False,
    ) -> None:
        if not (0 <= final <= 1 and 0 <= warmup < 1):
            raise OptionError(f"`final` must be in [0, 1] and `warmup` in [0, 1); got {final} and {warmup}.")
        if restart_epochs is not None and restart_epochs < 1:
            raise OptionError(f"`restart_epochs` must be >= 1; got {restart_epochs}.")
        self.final = final
        self.warmup = warmup
        self.restart_epochs = restart_epochs
        self._allows_override = gives_way

    def factor(self, step: int, total_steps: int, steps_per_epoch: int) -> float:
        warmup_steps = int(self.warmup * total_steps)
        if step < warmup_steps:
            return (step + 1) / (warmup_steps + 1)
        period = self.restart_epochs * steps_per_epoch if self.restart_epochs else total_steps - warmup_steps
        angle = math.pi * ((step - warmup_steps) % period) / period
        return self.final + (1 - self.final) * (1 + math.cos(angle)) / 2


@register("callback", "exponential_lr")
class ExponentialLR(LearningRateSchedule):
    """Multiply the learning rate by `gamma` after every epoch, or every `every_steps` steps."""

    def __init__(self, gamma: float = 0.95, every_steps: int | None = None) -> None:
        if not 0 < gamma <= 1:
            raise OptionError(f"`gamma` must be in (0, 1]; got {gamma}.")
        if every_steps is not None and every_steps < 1:
            raise OptionError(f"`every_steps` must be >= 1; got {every_steps}.")
        self.gamma = gamma
        self.every_steps = every_steps

    def factor(self, step: int, total_steps: int, steps_per_epoch: int) -> float:
        return self.gamma ** (step // (self.every_steps or steps_per_epoch))
