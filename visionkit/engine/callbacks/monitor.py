"""Monitoring of a metric, with a snapshot of the best epoch's weights."""

import math
import re
from typing import Any, Literal

from torch import Tensor

from visionkit.engine.state import State
from visionkit.errors import OptionError, format_suggestion
from visionkit.models.serialization import copy_weights

MonitorMode = Literal["min", "max"]
_MINIMIZED_METRIC_PATTERN = re.compile("loss|error")
_MAXIMIZED_METRIC_PATTERN = re.compile("acc|f1|auc|recall|precision|sensitivity|specificity|kappa|r2")


def infer_metric_mode(metric: str) -> MonitorMode | None:
    """Return whether `metric` is minimized or maximized, or None if its name is not recognized."""
    name = metric.lower()
    if _MINIMIZED_METRIC_PATTERN.search(name):
        return "min"
    return "max" if _MAXIMIZED_METRIC_PATTERN.search(name) else None


def get_metric_value(state: State, metric: str) -> float:
    """Return the value of `metric` in the latest epoch. The `val_` prefix is optional."""
    column_name = metric if metric in state.metrics else f"val_{metric}"
    if column_name not in state.metrics:
        columns = [*state.metrics]
        hint = format_suggestion(metric, columns) if state.validates else " There is no validation data."
        raise OptionError(f"Unknown `monitor` metric {metric!r}.{hint} Available: {', '.join(columns)}.")
    return float(state.metrics[column_name])


class MetricMonitor:
    """A tracker of the best value of `metric`, or of the task's primary metric if `metric` is empty."""

    def __init__(
        self, metric: str, mode: MonitorMode | None, min_delta: float = 0.0, *, loss_breaks_ties: bool = False
    ) -> None:
        mode = mode or (infer_metric_mode(metric) if metric else "max")
        if mode not in ("min", "max"):
            raise OptionError(f"`mode` must be 'min' or 'max' for the metric {metric!r}; got {mode!r}.")
        self.metric = metric
        self._sign = 1 if mode == "max" else -1
        self._min_delta = min_delta
        self._loss_breaks_ties = loss_breaks_ties
        self.reset_state()

    def reset_state(self) -> None:
        self._best_scores = [-math.inf, -math.inf]
        self.best_epoch = 0
        self.best_weights: dict[str, Tensor] | None = None

    def is_metric_unavailable(self, state: State) -> bool:
        return not state.validates and self._get_metric_name(state).startswith("val_")

    def update_best_score(self, state: State) -> bool:
        """Update `_best_scores` and return True if the latest epoch improves on it. NaN never improves."""
        score = self._get_signed_score(state)
        tie_break = -state.metrics.get("val_loss", 0.0) if self._loss_breaks_ties else 0.0
        best_score, best_tie_break = self._best_scores
        if score > best_score + self._min_delta or (score == best_score and tie_break > best_tie_break):
            self._best_scores = [score, tie_break]
            return True
        return False

    def is_within_tolerance(self, state: State, tolerance: float) -> bool:
        return self._get_signed_score(state) > self._best_scores[0] - tolerance

    def _get_signed_score(self, state: State) -> float:
        return self._sign * get_metric_value(state, self._get_metric_name(state))

    def _get_metric_name(self, state: State) -> str:
        return self.metric or state.headline

    def snapshot_weights(self, state: State) -> None:
        self.best_epoch = len(state.history)
        self.best_weights = copy_weights(state.model)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best_scores, "epoch": self.best_epoch, "weights": self.best_weights}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._best_scores = saved["best"]
        self.best_epoch = saved["epoch"]
        self.best_weights = saved["weights"]
