"""Candidate case ids from paths and table columns, and the group names that are built from them."""

import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from visionkit.datasets.formats.listing import parse_split_name
from visionkit.datasets.formats.path_labels import create_path_matcher, unescape_class_name
from visionkit.datasets.label_normalization import is_missing_id
from visionkit.utils.csv_files import normalize_column_name, normalize_id
from visionkit.utils.display_names import find_common_directory

_FIELD_PATTERN = re.compile(r"[^\W_]+")
_TOKEN_PATTERN = re.compile(r"\d+|[^\W\d_]+")
_MAX_LEADING_FIELDS = 8
_MAX_DROPPED_TOKENS = 4


@dataclass(frozen=True)
class GroupCandidate:
    """A candidate grouping of the images.

    Attributes:
        source: The source of the ids, as displayed in messages.
        ids: Each image's id, or None.
        template: The format string that converts an id to the last component of a group name.
        parents: Each image's directories above its id, without the class and the split.
        column: The table column that contains the ids, if any.
    """

    source: str
    ids: Sequence[str | None]
    template: str = "{}"
    parents: Sequence[str] | None = None
    column: str | None = None


def find_group_candidates(
    paths: Sequence[str], labels: Sequence[str], columns: Sequence[Mapping[str, str]]
) -> Iterator[GroupCandidate]:
    """Yield a candidate for each column, directory level and file-name prefix length."""
    for column in dict.fromkeys(name for row in columns for name in row):
        ids = [_parse_cell(row.get(column, "")) for row in columns]
        yield GroupCandidate(f"the column {column!r}", ids, _get_column_template(column), column=column)
    if not all(map(os.path.isabs, paths)):  # In-memory images have no paths.
        return
    root_length = len(find_common_directory(paths))
    list_directories = functools.cache(_list_directories)
    directories = [
        list_directories(os.path.dirname(path)[root_length:], label)
        for path, label in zip(paths, labels, strict=True)
    ]
    for level in range(max(map(len, directories))):
        ids = [names[level] if level < len(names) else None for names in directories]
        yield GroupCandidate("subdirectory", ids, parents=["/".join(names[:level]) for names in directories])
    parents = ["/".join(names) for names in directories]
    for prefixes in zip(*map(_list_prefixes, paths), strict=True):
        yield GroupCandidate("file-name prefix", prefixes, "{}*", parents)


def match_group_names(
    group_names: Collection[str],
    paths: Sequence[str],
    labels: Sequence[str],
    columns: Sequence[Mapping[str, str]],
) -> list[str | None]:
    """Return each image's matching entry of a run's `group_names`, or None.

    An image matches if it has the name's id and all of its qualifiers at any directory depth, so the dataset
    root may differ. The class directory is never matched as an id, even if both are numeric.
    """
    names_by_id = defaultdict(list)
    for name in group_names:
        *qualifiers, group_id = map(normalize_id, name.split("/"))
        names_by_id[group_id].append((name, Counter([*qualifiers, group_id])))
    root = find_common_directory(paths)
    list_directories = functools.cache(_list_directories)
    matches = []
    for path, label, row in zip(paths, labels, columns, strict=True):
        directory = os.path.dirname(path)
        ancestors = list_directories(os.sep.join(reversed(directory.split(os.sep))), label)
        # A numeric directory above `root`, as in `versions/2`, is an id only if it is the nearest ancestor.
        depth = max(len(list_directories(directory[len(root) :], label)), 1)
        image_ids = [name for index, name in enumerate(ancestors) if index < depth or not name.isdecimal()]
        if os.path.isabs(path):
            image_ids += [normalize_id(f"{prefix}*") for prefix in _list_prefixes(path) if prefix]
        for column, cell_text in row.items():
            image_ids.append(normalize_id(_get_column_template(column).format(_parse_cell(cell_text))))
        split_names = filter(None, map(parse_split_name, directory.split(os.sep)))
        image_components = Counter([*image_ids, *split_names, *map(normalize_id, label.split("/"))])
        matching_names = [
            name
            for group_id in set(image_ids)
            for name, components in names_by_id.get(group_id, ())
            if components <= image_components
        ]
        matches.append(max(matching_names, key=lambda name: (len(name), name), default=None))
    return matches


def _get_column_template(column: str) -> str:
    return re.sub("[{}]", "", normalize_column_name(column)) + "={}"


@functools.lru_cache(4096)
def _parse_cell(cell_text: str) -> str | None:
    return None if is_missing_id(cell_text) else normalize_id(cell_text).replace("/", "-")


def _list_directories(relative_directory: str, label: str) -> tuple[str, ...]:
    """Return the directory names that are neither the class nor a split."""
    names = [name for name in relative_directory.split(os.sep) if name]
    matcher = create_path_matcher([label])
    if class_directories := [name for name in names if matcher.find_class(unescape_class_name(name))]:
        names.remove(class_directories[0])
    return tuple(normalize_id(name) for name in names if not parse_split_name(name))


def _list_prefixes(path: str) -> list[str | None]:
    """Return a fixed number of prefixes of the file stem, with None where the stem is too short.

    Leading fields extract `12` from `12_left_a`. Dropping trailing tokens extracts `ann_lee` from
    `ann_lee_1`, and `12` from `12L`.
    """
    stem = os.path.splitext(os.path.basename(path))[0].casefold()
    field_prefixes = [stem[: match.end()] for match in _FIELD_PATTERN.finditer(stem)][:_MAX_LEADING_FIELDS]
    token_prefixes = [stem[: match.end()] for match in _TOKEN_PATTERN.finditer(stem)][-2::-1][
        :_MAX_DROPPED_TOKENS
    ]
    return [
        *field_prefixes,
        *[None] * (_MAX_LEADING_FIELDS - len(field_prefixes)),
        *token_prefixes,
        *[None] * (_MAX_DROPPED_TOKENS - len(token_prefixes)),
    ]
