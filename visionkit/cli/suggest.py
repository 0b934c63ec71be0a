"""The `suggest` command."""

from typing import Annotated

from typer import Option

import visionkit
from visionkit.cli import options
from visionkit.datasets.options import CASE_OPTIONS, DatasetKeywords


@options.add_dataset_flags(unsupported={"group", "order", "normal", *CASE_OPTIONS})
def suggest_images(
    data: options.OptionalDataArgument = None,
    unlabelled: options.UnlabelledOption = None,
    count: Annotated[int, Option(metavar="N", help="The number of images to suggest.")] = 20,
    *,
    dataset_options: DatasetKeywords,
    device: options.DeviceOption = "auto",
) -> None:
    """Print the paths of the next images to label (active learning)."""
    for path in visionkit.suggest(data, unlabelled, count, device=device, **dataset_options):
        print(path)
