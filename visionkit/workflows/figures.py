"""The `figures` workflow: export of a run's figures and tables for publication."""

import os
from pathlib import Path
from typing import Any

import matplotlib

from visionkit.pipeline.stored_content import load_report_content
from visionkit.plots.style import add_footnote
from visionkit.report.figures import FIGURE_BUILDERS
from visionkit.report.paper_tables import TABLE_NAMES, build_paper_tables
from visionkit.runs import RunDirectory
from visionkit.utils.csv_files import encode_csv, format_csv
from visionkit.utils.latex import format_latex_table
from visionkit.utils.output_files import OutputFile, create_content_matcher

_CREATOR_TAG = "visionkit figure"
_TABLE_HEADER_PATTERN = rb"(?m)^(\xef\xbb\xbf)?Answers(,| & )Cases(,| & )"
_METADATA_BY_FORMAT: dict[str, dict[str, Any]] = {"pdf": {"CreationDate": None}, "png": {}}
# Type 42 is TrueType. Many journals reject matplotlib's default, Type 3.
_PUBLICATION_RC_PARAMS: Any = {"pdf.fonttype": 42, "savefig.dpi": 300, "savefig.bbox": "tight"}


def figures(run: str | os.PathLike[str], *, data: Any = None) -> list[Path]:
    """Save every report figure in the run's `figures` directory, as PDF and as PNG at 300 dpi.

    The metrics are also saved there, as CSV and LaTeX tables. Charts require only the run's files; image
    grids are drawn only if the images are available.

    Args:
        run: A run or evaluation directory.
        data: The run's images, if they have moved: a directory, or any dataset that `train` accepts.

    Returns:
        The paths of the written files.
    """
    run_directory = RunDirectory(Path(run).expanduser())
    output_directory = run_directory.path / "figures"
    is_figure = create_content_matcher(_CREATOR_TAG.encode())
    is_table = create_content_matcher(_TABLE_HEADER_PATTERN)
    figure_files = {
        name: [
            OutputFile(output_directory / f"{name}.{extension}", "figure", is_figure)
            for extension in _METADATA_BY_FORMAT
        ]
        for name in FIGURE_BUILDERS
    }
    table_files = {
        name: [
            OutputFile(output_directory / f"{name}.{extension}", "table", is_table)
            for extension in ("csv", "tex")
        ]
        for name in TABLE_NAMES
    }
    content = load_report_content(run_directory, data)
    written_paths = []
    for name, build_figure in FIGURE_BUILDERS.items():
        if (figure := build_figure(content)) is None:
            continue
        if content.score_caveat:  # the figure may be published without the report
            add_footnote(figure, f"Scores are {content.score_caveat}.")
        for output, (suffix, metadata) in zip(figure_files[name], _METADATA_BY_FORMAT.items(), strict=True):
            with matplotlib.rc_context(_PUBLICATION_RC_PARAMS), output.stage_write() as temporary_path:
                figure.savefig(temporary_path, format=suffix, metadata={"Creator": _CREATOR_TAG, **metadata})
            written_paths.append(output.path)
    for name, rows in build_paper_tables(content).items():
        csv_content = encode_csv(format_csv(rows[0], rows[1:]))
        latex_content = f"{format_latex_table(rows)}\n".encode(errors="replace")
        for output, table_content in zip(table_files[name], (csv_content, latex_content), strict=True):
            output.write_bytes(table_content)
            written_paths.append(output.path)
    return written_paths
