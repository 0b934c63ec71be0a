"""The `export` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import visionkit
from visionkit.cli import options


def export_model(
    run: Annotated[Path, Argument(metavar="RUN", help="A run directory.")],
    out: Annotated[Path, Option(metavar="PATH", help="A file such as model.onnx, or a directory for timm.")],
    precision: Annotated[
        str | None,
        Option(metavar="fp32|fp16|int8", help="The numeric precision.  [default: the run's, or fp32]"),
    ] = None,
    format: Annotated[
        str | None, Option(metavar="NAME", help="See `list exporters`.  [default: from PATH's suffix]")
    ] = None,
    data: options.RunDataOption = None,
    root: options.RootOption = None,
    hashes: Annotated[
        bool, Option(help="Include perceptual hashes of the training images, for `evaluate`.")
    ] = True,
) -> None:
    """Export a self-contained model file, verified against the run."""
    result = visionkit.export(
        run, out, precision=precision, format=format, data=data, root=root, hashes=hashes
    )
    print(result.summary())
