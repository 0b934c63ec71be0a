"""The `prune` workflow: structured pruning followed by recovery training."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from visionkit.engine.distributed import DistributedContext
from visionkit.errors import OptionError
from visionkit.models.runtime.devices import select_and_log_device
from visionkit.pipeline.execution import execute_job, lock_run_directory
from visionkit.pipeline.run import Run
from visionkit.provenance.parent_run import ParentRun
from visionkit.runs import RunDirectory
from visionkit.search.continuation.prune import build_prune_job
from visionkit.search.continuation.recipes import collect_overrides, format_repeat_command


def prune(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    keep: float = 0.5,
    epochs: int | None = None,
    lr: float | None = None,
    settings: Mapping[str, Any] | None = None,
    old_data: Any = None,
    device: str = "auto",
    resume: bool = False,
) -> Run:
    """Prune channels from a run's model, fine-tune it on the run's split, and test both models.

    Requires the `prune` extra. Loading, exporting and updating the pruned run do not.

    Args:
        run: A trained run directory. It is not modified.
        out: The output run directory.
        keep: The maximum fraction of the model's multiply-adds that remain.
        epochs: The number of recovery epochs. Without it or `lr`, a cross-fitted run only refits its head.
        lr: The learning rate of the recovery training.
        settings: Recipe overrides for the new run, by dotted key.
        old_data: The new directory of the run's images, or the dataset itself if it was in memory.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
        resume: Resume the interrupted run in `out`. Pass the same arguments as before.
    """
    if not 0 < keep < 1:
        raise OptionError(f"`keep`, the fraction of operations to retain, must be in (0, 1); got {keep}.")
    run_directory = RunDirectory(Path(out).expanduser())
    torch_device = select_and_log_device(device)
    parent = ParentRun(run, run_directory, collect_overrides(epochs, lr, settings))
    with lock_run_directory(run_directory, DistributedContext(torch_device), resume=resume):
        job, origin = build_prune_job(parent, keep, old_data, torch_device)
        command = format_repeat_command(
            ["prune", parent.directory], run_directory, parent.overrides, keep=keep, old_data=old_data
        )
        return execute_job(job, run_directory, dataclasses.replace(origin, command=command), resume=resume)
