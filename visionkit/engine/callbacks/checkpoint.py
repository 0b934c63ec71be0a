"""The callback that writes the run directory and resumes from it."""

import contextlib
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch

from visionkit.datasets.index_builder import build_image_index
from visionkit.engine import resume_state
from visionkit.engine.callbacks.base import Callback, SaveEvent
from visionkit.engine.callbacks.monitor import MetricMonitor, MonitorMode
from visionkit.engine.results import History
from visionkit.engine.state import State
from visionkit.errors import ModelError, OptionError, TrainingError
from visionkit.registry import register
from visionkit.runs import RunDirectory, RunFile
from visionkit.runs.directory import PLAN_FILES
from visionkit.runs.resume import require_same_settings
from visionkit.utils import progress


@register("callback", "checkpoint")
class Checkpoint(Callback):
    """Save the best weights in a run directory, with everything that `load` and resuming require.

    The model holds these weights when training ends. A Checkpoint that is reused across `train` calls
    treats them as stages of one run, with one history and one best epoch.

    Args:
        folder: The run directory. It must not contain a run, unless that run is being resumed.
        monitor: The metric that selects the best epoch. Defaults to the task's main validation score, such as
            `val_accuracy`, `val_mean_average_precision` or `val_r2`. Ties are broken by validation loss.
            Without validation data, the last epoch is selected.
        mode: `min` or `max`. Required only if it cannot be inferred from the metric's name.
        tolerance: A later epoch is selected if its score is within this margin of the best score. On a small
            validation set, small differences are noise, and a later epoch's weights are more reliable.
        every_epochs: The save interval in epochs. A stage's first and last epochs are always saved.
        every_seconds: The interval in seconds for additional saves within an epoch.
    """

    def __init__(
        self,
        folder: str | Path,
        monitor: str | None = None,
        mode: MonitorMode | None = None,
        tolerance: float = 0.0,
        every_epochs: int = 1,
        every_seconds: float = 120.0,
    ) -> None:
        if every_epochs < 1:
            raise OptionError(f"`every_epochs` must be >= 1; got {every_epochs}.")
        self.folder = Path(folder).expanduser()
        self.every_epochs = every_epochs
        self.every_seconds = every_seconds
        self._run_directory = RunDirectory(self.folder)
        self._monitor = MetricMonitor(monitor or "", mode, loss_breaks_ties=True)
        self._tolerance = tolerance
        self._stages: list[str] = []
        self._history = History()
        self._shared_settings: dict[str, Any] = {}
        self._lock = contextlib.ExitStack()
        self._is_active = False
        self._has_unsaved_weights = self._has_unsaved_history = self._is_index_saved = False
        self._last_save_time = 0.0

    @property
    def best_epoch(self) -> int:
        """The `epoch` value of the history row whose weights are saved."""
        return self._monitor.best_epoch

    def on_restore(self, state: State) -> None:
        saved_state = state.processes.run_on_rank_zero(lambda: self._open_run(state))
        stage = state.stages[-1]
        if saved_state is not None:
            self._stages = saved_state["stages"]
            self._history = History(saved_state["history"])
            self._shared_settings = _get_shared_settings(saved_state["settings"])
            self._monitor.load_state_dict(saved_state["monitor"])
        shared_settings = _get_shared_settings(state.settings)
        if self._stages:
            require_same_settings(self._run_directory, self._shared_settings, shared_settings)
        state.history = self._history
        self._shared_settings = shared_settings
        if saved_state is not None and stage == self._stages[-1]:
            current_settings = dict.fromkeys(saved_state["settings"]) | state.settings
            require_same_settings(self._run_directory, saved_state["settings"], current_settings)
            state.load_state_dict(saved_state["state"])
            if state.epoch < state.epochs and not state.stop:
                progress.log_message(f"Resuming {stage} at epoch {state.epoch + 1}, step {state.step}.")
        else:
            if saved_state is not None and self._monitor.best_weights is not None:
                state.model.load_state_dict(self._monitor.best_weights)
            if saved_state is not None and stage in self._stages:
                state.stop = True  # a later stage has started, so this stage is complete
                return
            self._stages = [*self._stages, stage]
        state.stages = self._stages
        self._is_active = True
        self._last_save_time = time.monotonic()
        self._has_unsaved_weights = (
            saved_state is not None and state.processes.writes and not self._is_model_saved()
        )

    def on_save(self, state: State, moment: SaveEvent) -> None:
        if moment == "end":
            self._finalize_run(state)
            return
        should_save = time.monotonic() - self._last_save_time >= self.every_seconds
        if moment == "epoch":
            is_best = (
                self._monitor.is_metric_unavailable(state)
                or self._monitor.update_best_score(state)
                or self._monitor.is_within_tolerance(state, self._tolerance)
            )
            if is_best or self._monitor.best_weights is None:
                self._monitor.snapshot_weights(state)
                self._has_unsaved_weights = True
            if state.stop or state.epoch == state.epochs or (state.epoch - 1) % self.every_epochs == 0:
                should_save = True
        if not state.processes.writes:
            return
        if moment == "epoch":
            self._write_history()
        if should_save and math.isfinite(state.totals.compute_means()[0]):
            with self._translate_write_errors():
                # Write the resume state first: it has a copy of the best weights if `_write_model` fails.
                checkpoint_state = {"stages": self._stages, "history": list(self._history)}
                checkpoint_state["monitor"] = self._monitor.state_dict()
                resume_state.save_state(self._run_directory, state, checkpoint_state)
                self._write_model(state)
            self._last_save_time = time.monotonic()

    @contextlib.contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TrainingError(
                f"Cannot save to {self.folder}: {error.strerror or error}. The last checkpoint is intact: "
                "fix the error, then restart with --resume (resume=True in Python)."
            ) from error

    def _write_history(self) -> None:
        """Write the history file. If it is locked (e.g. by Excel on Windows), warn instead of raising."""
        with self._translate_write_errors():
            try:
                self._run_directory.write_history(self._history)
                self._has_unsaved_history = False
            except PermissionError:
                if not self._has_unsaved_history:
                    progress.log_message(
                        f"Warning: another program locks {RunFile.HISTORY}. Close it before training ends."
                    )
                self._has_unsaved_history = True

    def _is_model_saved(self) -> bool:
        """Return whether the weights file equals `best_weights`. Rewriting it could discard calibration."""
        best_weights = self._monitor.best_weights or {}
        try:
            return self._run_directory.read_weights() == safetensors.torch.save(best_weights)
        except ModelError:
            return False

    def _open_run(self, state: State) -> dict[str, Any] | None:
        self._lock.enter_context(self._run_directory.acquire_lock())
        if not self._stages:
            self._run_directory.reject_overwrite(*PLAN_FILES, resume=state.resume)
        return resume_state.load_state(self._run_directory) if state.resume else None

    def _write_model(self, state: State) -> None:
        if state.data is not None and not self._is_index_saved:
            self._run_directory.write_index_and_split(build_image_index(state.data), state.earlier)
            self._is_index_saved = True
        if self._has_unsaved_weights and self._monitor.best_weights is not None:
            self._run_directory.write_model(state.card, safetensors.torch.save(self._monitor.best_weights))
            self._has_unsaved_weights = False

    def _finalize_run(self, state: State) -> None:
        try:
            if self._is_active and self._monitor.best_weights is not None:
                state.model.load_state_dict(self._monitor.best_weights)
                if state.processes.writes and self._run_directory.has_file(RunFile.RESUME):
                    with self._translate_write_errors():
                        self._write_model(state)
                        if self._history and (self._has_unsaved_history or state.resume):
                            self._run_directory.write_history(self._history)
        finally:
            self._is_active = False
            self._lock.close()
        # Barrier: no process may open the run before rank 0 has written it.
        if state.epoch >= state.epochs or state.stop:
            state.processes.run_on_rank_zero(lambda: None)


def _get_shared_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that must be equal in all stages of a run."""
    return {key: settings[key] for key in ("data", "the model")}
