"""The `masks` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def check_masks(
    directory: Annotated[Path, Argument(metavar="DIR", help="Class directories of images and their masks.")],
    sheet: Annotated[Path | None, Option(metavar="FILE.png", help="Save a grid of image-mask pairs.")] = None,
    sort: Annotated[
        Path | None, Option(metavar="DIR", help="Copy into images/CLASS and masks/CLASS.")
    ] = None,
    blend: Annotated[
        Path | None, Option(metavar="DIR", help="Write images blended with their masks.")
    ] = None,
    alpha: Annotated[float, Option(min=0, max=1, help="The mask opacity for --blend.")] = 0.5,
) -> None:
    """Validate image-mask pairs, and sort, blend or plot them."""
    from visionkit.datasets.formats.mask_pairs import ImageMaskPair
    from visionkit.workflows.masks import process_masks

    def print_errors(pairs: list[ImageMaskPair]) -> None:
        errors = [f"{pair.image}: {pair.error}" for pair in pairs if pair.error]
        valid_count = len(pairs) - len(errors)
        print(f"{valid_count:,} of {len(pairs):,} images have matching masks.", *errors, sep="\n")

    process_masks(
        directory, print_errors, grid_path=sheet, sort_directory=sort, blend_directory=blend, alpha=alpha
    )
    if blend:
        print("Blended images leak the label through the lesion's location. Do not report metrics on them.")
