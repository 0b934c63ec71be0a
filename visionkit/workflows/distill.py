"""The `distill` workflow: training of a small student on a run's outputs."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from visionkit.datasets.unlabelled import list_directory_images
from visionkit.engine.distributed import DistributedContext
from visionkit.errors import OptionError
from visionkit.models.runtime.devices import select_and_log_device
from visionkit.pipeline.execution import execute_job, lock_run_directory
from visionkit.pipeline.run import Run
from visionkit.provenance.parent_run import ParentRun
from visionkit.recipes.overrides import drop_none_values
from visionkit.runs import RunDirectory
from visionkit.search.continuation.recipes import collect_overrides, format_repeat_command
from visionkit.search.cost import CostModel
from visionkit.search.distillation.job import build_student_job
from visionkit.search.distillation.recipes import resolve_student_recipe
from visionkit.utils.quantities import parse_export_limits


def distill(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    model: str | None = None,
    unlabelled: str | os.PathLike[str] | None = None,
    max_size: float | str | None = None,
    max_latency: float | str | None = None,
    epochs: int | None = None,
    lr: float | None = None,
    image_size: int | None = None,
    settings: Mapping[str, Any] | None = None,
    old_data: Any = None,
    device: str = "auto",
    resume: bool = False,
) -> Run:
    """Train a small student to match a run's outputs, and compare both models on the run's test split.

    Args:
        run: A trained run directory, the teacher. It is not modified.
        out: The output run directory.
        model: The student, a registered model name. Defaults to `mobilenet_covariance`.
        unlabelled: A directory of unlabelled images, on which the student also learns from the teacher.
            Defaults to the teacher's.
        max_size: The maximum size of the export, in megabytes or as text such as `10MB`.
        max_latency: The export's maximum time for an image on one core, in milliseconds or as `10ms`.
        epochs: The total number of epochs over all stages.
        lr: The learning rate.
        image_size: The student's input size in pixels.
        settings: Recipe overrides for the new run, by dotted key.
        old_data: The new directory of the run's images, or the dataset itself if it was in memory.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
        resume: Resume the interrupted run in `out`.
    """
    if not isinstance(model, str | None):
        raise OptionError(f"`model` must be a registered name; got {type(model).__name__}. Register yours.")
    if unlabelled is not None:
        list_directory_images(unlabelled)  # fail before the teacher's images are read
    overrides = drop_none_values(model=model, unlabelled=unlabelled, **{"preprocessing.size": image_size})
    overrides |= parse_export_limits(max_size, max_latency) | collect_overrides(epochs, lr, settings)
    run_directory = RunDirectory(Path(out).expanduser())
    torch_device = select_and_log_device(device)
    context = DistributedContext(torch_device)
    teacher = ParentRun(run, run_directory, {})
    with lock_run_directory(run_directory, context, resume=resume):
        recipe = context.run_on_rank_zero(lambda: resolve_student_recipe(teacher, overrides, run_directory))
        job, origin = build_student_job(teacher, recipe, old_data, CostModel(torch_device))
        command = format_repeat_command(
            ["distill", teacher.directory], run_directory, overrides, old_data=old_data
        )
        return execute_job(job, run_directory, dataclasses.replace(origin, command=command), resume=resume)
