"""The order of an ordinal task's classes, from the user or from the numbers in their names."""

import re
from collections import Counter
from collections.abc import Sequence

from visionkit.errors import DataError, OptionError
from visionkit.tasks.numeric_labels import parse_number
from visionkit.utils.class_matching import ClassMatcher, Tolerance
from visionkit.utils.formatting import format_list

# A minus sign counts only at the start of a name, so that `grade-1` is grade 1.
_NUMBERED_NAME_PATTERN = re.compile(r"(\D*?)((?:^-)?\d+(?:\.\d+)?)(.*)", re.DOTALL)
_SUGGESTED_CLASS_COUNTS = range(3, 22)


def infer_order(classes: Sequence[str]) -> list[str] | None:
    """Sort `classes` by their first number. Return None unless each has its own, after a common prefix."""
    matches = [match for name in classes if (match := _NUMBERED_NAME_PATTERN.fullmatch(name))]
    name_by_number = {float(match[2]): match[0] for match in matches}
    if len(name_by_number) < len(classes) or len({match[1] for match in matches}) > 1:
        return None
    return [name_by_number[number] for number in sorted(name_by_number)]


def suggest_task(classes: Sequence[str]) -> str | None:
    """Return a message if the names of `classes` may be ordered grades or measurements."""
    if len(classes) in _SUGGESTED_CLASS_COUNTS and infer_order(classes) is not None:
        return "The classes are numbered. If they are ordered grades, pass --task ordinal."
    if len(classes) > max(_SUGGESTED_CLASS_COUNTS) and None not in map(parse_number, classes):
        return f"The {len(classes):,} classes are numbers. If they are measurements, pass --task regression."
    return None


def resolve_order(classes: Sequence[str], order: str | Sequence[object] | None) -> list[str]:
    """Return `order`, which may be comma-separated, with the spellings of `classes`. None infers it."""
    if order is None:
        if (inferred_order := infer_order(classes)) is None:
            raise DataError(
                f"The order of the classes {format_list([*map(repr, classes)], max_items=12)} is unknown. "
                "List them from lowest to highest with --order A,B,C (`order` of train or open_data)."
            )
        return inferred_order
    matcher = ClassMatcher(classes, Tolerance.CLASS_DEFINITION)
    entries = [str(entry).strip() for entry in (order.split(",") if isinstance(order, str) else order)]
    names = [matcher.find_class(entry) or entry for entry in entries]
    if missing_classes := [name for name in classes if name not in names]:
        raise OptionError(
            f"`order` must list every class, but lacks {format_list([*map(repr, missing_classes)])}; got "
            f"{', '.join(names)}."
        )
    if invalid_names := [name for name, count in Counter(names).items() if count > 1 or not name]:
        raise OptionError(
            f"`order` must have distinct, non-empty names; got {invalid_names[0]!r} in {names}."
        )
    return names
