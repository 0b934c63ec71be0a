"""Logging to TensorBoard."""

import contextlib
import itertools
import time
from pathlib import Path
from typing import Any

from visionkit.engine.callbacks.tracker import ExperimentTracker
from visionkit.registry import register

_DEFAULT_LOG_DIRECTORY = "runs/tensorboard"
# A lock file, created with `exist_ok=False` so that concurrent runs cannot reserve the same log directory.
_LOCK_FILENAME = ".claimed"


@register("callback", "tensorboard")
class TensorBoard(ExperimentTracker):
    """Log all numeric history columns, including user-defined metrics, to TensorBoard.

    Args:
        folder: The log directory. If another run has used it, a new subdirectory is created. By default,
            every run gets a subdirectory of `runs/tensorboard`.
    """

    title = "TensorBoard"
    extra = "tensorboard"
    packages = ("tensorboard",)
    files = True  # sensitive values are allowed, because logs stay on the local disk

    def __init__(self, folder: str | Path | None = None) -> None:
        super().__init__()
        self.folder = None if folder is None else Path(folder).expanduser()

    def _open_run(self, name: str | None, previous_id: str | None) -> str:
        from torch.utils.tensorboard import SummaryWriter

        log_root = (self.folder or Path(_DEFAULT_LOG_DIRECTORY)).absolute()
        previous_path = Path(previous_id or "")
        if previous_id and log_root in (previous_path, previous_path.parent) and previous_path.is_dir():
            log_directory = previous_id
        else:
            name = name or time.strftime("%Y%m%d-%H%M%S")
            preferred_paths = [log_root, log_root / name] if self.folder else [log_root / name]
            numbered_paths = (log_root / f"{name}-{number}" for number in itertools.count(2))
            candidate_paths = itertools.chain(preferred_paths, numbered_paths)
            log_directory = str(next(filter(_reserve_directory, candidate_paths)))
        self._writer = SummaryWriter(log_directory)
        return log_directory

    def _log_settings(self, settings: dict[str, Any]) -> None:
        text = "\n".join(f"    {key} = {value}" for key, value in settings.items())
        self._writer.add_text("settings", text)

    def _log_epoch(self, epoch: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, epoch)
        self._writer.flush()

    def _close_run(self, finished: bool) -> None:
        self._writer.close()


def _reserve_directory(directory: Path) -> bool:
    directory.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (directory / _LOCK_FILENAME).touch(exist_ok=False)
        return not any(directory.glob("events.out.tfevents.*"))
    return False
