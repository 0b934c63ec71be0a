"""The `train` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

import visionkit
from visionkit.cli import options
from visionkit.datasets.options import DatasetKeywords
from visionkit.utils.time_limit import TimeLimit, parse_duration


@options.add_dataset_flags()
def train_model(
    data: options.DataArgument,
    out: Annotated[Path, Option(metavar="RUN", help="The directory for the model and its results.")],
    recipe: Annotated[str | None, Option(help="A built-in name or a TOML file.  [default: auto]")] = None,
    model: Annotated[str | None, Option(help="See `list models`.")] = None,
    finetune: Annotated[
        bool, Option("--finetune", help="Fine-tune the backbone. With --model RUN, start from its head.")
    ] = False,
    candidates: Annotated[
        str | None,
        Option(metavar="NAME,...", help="What the search evaluates, such as auto,timm/efficientnet_b0."),
    ] = None,
    time_limit: Annotated[
        str | None, Option(metavar="DURATION", help="The wall-clock limit of the whole run, such as 5m.")
    ] = None,
    max_size: options.MaxSizeOption = None,
    max_latency: options.MaxLatencyOption = None,
    unlabelled: options.UnlabelledOption = None,
    loss: Annotated[str | None, Option(help="See `list losses`.")] = None,
    epochs: options.EpochsOption = None,
    lr: options.LearningRateOption = None,
    batch_size: Annotated[int | None, Option(help="The total batch size over all processes.")] = None,
    image_size: Annotated[int | None, Option(help="The model's input size in pixels.")] = None,
    seed: Annotated[int | None, Option(help="The training seed. The split uses --set split.seed=N.")] = None,
    folds: Annotated[
        str | None, Option(metavar="K|COLUMN", help="Cross-validate with K folds, or one per column value.")
    ] = None,
    by: options.SubgroupOption = None,
    settings: options.SettingsOption = None,
    *,
    dataset_options: DatasetKeywords,
    device: options.DeviceOption = "auto",
    resume: options.ResumeOption = False,
) -> None:
    """Audit and split a dataset, then train, test and report on a model."""
    limit = None if time_limit is None else TimeLimit(parse_duration(time_limit))  # before torch is imported
    overrides = options.parse_settings(settings)
    run = visionkit.train(
        data, out, recipe=recipe, model=model, finetune=finetune, loss=loss, epochs=epochs, lr=lr,
        batch_size=batch_size, image_size=image_size, seed=seed, by=by, candidates=candidates,
        folds=int(folds) if folds and folds.lstrip("-").isdecimal() else folds, settings=overrides,
        max_size=max_size, max_latency=max_latency,
        unlabelled=unlabelled, time_limit=limit, device=device, resume=resume, **dataset_options
    )  # fmt: skip
    options.print_on_rank_zero(run.summary())
