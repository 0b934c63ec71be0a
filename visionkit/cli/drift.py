"""The `drift` command."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import visionkit
from visionkit.cli import options

_DRIFT_EXIT_STATUS = 3


def detect_drift(
    model: options.ModelArgument,
    paths: options.PathsArgument,
    as_json: options.JsonOption = False,
    report: Annotated[
        Path | None, Option(metavar="FILE", help="Write an HTML report with the most shifted images.")
    ] = None,
    device: options.DeviceOption = "auto",
) -> None:
    """Test new images for drift. The exit status is 3 on drift."""
    result = visionkit.drift(model, paths, report=report, device=device)
    for path in result.unreadable:
        print(f"Cannot read {path}: it is skipped.", file=sys.stderr)
    print(json.dumps(result.to_dict()) if as_json else result.summary())
    if result.drifted or result.unreadable:
        raise Exit(_DRIFT_EXIT_STATUS if result.drifted else 1)
