"""Escaping, truncation and font selection for user-supplied text in figures."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable
from functools import cache
from itertools import accumulate

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font


def measure_text_width(text: str) -> int:
    """Return the display width of `text`, counting East Asian wide characters as 2."""
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


def sanitize_text(name: object, max_width: int) -> str:
    """Escape `name` as one line of up to `max_width` columns, eliding the middle to keep both ends."""
    normalized_name = unicodedata.normalize("NFC", " ".join(str(name).split()))
    text = "".join(char if char.isprintable() else "\ufffd" for char in normalized_name)
    if measure_text_width(text) > max_width:
        prefix = _truncate_to_width(text, max_width // 2)
        suffix = _truncate_to_width(text[::-1], (max_width - 1) // 2)[::-1]
        text = f"{prefix}…{suffix}"
    return text.replace("$", r"\$")


def wrap_text(name: object, max_width: int, max_lines: int) -> str:
    """Escape `name` as lines of up to `max_width` columns, eliding the middle if `max_lines` is too few."""
    for total_width in range(max_width * max_lines, 0, -1):
        text = sanitize_text(name, total_width).replace(r"\$", "$")
        line_length = max_width * len(text) // (measure_text_width(text) or 1)
        # A tab permits a line break after a separator, and is removed afterwards.
        text = re.sub(r"([|_])", "\\1\t", text) if len(text) > line_length else text
        lines = textwrap.wrap(text, line_length or 1, expand_tabs=False, replace_whitespace=False)
        if len(lines) <= max_lines:
            break
    return "\n".join(lines).replace("\t", "").replace("$", r"\$")


def select_font_families(texts: Iterable[str]) -> list[str]:
    """Return installed font families that together cover as many characters of `texts` as possible."""
    families = ["sans-serif"]
    missing_code_points = {ord(char) for text in texts for char in text if not char.isascii()}
    for family, path in _list_installed_fonts():
        if not missing_code_points:
            break
        font = FT2Font(path)
        if supported_code_points := set(filter(font.get_char_index, missing_code_points)):
            families.append(family)
            missing_code_points -= supported_code_points
    return families


def _truncate_to_width(text: str, max_width: int) -> str:
    prefix_widths = accumulate(map(measure_text_width, text))
    return text[: sum(width <= max_width for width in prefix_widths)]


@cache
def _list_installed_fonts() -> list[tuple[str, str]]:
    """Return (family, path) pairs of regular fonts: DejaVu Sans, other sans-serif fonts, then the rest."""
    path_by_family = {
        font.name: font.fname
        for font in font_manager.fontManager.ttflist
        # The Last Resort font maps every character to a placeholder glyph.
        if font.style == "normal" and font.weight in (300, 400, 500) and "Last" not in font.name
    }
    return sorted(
        path_by_family.items(), key=lambda item: (item[0] != "DejaVu Sans", "Sans" not in item[0], item[0])
    )
