"""The HTML report of a drift test."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from visionkit.report.content import THUMBNAIL_SIZE
from visionkit.report.media import encode_image_url
from visionkit.report.task_report import TEMPLATE_DIRECTORY
from visionkit.utils.display_names import create_path_formatter

GENERATOR_TAG = "visionkit drift report"


def render_drift_report(
    summary: str, checks: Sequence[Any], pixels_by_path: Mapping[str, np.ndarray]
) -> bytes:
    """Return the page, given the `DriftCheck`s and the (height, width, channels) most shifted images."""
    environment = Environment(
        loader=FileSystemLoader(TEMPLATE_DIRECTORY), autoescape=True, undefined=StrictUndefined
    )
    format_path = create_path_formatter(pixels_by_path)
    images = [
        (format_path(path), encode_image_url(pixels_by_path.get, THUMBNAIL_SIZE, path))
        for path in pixels_by_path
    ]
    title, *details = (line for line in summary.splitlines() if not line.startswith(" "))
    html = environment.get_template("drift.html").render(
        generator=GENERATOR_TAG, title=title, details=details, checks=checks, images=images
    )
    return html.encode(errors="replace")  # file names can contain surrogates
