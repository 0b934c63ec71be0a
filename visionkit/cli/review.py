"""The `review` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

import visionkit
from visionkit.cli import options
from visionkit.datasets.options import CASE_OPTIONS, DatasetKeywords


@options.add_dataset_flags(unsupported={"order", "normal", *CASE_OPTIONS})
def review_images(
    labels: Annotated[Path, Option(metavar="FILE.csv", help="The manifest that every action is saved to.")],
    data: options.OptionalDataArgument = None,
    unlabelled: options.UnlabelledOption = None,
    model: Annotated[Path | None, Option(metavar="RUN", help="Review this model's predictions.")] = None,
    port: Annotated[int, Option(help="The port to listen on; 0 selects a free port.")] = 8001,
    *,
    dataset_options: DatasetKeywords,
    device: options.DeviceOption = "auto",
) -> None:
    """Annotate images and correct labels on a local web page."""
    visionkit.review(
        data, labels=labels, unlabelled=unlabelled, model=model, port=port, device=device, **dataset_options
    )
