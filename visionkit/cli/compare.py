"""The `compare` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import visionkit


def compare_runs(
    runs: Annotated[
        list[Path], Argument(metavar="RUN...", help="Runs or evaluations. The first is the reference.")
    ],
    csv: Annotated[Path | None, Option(metavar="FILE", help="Also write the table as CSV.")] = None,
    latex: Annotated[Path | None, Option(metavar="FILE", help="Also write the table as LaTeX.")] = None,
    test: Annotated[bool, Option("--test", help="Use the test images even if all runs have folds.")] = False,
) -> None:
    """Compare runs, and test whether their metrics differ significantly."""
    comparison = visionkit.compare(runs, test=test)
    comparison.write(csv=csv, latex=latex)
    print(comparison)
