"""An adapter from torch and timm learning rate schedulers to callbacks."""

import inspect
import warnings
from collections.abc import Iterator
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from visionkit.engine.callbacks.base import Callback
from visionkit.engine.callbacks.monitor import get_metric_value, infer_metric_mode
from visionkit.engine.callbacks.schedules import LearningRateSchedule
from visionkit.engine.state import State
from visionkit.errors import OptionError, VisionkitWarning
from visionkit.registry.core import get_signature

# Attributes that hold the number of scheduler steps until the schedule ends or first takes effect.
_DURATION_ATTRIBUTES = ("T_max", "T_0", "total_iters", "t_initial", "step_size")
_IGNORED_PARAMETERS = ("last_epoch", "verbose")


def is_scheduler(component: object) -> bool:
    is_timm_instance = _is_timm_scheduler(component) and not isinstance(component, type)
    return isinstance(component, LRScheduler) or is_timm_instance


def _is_timm_scheduler(component: object) -> bool:
    return hasattr(component, "step_update")


class TorchScheduler(Callback):
    """A callback that steps a torch or timm scheduler. Schedulers in `callbacks` are wrapped automatically.

    Args:
        scheduler: A scheduler, or a factory that creates one from the optimizer on each `train` call. If the
            factory has an unbound parameter `total_steps`, it also receives the step count.
        interval: `epoch` by default, or `step` for per-step schedulers such as `OneCycleLR`.
        monitor: The metric for `ReduceLROnPlateau`. Defaults to `val_loss` or, if its mode is `max`, to
            the task's primary metric, as in `Checkpoint`.
    """

    def __init__(
        self, scheduler: Any, interval: Literal["step", "epoch"] | None = None, monitor: str | None = None
    ) -> None:
        if interval not in (None, "step", "epoch"):
            raise OptionError(f"`interval` must be 'step' or 'epoch'; got {interval!r}.")
        if not (is_scheduler(scheduler) or callable(scheduler)):
            raise OptionError(f"`scheduler` must be a scheduler or a scheduler factory; got {scheduler!r}.")
        self.scheduler = scheduler
        self.interval = interval
        self.monitor = monitor
        self._factory = None if is_scheduler(scheduler) else scheduler
        self._is_per_step = False
        self._monitored_metric = ""
        self._step_count = 0  # timm schedulers have no step counter

    @property
    def optimizer(self) -> Optimizer | None:
        """The scheduler's optimizer, or None if the scheduler is created by a factory."""
        return None if self._factory else self.scheduler.optimizer

    def on_train_start(self, state: State) -> None:
        if self._factory:
            self.scheduler = self._create_scheduler(self._factory, state)
            self._step_count = 0
        name = type(self.scheduler).__name__
        for callback in state.callbacks:
            if isinstance(callback, LearningRateSchedule):
                raise OptionError(
                    f"{type(callback).__name__} and {name} both set the learning rate; use one."
                )
        is_step_based = any(map(_is_step_based, _walk_schedulers(self.scheduler)))
        self._is_per_step = self.interval == "step" if self.interval else is_step_based
        interval = "step" if self._is_per_step else "epoch"
        if _is_timm_scheduler(self.scheduler) and (self._is_per_step != is_step_based or "Plateau" in name):
            raise OptionError(
                f"timm's {name} cannot be stepped per {interval}. Its `t_in_epochs` determines the interval; "
                "for a plateau schedule, use torch's ReduceLROnPlateau."
            )
        self._monitored_metric = self._resolve_metric(state)
        self._check_duration(state)
        state.settings["schedule and clipping"] += [
            f"{_describe_scheduler(scheduler)} each {interval} {self._monitored_metric}".rstrip()
            for scheduler in _walk_schedulers(self.scheduler)
        ]

    def on_step_end(self, state: State) -> None:
        if self._is_per_step:
            self._step_scheduler()

    def on_epoch_end(self, state: State) -> None:
        if self._monitored_metric:
            self.scheduler.step(get_metric_value(state, self._monitored_metric))
        elif not self._is_per_step:
            self._step_scheduler()

    def state_dict(self) -> dict[str, Any]:
        return {"scheduler": self.scheduler.state_dict(), "taken": self._step_count}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.scheduler.load_state_dict(saved["scheduler"])
        self._step_count = saved["taken"]

    def _step_scheduler(self) -> None:
        self._step_count += 1
        if _is_timm_scheduler(self.scheduler):
            (self.scheduler.step_update if self._is_per_step else self.scheduler.step)(self._step_count)
        else:
            self.scheduler.step()

    def _create_scheduler(self, factory: Any, state: State) -> Any:
        defaults = {name: param.default for name, param in get_signature(factory).parameters.items()}
        is_unbound = defaults.get("total_steps", 0) in (None, inspect.Parameter.empty)
        step_count = state.epochs if self.interval == "epoch" else state.total_steps
        options = {"total_steps": step_count} if is_unbound and not defaults.get("steps_per_epoch") else {}
        scheduler = factory(state.optimizer, **options)
        if not is_scheduler(scheduler) or scheduler.optimizer is not state.optimizer:
            raise OptionError(
                "The `scheduler` factory must return a scheduler for its optimizer argument; got a "
                f"{type(scheduler).__name__} not bound to that optimizer."
            )
        return scheduler

    def _resolve_metric(self, state: State) -> str:
        if not isinstance(self.scheduler, ReduceLROnPlateau):
            if self.monitor:
                raise OptionError(
                    f"{type(self.scheduler).__name__} does not monitor a metric; omit `monitor` (got "
                    f"{self.monitor!r})."
                )
            return ""
        mode = self.scheduler.mode
        metric = self.monitor or ("val_loss" if mode == "min" else state.headline)
        if self._is_per_step:
            raise OptionError(
                f"ReduceLROnPlateau monitors per-epoch metrics; omit `interval` (got {self.interval!r})."
            )
        if (expected_mode := infer_metric_mode(metric)) not in (None, mode):
            raise OptionError(
                f"ReduceLROnPlateau requires mode={expected_mode!r} for {metric}; got {mode!r}."
            )
        if metric.startswith("val_") and not state.validates:
            raise OptionError(
                f"ReduceLROnPlateau monitors {metric}, but there is no validation data. "
                "Pass val=, or TorchScheduler(scheduler, monitor='train_loss')."
            )
        return metric

    def _check_duration(self, state: State) -> None:
        step_count = state.total_steps if self._is_per_step else state.epochs
        unit = "steps" if self._is_per_step else "epochs"
        duration_summary = f"training has {state.epochs} epochs of {state.steps_per_epoch} steps"
        if isinstance(self.scheduler, OneCycleLR):
            remaining_steps = self.scheduler.total_steps - (0 if state.resume else self.scheduler.last_epoch)
            message = f"OneCycleLR has {remaining_steps} {unit} remaining, but {duration_summary}. "
            message += f"Set total_steps={step_count}."
            if remaining_steps < step_count:
                raise OptionError(message)
            if remaining_steps > step_count:
                warnings.warn(message, VisionkitWarning, stacklevel=2)
        elif not (self._is_per_step or self.interval):
            duration = max(max(_list_durations(scheduler)) for scheduler in _walk_schedulers(self.scheduler))
            if duration > step_count:
                is_timm = _is_timm_scheduler(self.scheduler)
                hint = "t_in_epochs=False" if is_timm else "TorchScheduler(scheduler, 'step')"
                message = (
                    f"{type(self.scheduler).__name__} steps once per epoch and has a duration of {duration}, "
                    f"but {duration_summary}. If the duration is in optimizer steps, use {hint}."
                )
                warnings.warn(message, VisionkitWarning, stacklevel=2)


