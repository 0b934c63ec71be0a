"""HTML tables for displaying results in a notebook."""

import html
from collections.abc import Iterable


def format_cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def format_html_table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    def format_row(tag: str, values: Iterable[object]) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(format_cell(value))}</{tag}>' for value in values)}</tr>"

    body = "".join(format_row("td", row) for row in rows)
    return f"<table><thead>{format_row('th', header)}</thead><tbody>{body}</tbody></table>"
