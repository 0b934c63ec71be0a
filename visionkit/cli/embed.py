"""The `embed` command."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import visionkit
from visionkit.cli import options


def embed_images(
    model: options.ModelArgument,
    paths: options.PathsArgument,
    out: Annotated[
        Path, Option(metavar="FILE.npz", help="The output, with arrays `paths` and `embeddings`.")
    ],
    device: options.DeviceOption = "auto",
    provider: options.ProviderOption = None,
    exact: options.ExactOption = True,
) -> None:
    """Write each image's embedding. The exit status is 1 if any image is unreadable."""
    from visionkit.workflows.embed import embed_files

    predictor = visionkit.load(model, device=device, provider=provider, exact=exact)
    (image_count, embedding_dim), errors = embed_files(predictor, paths, out)
    for error in errors:
        print(error, file=sys.stderr)
    print(f"{out}: {image_count:,} x {embedding_dim:,} embeddings")
    if errors:
        raise Exit(1)
