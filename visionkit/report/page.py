"""Rendering of the report's Jinja templates to an HTML file."""

import os
import re
from collections import defaultdict
from functools import cache, partial
from itertools import count
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from jinja2.utils import Namespace
from markupsafe import Markup

from visionkit.report import selection
from visionkit.report.content import LARGE_IMAGE_SIZE, THUMBNAIL_SIZE, ReportContent
from visionkit.report.diagnostics import collect_warnings
from visionkit.report.error_selection import create_duplicate_tags, order_errors, select_heatmap_errors
from visionkit.report.glossary import HEATMAP_METHOD_DEFINITIONS
from visionkit.report.image_budget import ImageBudget, build_galleries
from visionkit.report.leaderboard import format_leaderboard_rows
from visionkit.report.task_report import TEMPLATE_DIRECTORY, create_task_report
from visionkit.utils import formatting
from visionkit.utils.display_names import create_path_formatter
from visionkit.utils.storage import write_atomically

MAX_PAGE_BYTES = 10_000_000
_RESERVED_TEXT_BYTES = 1_000_000


def write_report(path: str | os.PathLike[str], content: ReportContent) -> None:
    """Write `content` to `path` as a single HTML file without network requests or scripts."""
    # Imported lazily, so that constructing a `ReportContent` does not import matplotlib.
    from visionkit.report import media
    from visionkit.report.figures import FIGURE_BUILDERS

    @cache
    def get_figure_url(name: str) -> str | None:
        figure = FIGURE_BUILDERS[name](content)
        return media.encode_figure_url(figure) if figure else None

    def encode_heatmaps(examples: list[selection.PredictionExample]) -> list[str]:
        heatmap_rows = (
            selection.compute_example_heatmaps(content.results, examples) if content.results else []
        )
        return [media.encode_heatmap_url(image, heatmap) for _, image, heatmap in heatmap_rows]

    heatmap_errors = select_heatmap_errors(content)
    error_heatmaps = encode_heatmaps(heatmap_errors)
    errors = order_errors(content, heatmap_errors if error_heatmaps else [])
    exemplars = selection.list_exemplars(content)
    environment = _create_environment(content)
    environment.globals.update(
        get_figure_url=get_figure_url,
        leaderboard_rows=format_leaderboard_rows(content.leaderboard, content.task),
        errors=errors,
        duplicate_tags=create_duplicate_tags(content),
        error_heatmaps=error_heatmaps,
        color_key_url=media.encode_color_key_url(),
        heatmap_method_definitions=HEATMAP_METHOD_DEFINITIONS,
        exemplar_heatmaps=encode_heatmaps(exemplars),
    )
    get_thumbnail_url = cache(partial(media.encode_image_url, content.picture, THUMBNAIL_SIZE))
    get_large_image_url = cache(partial(media.encode_image_url, content.large_image_lookup, LARGE_IMAGE_SIZE))
    galleries = build_galleries(content, errors)
    max_image_bytes = MAX_PAGE_BYTES - _RESERVED_TEXT_BYTES
    while True:  # repeats only if the text exceeds `_RESERVED_TEXT_BYTES`
        budget = ImageBudget(galleries, max_image_bytes, get_thumbnail_url, get_large_image_url)
        state = Namespace(heading=None, image_numbers=defaultdict(lambda: count(1)))
        html = environment.get_template("page.html").render(budget=budget, state=state)
        # File names can contain surrogates, which are not valid in UTF-8.
        page = html.encode(errors="replace")
        if len(page) < MAX_PAGE_BYTES or max_image_bytes <= 0:
            break
        max_image_bytes -= len(page) - MAX_PAGE_BYTES + _RESERVED_TEXT_BYTES
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_atomically(Path(path), page)


def _create_environment(content: ReportContent) -> Environment:
    task_report = create_task_report(content.task)
    environment = Environment(
        loader=FileSystemLoader([*task_report.template_directories, TEMPLATE_DIRECTORY]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    format_path = create_path_formatter(selection.iterate_paths(content))
    environment.filters.update(
        percent=formatting.format_percent,
        format_interval=formatting.format_interval,
        format_count=formatting.format_count,
        shorten=formatting.shorten_text,
        quote=formatting.quote_name,
        format_list=formatting.format_list,
        insert_word_breaks=_insert_word_breaks,
        format_path=lambda path: formatting.shorten_text(format_path(path), 200),
        capitalize_first=formatting.capitalize_first_letter,
        format_integer="{:,}".format,
    )
    environment.globals.update(
        content=content, warnings=collect_warnings(content), selection=selection, task=content.task
    )
    environment.globals.update(task_report=task_report, text=task_report.text, unit=content.unit)
    return environment


def _insert_word_breaks(name: str) -> Markup:
    """Insert `<wbr>` after each `_` and `|` in a long `name`, so that it can wrap there."""
    return Markup("<wbr>").join(re.split(r"(?<=[_|])(?=[^_])", name) if len(name) > 16 else [name])
