"""The `preview` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from visionkit.cli import options
from visionkit.utils.output_files import FigureOutputFile


def preview_dataset(
    data: options.DataArgument,
    out: Annotated[Path, Option(metavar="FILE.png", help="The image file to write.")],
    recipe: Annotated[str | None, Option(help="Show this recipe's augmentations.")] = None,
    settings: options.SettingsOption = None,
    root: options.RootOption = None,
) -> None:
    """Plot sample images, optionally with a recipe's augmentations."""
    from visionkit.workflows.preview import create_preview

    output = FigureOutputFile(out, "preview")
    overrides = options.parse_settings(settings)
    output.save_figure(create_preview(data, recipe=recipe, settings=overrides, root=root))
    print(output.path)
