"""Early stopping on a monitored metric."""

from typing import Any

from visionkit.engine.callbacks.base import Callback
from visionkit.engine.callbacks.monitor import MetricMonitor, MonitorMode
from visionkit.engine.state import State
from visionkit.errors import OptionError
from visionkit.registry import register
from visionkit.utils import progress


@register("callback", "early_stopping")
class EarlyStopping(Callback):
    """Stop after `patience` epochs without improvement.

    Args:
        patience: The number of consecutive epochs without improvement after which training stops.
        monitor: Any column of the history, including user-defined metrics.
        min_delta: The minimum change that counts as an improvement.
        mode: `min` or `max`. Required only if it cannot be inferred from the metric's name.
        restore_best: Whether to restore the best epoch's weights at the end. A `Checkpoint` takes
            precedence, so that the model in memory equals the saved model.
    """

    def __init__(
        self,
        patience: int = 10,
        monitor: str = "val_loss",
        min_delta: float = 0.0,
        mode: MonitorMode | None = None,
        restore_best: bool = True,
    ) -> None:
        if patience < 0 or min_delta < 0:
            raise OptionError(f"`patience` and `min_delta` must be >= 0; got {patience} and {min_delta}.")
        self.patience = patience
        self.restore_best = restore_best
        self._monitor = MetricMonitor(monitor, mode, min_delta)
        self._epochs_since_best = 0

    def on_train_start(self, state: State) -> None:
        self._monitor.reset_state()
        self._epochs_since_best = 0
        if self._monitor.is_metric_unavailable(state):
            progress.log_message("Warning: early stopping is disabled because there is no validation data.")

    def on_epoch_end(self, state: State) -> None:
        if self._monitor.is_metric_unavailable(state):
            return
        if self._monitor.update_best_score(state):
            self._epochs_since_best = 0
            if self.restore_best:
                self._monitor.snapshot_weights(state)
            return
        self._epochs_since_best += 1
        if self._epochs_since_best >= self.patience:
            progress.log_message(
                f"Early stopping: {self._monitor.metric} did not improve in {self._epochs_since_best} epochs."
            )
            state.stop = True

    def on_train_end(self, state: State) -> None:
        if self._monitor.best_weights is not None:
            state.model.load_state_dict(self._monitor.best_weights)

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self._monitor.state_dict(), "waited": self._epochs_since_best}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._monitor.load_state_dict(saved["monitor"])
        self._epochs_since_best = saved["waited"]
