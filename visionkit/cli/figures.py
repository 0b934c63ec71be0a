"""The `figures` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import visionkit
from visionkit.cli import options


def save_figures(
    run: Annotated[Path, Argument(metavar="RUN", help="A run directory or an evaluation directory.")],
    data: options.RunDataOption = None,
) -> None:
    """Save every figure of the report as PDF and PNG, in RUN/figures."""
    print(*visionkit.figures(run, data=data), sep="\n")
