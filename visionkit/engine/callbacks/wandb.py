"""Logging to Weights & Biases."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from visionkit.engine.callbacks.tracker import ExperimentTracker
from visionkit.registry import register

# By default W&B uploads the console output, command line, working directory, host name, code and git state.
# These are disabled, because visionkit's warnings and the command line contain file names and IDs.
_CAPTURE_DISABLED: dict[str, Any] = {
    "console": "off",
    "host": "",
    "save_code": False,
    "disable_git": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


@register("callback", "wandb")
class WandB(ExperimentTracker):
    """Log settings, training curves and metrics to Weights & Biases.

    After `wandb.init()`, it logs to the active run and leaves it open, unless any option but `files` is set.

    Args:
        project: The project name. Defaults to W&B's setting, as do `entity` and `mode`.
        entity: The user or team name.
        run_name: Defaults to the name of the run directory.
        mode: `offline` uploads nothing until `wandb sync`.
        folder: The parent of W&B's local `wandb` directory.
        files: Also upload the report, `metrics.json` and subgroup metrics; they expose images, paths and IDs.
    """

    title = "Weights & Biases"
    extra = "wandb"
    packages = ("wandb",)

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        run_name: str | None = None,
        mode: Literal["online", "offline", "disabled"] | None = None,
        folder: str | Path | None = None,
        files: bool = False,
    ) -> None:
        super().__init__()
        self.project = project
        self.entity = entity
        self.run_name = run_name
        self.mode = mode
        self.folder = folder
        self.files = files

    def _open_run(self, name: str | None, previous_id: str | None) -> str:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        # An explicit mode or destination overrides the active run, which could be online instead of offline.
        has_destination = self.project or self.entity or self.run_name or self.mode or self.folder
        active_run = None if has_destination else wandb.run
        self._is_external_run = active_run is not None
        self._run = active_run or wandb.init(
            project=self.project, entity=self.entity, name=self.run_name or name, mode=self.mode,
            dir=self.folder, id=previous_id, resume="allow" if previous_id else None, reinit="create_new",
            settings=wandb.Settings(**_CAPTURE_DISABLED),
        )  # fmt: skip
        return self._run.id

    def _log_settings(self, settings: dict[str, Any]) -> None:
        self._run.config.setdefaults(settings)

    def _log_epoch(self, epoch: int, values: dict[str, float]) -> None:
        for name in values:
            self._run.define_metric(name, step_metric="epoch")
        self._run.log({"epoch": epoch, **values})

    def _log_results(self, scores: dict[str, float], files: Sequence[Path], epoch: int) -> None:
        import wandb

        self._run.summary.update(scores)
        for file in files:
            if file.suffix == ".html":
                self._run.log({file.stem: wandb.Html(file.read_text(encoding="utf-8"), inject=False)})
            else:  # `save` alone creates a symlink, which breaks if the run is moved before it is synced
                (Path(self._run.dir) / file.name).write_bytes(file.read_bytes())
                self._run.save(Path(self._run.dir) / file.name, base_path=self._run.dir, policy="now")

    def _close_run(self, finished: bool) -> None:
        if not self._is_external_run:
            self._run.finish(exit_code=0 if finished else 1)
