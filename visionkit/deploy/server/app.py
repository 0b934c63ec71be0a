"""Creation and startup of the inference server."""

from __future__ import annotations

import ipaddress
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from visionkit.deploy.loader import load
from visionkit.deploy.predictor import Predictor
from visionkit.utils import progress
from visionkit.web.launcher import (
    BackgroundServer,
    bind_socket,
    describe_listener,
    require_packages,
    run_server,
)
from visionkit.web.limits import Limits

if TYPE_CHECKING:
    from fastapi import FastAPI


def create_app(
    model: str | os.PathLike[str] | Predictor,
    *,
    feedback: str | os.PathLike[str] | None = None,
    allowed_hosts: Sequence[str] = (),
    limits: Limits | None = None,
    device: str = "auto",
) -> FastAPI:
    """Create the ASGI application, to run or mount in another server. See `serve` for the arguments."""
    require_packages("Serving", "fastapi", "prometheus-client", "python-multipart", "uvicorn")
    from visionkit.deploy.server.api import build_api
    from visionkit.deploy.server.service import PredictionService

    predictor = model if isinstance(model, Predictor) else load(model, device=device)
    feedback_directory = None if feedback is None else Path(feedback).expanduser()
    return build_api(PredictionService(predictor, feedback_directory, limits or Limits()), allowed_hosts)


def serve(
    model: str | os.PathLike[str] | Predictor,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    feedback: str | os.PathLike[str] | None = None,
    allowed_hosts: Sequence[str] = (),
    limits: Limits | None = None,
    device: str = "auto",
) -> BackgroundServer | None:
    """Serve the model over HTTP until interrupted.

    In a running event loop, as in a notebook, start the server in the background and return it.

    Args:
        model: A run directory, an export, or a `Predictor` returned by `load`.
        host: The bind address. There is no authentication, so a non-loopback address exposes the model.
        port: The TCP port; 0 selects a free port.
        feedback: The directory that stores corrections as a dataset. If None, no upload is stored.
        allowed_hosts: Accepted host names, in addition to `localhost` and IP addresses.
        limits: The upload limits.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
    """
    with bind_socket(host, port) as listener:
        app = create_app(
            model, feedback=feedback, allowed_hosts=[host, *allowed_hosts], limits=limits, device=device
        )
        progress.log_message(f"Serving on {describe_listener(listener)}")
        if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            actions = "use the model" if feedback is None else "use the model and save feedback"
            progress.log_message(f"Warning: no authentication; anyone who can reach this port can {actions}.")
        return run_server(app, listener)
