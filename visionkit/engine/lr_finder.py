"""The learning rate finder: a range test on a copy of the model."""

from __future__ import annotations

import contextlib
import copy
import math
import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from visionkit.engine.batch_sources import LoaderBatchSource
from visionkit.engine.callbacks.base import Callback
from visionkit.engine.callbacks.clipping import GradientClipping
from visionkit.engine.loop_builder import TrainArguments, build_training_loop
from visionkit.engine.split_tracker import SplitTracker
from visionkit.engine.state import State
from visionkit.errors import DivergedError, OptionError, TrainingError, VisionkitWarning
from visionkit.utils import progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from visionkit.engine.engine import Engine

_MIN_STEPS = 10
_RECENT_STEP_COUNT = 5
# The sweep stops when the loss exceeds this multiple of its initial value.
_DIVERGENCE_FACTOR = 3.0
# Divides the learning rate at the minimum loss, which is too close to divergence for stable training.
_SUGGESTION_DIVISOR = 10
_MUTATED_ATTRIBUTES = ("model", "loss", "optimizer", "_default_loss", "_frozen_layers")


@dataclass(frozen=True)
class RateSearch:
    """The result of the learning rate finder, `Engine.find_lr`.

    Attributes:
        suggestion: One tenth of the learning rate with the lowest smoothed loss.
        rates: The learning rates of the optimizer's first parameter group, of shape (num_steps,).
        losses: The batch losses, of shape (num_steps,).
        smoothed: The running median of `losses`, of shape (num_steps,).
    """

    suggestion: float
    rates: np.ndarray = field(repr=False)
    losses: np.ndarray = field(repr=False)
    smoothed: np.ndarray = field(repr=False)

    def plot(self) -> Figure:
        """Plot the loss against the learning rate, and mark the suggestion."""
        from visionkit.plots.learning_rate import plot_learning_rate_curve

        return plot_learning_rate_curve(self.rates, self.losses, self.smoothed, self.suggestion)


class _LearningRateSweep(Callback):
    def __init__(self, learning_rates: np.ndarray, bar: progress.ProgressBar) -> None:
        self._learning_rates = learning_rates
        self._progress_bar = bar
        self.losses: list[float] = []

    def on_train_start(self, state: State) -> None:
        initial_lrs = [float(group.get("initial_lr", group["lr"])) for group in state.optimizer.param_groups]
        self._group_factors = [lr / initial_lrs[0] if initial_lrs[0] else 1.0 for lr in initial_lrs]

    def on_gradients(self, state: State) -> None:
        for group, factor in zip(state.optimizer.param_groups, self._group_factors, strict=True):
            group["lr"] = float(self._learning_rates[state.step]) * factor

    def on_step_end(self, state: State) -> None:
        self._progress_bar.update_progress(1)
        if not math.isfinite(loss := state.loss):
            state.stop_now = True
            return
        self.losses.append(loss)
        initial_loss = np.median(self.losses[:_MIN_STEPS])
        max_loss = initial_loss + (_DIVERGENCE_FACTOR - 1) * abs(initial_loss)
        if state.step == len(self._learning_rates) or np.median(self.losses[-_RECENT_STEP_COUNT:]) > max_loss:
            state.stop_now = True


def find_learning_rate(engine: Engine, data: Any, start: float, end: float, steps: int) -> RateSearch:
    if not 0 < start < end < math.inf or steps < _MIN_STEPS:
        raise OptionError(
            f"The range must satisfy 0 < `start` < `end` and `steps` >= {_MIN_STEPS}; got {start}, {end} and "
            f"{steps}."
        )
    clone = _clone_engine(engine)
    learning_rates = np.geomspace(start, end, steps)
    with (
        clone._enter_runtime_context(),
        progress.ProgressBar("Learning rate finder", steps, unit="step") as bar,
    ):
        clone.callbacks.append(sweep := _LearningRateSweep(learning_rates, bar))
        loop = build_training_loop(clone, data, None, TrainArguments(steps, 1, ["find_lr"], resume=False))
        loop.run_validation = dict
        with contextlib.ExitStack() as stack:
            if isinstance(loop.source, LoaderBatchSource):
                stack.callback(loop.source.restore_generators, loop.source.get_generator_states())
            with progress.enable_output(False), contextlib.suppress(DivergedError):
                loop.run_stage()
    if len(sweep.losses) < _MIN_STEPS:
        raise TrainingError(
            f"The loss diverged within {_MIN_STEPS} steps. Check the inputs or lower `start` (got {start})."
        )
    return _suggest_learning_rate(learning_rates[: len(sweep.losses)], np.array(sweep.losses))


def _clone_engine(engine: Engine) -> Engine:
    clone = copy.copy(engine)
    # One `deepcopy` call, so that the copied optimizer references the copied parameters.
    vars(clone).update(copy.deepcopy({name: getattr(clone, name) for name in _MUTATED_ATTRIBUTES}))
    clone.callbacks = [callback for callback in engine.callbacks if isinstance(callback, GradientClipping)]
    clone._evaluator = copy.copy(engine._evaluator)
    clone._split_tracker = SplitTracker()
    return clone


def _suggest_learning_rate(learning_rates: np.ndarray, losses: np.ndarray) -> RateSearch:
    window_radius = max(2, len(losses) // 20)
    # A centered window: a trailing average would lag and attribute the decrease to a higher learning rate.
    windows = (losses[max(0, step - window_radius) : step + window_radius + 1] for step in range(len(losses)))
    smoothed_losses = np.array([np.median(window) for window in windows])
    initial_losses = losses[: max(_RECENT_STEP_COUNT, len(losses) // 5)]
    initial_loss = np.median(initial_losses)
    initial_loss_std = initial_losses.std()
    best_index = int(smoothed_losses.argmin())
    if initial_loss - smoothed_losses[best_index] > initial_loss_std:
        suggestion = learning_rates[best_index] / _SUGGESTION_DIVISOR
    else:
        suggestion = (
            learning_rates[np.flatnonzero(smoothed_losses <= initial_loss + initial_loss_std).max(initial=0)]
            / 30
        )
        warnings.warn(
            "No learning rate decreased the loss; the suggestion only avoids divergence. See plot().",
            VisionkitWarning,
            stacklevel=4,
        )
    return RateSearch(float(f"{suggestion:.2g}"), learning_rates, losses, smoothed_losses)
