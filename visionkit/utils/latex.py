"""LaTeX tables with escaped cell text."""

import re
from collections.abc import Sequence

_ESCAPE_SEQUENCES = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_ESCAPE_SEQUENCES |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}


def format_latex_table(cells: Sequence[Sequence[str]]) -> str:
    """Format `cells` as a `tabular` that requires no LaTeX package. The first row is the header."""
    header, *rows = (" & ".join(map(_escape_latex, row)) + r" \\" for row in cells)
    begin_command = rf"\begin{{tabular}}{{{'l' * len(cells[0])}}}"
    return "\n".join([begin_command, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"])


def _escape_latex(text: str) -> str:
    line = " ".join(text.splitlines())
    return re.sub(
        r"[\\~^<>|\[*&%$#_{}]", lambda match: _ESCAPE_SEQUENCES.get(match[0], f"\\{match[0]}"), line
    )
