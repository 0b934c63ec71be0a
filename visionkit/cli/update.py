"""The `update` command."""

import visionkit
from visionkit.cli import options
from visionkit.datasets.options import CASE_OPTIONS, DatasetKeywords


@options.add_dataset_flags(unsupported={"split", "level", "task", "order", "normal", *CASE_OPTIONS})
def update_model(
    run: options.ParentRunArgument,
    data: options.DataArgument,
    out: options.OutputRunOption,
    epochs: options.EpochsOption = None,
    lr: options.LearningRateOption = None,
    settings: options.SettingsOption = None,
    *,
    dataset_options: DatasetKeywords,
    old_data: options.OldDataOption = None,
    device: options.DeviceOption = "auto",
    resume: options.ResumeOption = False,
) -> None:
    """Train on new or corrected examples, and compare with the old run."""
    updated_run = visionkit.update(
        run, data, out, epochs=epochs, lr=lr, settings=options.parse_settings(settings), old_data=old_data,
        device=device, resume=resume, **dataset_options
    )  # fmt: skip
    options.print_on_rank_zero(updated_run.summary())
