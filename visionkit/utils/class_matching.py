"""Matching of names to a list of classes.

A name resolves to the first class that it equals:

1. exactly, so coexisting classes, such as `glass` and `glasses`, stay distinct;
2. ignoring letter case, whitespace and the number format (`1.0` is `1`);
3. as singular and plural.

`Tolerance` states which of these differences are ignored for each origin of a name.
"""

import enum
import re
import unicodedata
from collections.abc import Sequence

from visionkit.errors import OptionError
from visionkit.utils.csv_files import normalize_number

# Control characters, surrogates and line breaks; and bidirectional formatting characters.
_INVALID_CATEGORIES = {"Cc", "Cs", "Zl", "Zp"}
_INVALID_DIRECTIONS = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


class Tolerance(enum.Flag):
    """The differences between a name and its class that are ignored.

    Attributes:
        LABEL: For a label that the user enters in `serve` or `review`.
        CLASS_DEFINITION: For a class that is explicitly created, renamed or imported. Plurals and
            single-letter case (`A` and `a` in handwriting datasets) remain distinct.
        PATH: For directory and file names, in which `1.jpg` must not resolve to the class `1.0`.
    """

    WORD_CASE = enum.auto()
    SINGLE_LETTER_CASE = enum.auto()
    WHITESPACE = enum.auto()
    NUMBER_FORMAT = enum.auto()
    PLURAL = enum.auto()

    LABEL = WORD_CASE | SINGLE_LETTER_CASE | WHITESPACE | NUMBER_FORMAT | PLURAL
    CLASS_DEFINITION = WORD_CASE | WHITESPACE | NUMBER_FORMAT
    PATH = WORD_CASE | SINGLE_LETTER_CASE | PLURAL


class ClassMatcher:
    """An index of `classes`. Its `aliases` map each accepted form of a name to the class."""

    def __init__(self, classes: Sequence[str], tolerance: Tolerance = Tolerance.LABEL) -> None:
        self._tolerance = tolerance
        self.aliases = {unicodedata.normalize("NFC", name): name for name in classes}
        for name in classes:
            self.aliases.setdefault(self._normalize_name(name), name)
        if Tolerance.PLURAL in tolerance:
            for name in classes:
                for form in _list_inflections(self._normalize_name(name)):
                    self.aliases.setdefault(form, name)

    def find_class(self, name: str) -> str | None:
        """Return the class that `name` resolves to, or None."""
        exact_match = self.aliases.get(unicodedata.normalize("NFC", name))
        return exact_match or self.aliases.get(self._normalize_name(name))

    def resolve_label(self, label: str) -> str:
        """Return the class that `label` resolves to, or else `label` as the valid name of a new class."""
        if existing_class := self.find_class(label):
            return existing_class
        name = unicodedata.normalize("NFC", label.strip())
        if not _normalize_whitespace(name) or any(map(_is_invalid_character, name)):
            raise OptionError(f"the label must be one line of visible text; got {label[:100]!r}")
        return name

    def _normalize_name(self, name: str) -> str:
        name = unicodedata.normalize("NFC", name)
        if Tolerance.WHITESPACE in self._tolerance:
            name = _normalize_whitespace(name)
        if (Tolerance.WORD_CASE if len(name) > 1 else Tolerance.SINGLE_LETTER_CASE) in self._tolerance:
            name = name.casefold()
        return normalize_number(name) if Tolerance.NUMBER_FORMAT in self._tolerance else name


def _list_inflections(word: str) -> list[str]:
    forms = (word + "s", word.removesuffix("s"), word.removesuffix("es"), re.sub("ies$", "y", word))
    return [form for form in forms if len(form) > 2]


def _normalize_whitespace(name: str) -> str:
    """Replace each run of whitespace with one space, and remove zero-width characters."""
    return " ".join("".join(char for char in name if unicodedata.category(char) != "Cf").split())


def _is_invalid_character(character: str) -> bool:
    return (
        unicodedata.category(character) in _INVALID_CATEGORIES
        or unicodedata.bidirectional(character) in _INVALID_DIRECTIONS
    )
