"""The `evaluate` command."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

import visionkit
from visionkit.cli import options
from visionkit.datasets.options import DatasetKeywords


@options.add_dataset_flags(unsupported={"level", "task", "order", "features"})
def evaluate_model(
    model: options.ModelArgument,
    data: options.DataArgument,
    out: Annotated[Path | None, Option(help="The output directory.  [default: RUN/evaluations/NAME]")] = None,
    keep_seen: Annotated[bool, Option("--keep-seen", help="Include the model's training images.")] = False,
    by: options.SubgroupOption = None,
    *,
    dataset_options: DatasetKeywords,
    device: options.DeviceOption = "auto",
    provider: options.ProviderOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Evaluate a model on a labelled dataset, and write a report."""
    run = visionkit.evaluate(
        model, data, out=out, keep_seen=keep_seen, by=by or (), device=device, provider=provider,
        **dataset_options
    )  # fmt: skip
    print(json.dumps(run.metrics) if as_json else run.summary())
