"""The base class of experiment trackers. A run has one tracker record across stages and resumes."""

import contextlib
import importlib.util
import json
import math
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar

from visionkit.engine.callbacks.base import Callback, SaveEvent
from visionkit.engine.callbacks.checkpoint import Checkpoint
from visionkit.engine.state import State
from visionkit.errors import TrainingError, VisionkitError, VisionkitWarning, describe_missing_extra
from visionkit.registry import get_spec
from visionkit.utils.storage import write_atomically

# Stored in the run directory: each tracker's run ID and its number of logged epochs.
_TRACKING_FILENAME = "tracking.json"
# The recipe key that lists file digests. It is sensitive: a digest can confirm an ID in a file header.
_DIGESTS_KEY = "start.corrections"


class ExperimentTracker(Callback, ABC):
    """A callback that logs to an external tracker, per Engine stage or, under `train`, for the entire job.

    Attributes:
        run_id: The tracker's ID of the latest run.
        files: Whether to log data that can identify an image or a person: result files, paths, and metrics
            keyed by manifest values.
    """

    title: ClassVar[str]
    extra: ClassVar[str]
    packages: ClassVar[tuple[str, ...]]
    files: bool = False

    def __init__(self) -> None:
        if importlib.util.find_spec(self.extra) is None:
            requirement = describe_missing_extra(self.extra, *self.packages)
            raise VisionkitError(f"Logging to {self.title} {requirement}")
        self.run_id: str | None = None
        self._run_directory: Path | None = None
        self._logged_epoch_count = 0
        self._is_open = self._closes_with_stage = self._has_warned = False

    @abstractmethod
    def _open_run(self, name: str | None, previous_id: str | None) -> str:
        """Reopen the run `previous_id` if possible, or else create a run. Return its ID."""

    @abstractmethod
    def _log_settings(self, settings: dict[str, Any]) -> None: ...

    @abstractmethod
    def _log_epoch(self, epoch: int, values: dict[str, float]) -> None: ...

    def _log_results(self, scores: dict[str, float], files: Sequence[Path], epoch: int) -> None:
        self._log_epoch(epoch, scores)

    @abstractmethod
    def _close_run(self, finished: bool) -> None: ...

    def open(self, run_directory: Path | None, settings: Mapping[str, Any], *, resume: bool) -> None:
        self._run_directory = run_directory
        self._has_warned = False
        tracking_state = self._read_tracking_state() if resume else {}
        previous_id, epoch_count = tracking_state.get(self.extra, (None, 0))
        try:
            self.run_id = self._open_run(run_directory.resolve().name if run_directory else None, previous_id)
        except Exception as error:  # each client library has its own exception types
            raise TrainingError(f"Cannot log to {self.title}: {error}") from error
        self._is_open = True
        self._logged_epoch_count = epoch_count if self.run_id == previous_id else 0
        self._save_tracking_state()
        with self._warn_on_error():
            items = _flatten_mapping(settings)
            self._log_settings(
                {key: value for key, value in items if self.files or not _is_sensitive_setting(key, value)}
            )

    def log_history(self, history: Sequence[Mapping[str, Any]]) -> None:
        """Log the rows of `history` that are not yet logged. After a failure, the next call retries them."""
        with self._warn_on_error():
            for row in history[self._logged_epoch_count :]:
                values = {key: value for key, value in _select_finite_values(row).items() if key != "epoch"}
                self._log_epoch(row["epoch"], values)
                self._logged_epoch_count += 1
                self._save_tracking_state()

    def log_results(self, scores: Mapping[str, Any], files: Sequence[Path]) -> None:
        if not self.files:  # the keys under `by` are manifest values, which may be IDs
            scores = {key: value for key, value in scores.items() if key != "by"}
            files = []
        with self._warn_on_error():
            self._log_results(_select_finite_values(scores), files, self._logged_epoch_count)

    def close(self, *, finished: bool) -> None:
        self._is_open = self._closes_with_stage = False
        with self._warn_on_error():
            self._close_run(finished)

    def on_epoch_start(self, state: State) -> None:
        if state.processes.writes and not self._is_open:
            run_directory = next(
                (callback.folder for callback in state.callbacks if isinstance(callback, Checkpoint)), None
            )
            self.open(run_directory, _collect_settings(state), resume=state.resume or bool(state.history))
            self._closes_with_stage = True

    def on_save(self, state: State, moment: SaveEvent) -> None:
        if moment == "epoch":
            self.on_epoch_start(state)  # opens the tracker if a mid-epoch resume skipped this hook
        if moment != "step" and self._is_open:
            self.log_history(state.history)
        if moment == "end" and self._closes_with_stage:
            self.close(finished=state.stop or state.epoch >= state.epochs)

    @contextlib.contextmanager
    def _warn_on_error(self) -> Iterator[None]:
        """Convert errors to a single warning, so that an unreachable server does not abort training."""
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                message = f"Logging to {self.title} failed, so its record may be incomplete: {error}"
                warnings.warn(message, VisionkitWarning, stacklevel=3)
            self._has_warned = True

    def _read_tracking_state(self) -> dict[str, Any]:
        if self._run_directory:
            with contextlib.suppress(OSError, ValueError):
                return json.loads((self._run_directory / _TRACKING_FILENAME).read_bytes())
        return {}

    def _save_tracking_state(self) -> None:
        if self._run_directory:
            tracking_state = self._read_tracking_state()
            tracking_state[self.extra] = [self.run_id, self._logged_epoch_count]
            write_atomically(self._run_directory / _TRACKING_FILENAME, json.dumps(tracking_state))


def _collect_settings(state: State) -> dict[str, Any]:
    """Return `state.settings` for logging, nested under the stage name for every stage after the first."""
    settings = {
        key.removeprefix("the ").replace("'s ", ".").replace(" ", "_"): value
        for key, value in state.settings.items()
    }
    if spec := get_spec(state.model):
        settings["model"] = {"name": spec.name, **spec.options}
    defaults = state.optimizer.defaults
    settings |= {"epochs": state.epochs, "lr": defaults.get("lr")}
    settings |= {
        f"optimizer.{key}": value for key, value in defaults.items() if f"optimizer.{key}" in settings
    }
    return {state.stages[-1]: settings} if len(state.stages) > 1 else settings


def _is_sensitive_setting(key: str, value: Any) -> bool:
    """Return whether `value` holds file digests or a path. A slash in a `*.name` setting is not a path."""
    if key == _DIGESTS_KEY:
        return True
    if isinstance(value, list | tuple):
        return any(_is_sensitive_setting(key, item) for item in value)
    if isinstance(value, str) and not key.endswith(".name"):
        return "/" in value or "\\" in value or os.path.exists(value)
    return isinstance(value, os.PathLike)


def _flatten_mapping(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and value and all(isinstance(item, Mapping) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _flatten_mapping(item, f"{key}.{name}" if key else str(name))
    elif value is not None:
        yield key, value


def _select_finite_values(mapping: Mapping[str, Any]) -> dict[str, float]:
    """Return the finite numbers in `mapping`, flattened. Some trackers would display NaN as 0."""
    return {
        key: float(value)
        for key, value in _flatten_mapping(mapping)
        if isinstance(value, Real) and math.isfinite(value)
    }
