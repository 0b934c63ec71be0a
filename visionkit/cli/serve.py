"""The `serve` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from visionkit.cli import options


def serve_model(
    model: options.ModelArgument,
    host: Annotated[str, Option(help="The bind address. There is no authentication.")] = "127.0.0.1",
    port: Annotated[int, Option(help="The port to listen on; 0 selects a free port.")] = 8000,
    feedback: Annotated[
        Path | None, Option(metavar="DIR", help="Store corrected images here, as a dataset for `update`.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Also accept this host name. May be repeated.")
    ] = None,
    max_megabytes: Annotated[float, Option(help="The maximum upload size.")] = 32,
    max_megapixels: Annotated[float, Option(help="The maximum image size.")] = 64,
    device: options.DeviceOption = "auto",
) -> None:
    """Serve POST /predict, and a page to test and correct predictions."""
    from visionkit.deploy import server

    server.serve(
        model, host=host, port=port, feedback=feedback, allowed_hosts=allow_host or (),
        limits=server.Limits(max_megabytes, max_megapixels), device=device,
    )  # fmt: skip