def _walk_schedulers(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for child in getattr(scheduler, "_schedulers", ()):
        yield from _walk_schedulers(child)


def _is_step_based(scheduler: Any) -> bool:
    # transformers and diffusers schedules are LambdaLR instances, identified by their keyword arguments.
    lr_lambdas = getattr(scheduler, "lr_lambdas", ())
    return (
        isinstance(scheduler, OneCycleLR | CyclicLR)
        or not getattr(scheduler, "t_in_epochs", True)
        or any("num_warmup_steps" in getattr(lr_lambda, "keywords", ()) for lr_lambda in lr_lambdas)
    )


def _list_durations(scheduler: Any) -> list[int]:
    durations = [getattr(scheduler, name, 0) for name in _DURATION_ATTRIBUTES]
    return [*durations, *getattr(scheduler, "_milestones", ())]


def _describe_scheduler(scheduler: Any) -> str:
    """Describe the options that loading a saved state would overwrite, so that resume rejects changes."""
    names = [name for name in get_signature(type(scheduler)).parameters if name not in _IGNORED_PARAMETERS]
    options = {name: getattr(scheduler, name, getattr(scheduler, f"_{name}", None)) for name in names}
    param_groups = scheduler.optimizer.param_groups
    options["rates"] = [group.get("max_lr", group.get("initial_lr")) for group in param_groups]
    primitive_options = {
        name: value
        for name, value in options.items()
        if isinstance(value, int | float | str) or name in ("milestones", "rates")
    }
    return f"{type(scheduler).__name__} {primitive_options}"
