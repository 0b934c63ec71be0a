"""The `review` workflow: a local web page for annotating images. Requires the `serve` extra."""

import os
from pathlib import Path
from typing import Unpack

from visionkit.datasets.options import CASE_OPTIONS, DatasetKeywords, DatasetOptions, check_keywords
from visionkit.utils import progress
from visionkit.web.launcher import (
    BackgroundServer,
    bind_socket,
    describe_listener,
    require_packages,
    run_server,
)


def review(
    data: str | os.PathLike[str] | None = None,
    *,
    labels: str | os.PathLike[str],
    unlabelled: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | None = None,
    port: int = 8001,
    device: str = "auto",
    **options: Unpack[DatasetKeywords],
) -> Path | BackgroundServer:
    """Serve the review page on localhost until interrupted, and return the path of the manifest.

    In a running event loop, as in a notebook, start the server in the background and return it.

    Args:
        data: A partly or fully labelled directory, archive or table. It is not modified.
        labels: The CSV manifest that every edit is saved to, and that `train` accepts. If it exists, the
            session resumes from it.
        unlabelled: A directory of additional, unlabelled images.
        model: A run or export that provides initial predictions and flags uncertain or OOD images.
        port: The TCP port; 0 selects a free port.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
        **options: The dataset options in `DatasetKeywords`.
    """
    dataset_options = DatasetOptions(
        **check_keywords("review", options, unsupported={"order", "normal", *CASE_OPTIONS})
    )
    require_packages("The review page", "fastapi", "uvicorn")
    from visionkit.annotation.api import build_review_api
    from visionkit.annotation.loader import open_review_session

    with bind_socket("127.0.0.1", port) as listener:
        session = open_review_session(
            data, labels, unlabelled=unlabelled, model=model, dataset_options=dataset_options, device=device
        )
        progress.log_message(
            f"Reviewing on {describe_listener(listener)}. Every action is saved to {labels}."
        )
        background_server = run_server(build_review_api(session), listener)
    return background_server or Path(labels).expanduser()
