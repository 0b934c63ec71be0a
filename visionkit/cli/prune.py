"""The `prune` command."""

from typing import Annotated

from typer import Option

import visionkit
from visionkit.cli import options


def prune_model(
    run: options.ParentRunArgument,
    out: options.OutputRunOption,
    keep: Annotated[float, Option(metavar="FRACTION", help="The fraction of operations to keep.")] = 0.5,
    epochs: options.EpochsOption = None,
    lr: options.LearningRateOption = None,
    settings: options.SettingsOption = None,
    old_data: options.OldDataOption = None,
    device: options.DeviceOption = "auto",
    resume: options.ResumeOption = False,
) -> None:
    """Prune a model's channels, and fine-tune it to recover accuracy."""
    pruned_run = visionkit.prune(
        run, out, keep=keep, epochs=epochs, lr=lr, settings=options.parse_settings(settings),
        old_data=old_data, device=device, resume=resume,
    )  # fmt: skip
    options.print_on_rank_zero(pruned_run.summary())
