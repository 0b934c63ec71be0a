"""The `update` workflow: continued training of a run on new or corrected examples."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

from visionkit.datasets.options import CASE_OPTIONS, DatasetKeywords, check_keywords
from visionkit.engine.distributed import DistributedContext
from visionkit.models.runtime.devices import select_and_log_device
from visionkit.pipeline.execution import execute_job, lock_run_directory
from visionkit.pipeline.run import Run
from visionkit.provenance.parent_run import ParentRun
from visionkit.runs import RunDirectory
from visionkit.search.continuation.recipes import collect_overrides, format_repeat_command
from visionkit.search.continuation.update import build_update_job


def update(
    run: str | os.PathLike[str],
    data: Any,
    out: str | os.PathLike[str],
    *,
    epochs: int | None = None,
    lr: float | None = None,
    settings: Mapping[str, Any] | None = None,
    old_data: Any = None,
    device: str = "auto",
    resume: bool = False,
    **options: Unpack[DatasetKeywords],
) -> Run:
    """Continue training from a run's weights, on its images plus new or corrected images.

    The validation and test splits are preserved, and their duplicates are excluded from training. Both
    models are evaluated on the original test split.

    Args:
        run: A trained run directory. It is not modified.
        data: Any dataset that `train` accepts, or the server's feedback directory. One image is enough, and
            its class may be new. If it duplicates an existing image, its label takes precedence.
        out: The output run directory.
        epochs: The total number of epochs over all stages.
        lr: The learning rate.
        settings: Recipe overrides for the new run, by dotted key.
        old_data: The new directory of the run's images, or the dataset itself if it was in memory.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
        resume: Resume the interrupted run in `out`. Pass the same arguments as before.
        **options: The dataset options in `DatasetKeywords`, except `split`, `level` and `task`. `label` and
            `group` default to those of `run`.
    """
    keywords = check_keywords(
        "update", options, unsupported={"split", "level", "task", "order", "normal", *CASE_OPTIONS}
    )
    directory = RunDirectory(Path(out).expanduser())
    torch_device = select_and_log_device(device)
    parent = ParentRun(run, directory, collect_overrides(epochs, lr, settings))
    with lock_run_directory(directory, DistributedContext(torch_device), resume=resume):
        job, origin = build_update_job(parent, data, old_data, torch_device, **keywords)
        if isinstance(data, str | os.PathLike):
            command = format_repeat_command(
                ["update", parent.directory, data], directory, parent.overrides, **keywords, old_data=old_data
            )
            origin = dataclasses.replace(origin, command=command)
        return execute_job(job, directory, origin, resume=resume)
