"""The `distill` command."""

from typing import Annotated

from typer import Option

import visionkit
from visionkit.cli import options


def distill_model(
    run: options.ParentRunArgument,
    out: options.OutputRunOption,
    model: Annotated[
        str | None, Option(help="The student. See `list models`.  [default: mobilenet_covariance]")
    ] = None,
    unlabelled: options.UnlabelledOption = None,
    max_size: options.MaxSizeOption = None,
    max_latency: options.MaxLatencyOption = None,
    epochs: options.EpochsOption = None,
    lr: options.LearningRateOption = None,
    image_size: Annotated[int | None, Option(help="The student's input size in pixels.")] = None,
    settings: options.SettingsOption = None,
    old_data: options.OldDataOption = None,
    device: options.DeviceOption = "auto",
    resume: options.ResumeOption = False,
) -> None:
    """Train a small, fast model to match a run's predictions."""
    student_run = visionkit.distill(
        run, out, model=model, unlabelled=unlabelled, epochs=epochs, lr=lr, image_size=image_size,
        max_size=max_size, max_latency=max_latency,
        settings=options.parse_settings(settings), old_data=old_data, device=device, resume=resume,
    )  # fmt: skip
    options.print_on_rank_zero(student_run.summary())
