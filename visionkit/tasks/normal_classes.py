"""The normal classes of an anomaly task, from the user or from the names of the classes."""

import re
from collections.abc import Sequence

from visionkit.errors import DataError, OptionError, format_suggestion
from visionkit.utils.class_matching import ClassMatcher
from visionkit.utils.formatting import format_list

_NORMAL_NAME_PATTERN = re.compile(
    r"normal|nominal|good|ok|okay|pass|passed|healthy|intact|(defect)?free|non?(defect|finding)(s|ive)?"
)
_ANOMALOUS_NAME_PATTERN = re.compile(r"anomal(y|ies|ous)|abnormal|bad|defect(s|ive)?|fail|failed|ng|nok")


def _match_names(classes: Sequence[str], pattern: re.Pattern[str]) -> list[str]:
    return [name for name in classes if pattern.fullmatch(re.sub(r"[\s_-]", "", name.casefold()))]


def find_anomalous_classes(classes: Sequence[str]) -> list[str]:
    """Return the `classes` that have a name such as `defect`."""
    return _match_names(classes, _ANOMALOUS_NAME_PATTERN)


def infer_normal_classes(classes: Sequence[str], hints: Sequence[str] = ()) -> list[str]:
    """Return the `classes` that are in `hints` or have a name such as `good`.

    Raises:
        DataError: There is no such class, and not all classes have a name such as `defect`.
    """
    known_names = {*hints, *_match_names(classes, _NORMAL_NAME_PATTERN)}
    normal_classes = [name for name in classes if name in known_names]
    if normal_classes or len(find_anomalous_classes(classes)) == len(classes):
        return normal_classes
    raise DataError(
        f"The normal class is unknown; got {format_list([*map(repr, classes)], max_items=12)}. Name it with "
        "--normal NAME (`normal` in Python), which also takes comma-separated names, 'all' or 'none'."
    )


def parse_normal_classes(classes: Sequence[str], normal: object) -> list[str]:
    """Return the `classes` that `normal` names: a list, comma-separated names, `all` or `none`."""
    matcher = ClassMatcher(classes)
    entries = normal if isinstance(normal, list | tuple) else [normal]
    if isinstance(normal, str) and not matcher.find_class(normal):
        if normal in ("all", "none"):
            return list(classes) if normal == "all" else []
        entries = normal.split(",")
    normal_classes = []
    for entry in map(str, entries):
        if (name := matcher.find_class(entry)) is None:
            raise OptionError(
                f"`normal` must be among the classes {format_list([*map(repr, classes)], max_items=12)}; "
                f"got {entry!r}.{format_suggestion(entry, classes)}"
            )
        normal_classes.append(name)
    return normal_classes
