"""Rules that determine which directory levels are splits, cross-validation folds and classes."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from visionkit.datasets.formats.listing import casefold_text, format_quoted_names
from visionkit.datasets.formats.path_labels import is_generic_name, parse_directory_split, parse_table_split
from visionkit.errors import DataError

_FOLD_PATTERN = re.compile(r"(k?fold|split)[ _-]?\d+|fold[ _-][a-j]", re.I)
# These may also be classes, such as the symmetry `3-fold`, so they are folds only if they are not leaves.
_PARENT_FOLD_PATTERN = re.compile(r"cv[ _-]?\d+|\d+[ _-]?fold", re.I)
_UNIT_PATTERN = re.compile(
    r"(patient|subject|participant|case|study|batch|part|session|day|run|video|slide|set|subset)[ _-]?\d+"
    r"|(site|cent(er|re)|hospital|clinic|cam(era)?)[ _-]?(\d+|[a-h])"
)
_CLASS_ID_PATTERN = re.compile(r"(class|label|grade|stage|type|category)[ _-]?\d+|n\d{8}")
_VIEW_PATTERN = re.compile(
    r"top|bottom|side|front|back|rear|frontal|lateral|dorsal|ventral|axial|coronal|sagittal|cc|mlo|ap|pa"
    r"|rgb|depth|thermal|\w+[ _-]view|view[ _-]?\w+|\d+x"
)
_MAX_GRADE_COUNT = 5
_ID_PATTERN = re.compile(r"[a-z]*[ _-]?\d[\d_-]*[a-z]?")


def find_fold_directories(directory_paths: Collection[tuple[str, ...]]) -> set[str]:
    """Return the directory names in `directory_paths` that denote cross-validation folds."""
    return {
        name
        for path in directory_paths
        for depth, name in enumerate(path, 1)
        if _FOLD_PATTERN.fullmatch(name) or (depth < len(path) and _PARENT_FOLD_PATTERN.fullmatch(name))
    }


def remove_fold_directories(
    directory_paths: Collection[tuple[str, ...]], folds: Collection[str]
) -> dict[tuple[str, ...], tuple[str, ...]]:
    """Map each path to the path without `folds`. Beside a split such as `test`, the folds become `train`."""
    split_parents = {
        path[:index]
        for path in directory_paths
        for index, name in enumerate(path)
        if parse_table_split(name) and len(path) > index + 1
    }

    def rename_path(path: tuple[str, ...]) -> tuple[str, ...]:
        has_split = any(map(parse_directory_split, path))
        return tuple(
            "train" if name in folds else name
            for index, name in enumerate(path)
            if name not in folds or (path[:index] in split_parents and not has_split)
        )

    return {path: rename_path(path) for path in directory_paths}


def find_split_directories(subdirectories: Mapping[str, Collection[str]]) -> dict[str, str]:
    """Map the split directories among siblings to their splits, given the subdirectory names of each.

    A single `train` beside `car` is a class. A name that only contains a split, such as `test-hard` or
    `test_tube`, counts if all siblings are splits, or if it repeats the subdirectories of a training split.
    """
    splits = {name: split for name in subdirectories if (split := parse_directory_split(name))}
    loose_splits = {name: split for name in subdirectories if (split := parse_table_split(name))} | splits
    train_names = [name for name, split in loose_splits.items() if split == "train"]
    train_classes = {casefold_text(child) for name in train_names for child in subdirectories[name]}
    is_all_splits = bool(train_names) and all(
        name in loose_splits or is_generic_name(name) for name in subdirectories
    )
    for name, split in loose_splits.items():
        is_repeated = len(train_classes & set(map(casefold_text, subdirectories[name]))) > 1
        if len(set(loose_splits.values())) > 1 and (is_all_splits or is_repeated):
            splits[name] = split
    is_nested = any(subdirectories[name] for name in splits)
    is_all_generic = is_all_splits or all(map(is_generic_name, subdirectories))
    if len(set(splits.values())) > 1:
        return splits if is_nested or is_all_generic or "train" in splits.values() else {}
    return splits if len(splits) == 1 and is_nested and is_all_generic else {}


def infer_class_level(directory_paths: Collection[tuple[str, ...]], warnings: list[str]) -> int:
    """Return the level of the class directories, given each distinct path below the split directories.

    Raises:
        DataError: The same subdirectories repeat in several top directories, and either may be the classes.
    """
    children = _list_subdirectories(directory_paths)
    parents = sorted({path[0] for path in directory_paths})
    is_index = all(len(path[0]) == 1 and path[1:] and path[1].startswith(path[0]) for path in directory_paths)
    if is_index and not any(re.search(r"\d", path[1]) for path in directory_paths):  # `a/abbey`, `b/bar`
        return 2
    counts = Counter(casefold_text(name) for names in children.values() for name in names)
    repeated_names = sorted(name for name, count in counts.items() if count > max(1, len(parents) / 2))
    if len(repeated_names) < max(2, len(counts) / 2):
        return 1
    parent_keys = [*map(casefold_text, parents)]
    has_unit_parents = all(map(_UNIT_PATTERN.fullmatch, parent_keys))
    has_views = all(map(_VIEW_PATTERN.fullmatch, repeated_names))
    if (has_views or all(map(_UNIT_PATTERN.fullmatch, repeated_names))) and not has_unit_parents:
        return 1
    if (has_unit_parents or all(map(is_generic_name, parents))) and not any(
        map(_UNIT_PATTERN.fullmatch, repeated_names)
    ):
        warnings.append(
            f"Treated {format_quoted_names(repeated_names, 4)} as the classes, since they repeat in "
            f"{format_quoted_names(parents, 3)}. If those are the classes, pass --level 1."
        )
        return 2
    # Cases are numbered from 1 or have a prefix, or else they outnumber the grades 0, 1, 2.
    has_cases = _are_ids(repeated_names) and (
        "0" not in repeated_names or len(repeated_names) > _MAX_GRADE_COUNT
    )
    # Directories numbered from 0 are classes if their cases have a prefix or are more numerous.
    has_class_indices = set(parents) == {*map(str, range(len(parents)))} and (
        not repeated_names[0].isdecimal() or len(repeated_names) > len(parents)
    )
    if has_cases and (has_class_indices or not _are_ids(parent_keys)):
        warnings.append(
            f"Treated {format_quoted_names(parents, 4)} as the classes. If their numbered subdirectories "
            "are the classes, pass --level 2."
        )
        return 1
    raise DataError(
        f"The directories {format_quoted_names(parents, 4)} repeat the subdirectories "
        f"{format_quoted_names(repeated_names, 4)}, so either may be the classes. Pass --level 1 for the "
        "former, or --level 2 for the latter."
    )


def warn_about_nested_classes(directory_paths: Collection[tuple[str, ...]], warnings: list[str]) -> None:
    """Warn if a class has subdirectories named with words, not ids, which may be the intended classes."""
    words = {
        label: sorted(name for name in names if not re.search(r"\d", name))
        for label, names in _list_subdirectories(directory_paths).items()
    }
    if parent_classes := sorted(label for label, names in words.items() if len(names) > 1):
        max_depth = max(map(len, directory_paths))
        hint = f", or up to {max_depth} for deeper directories" if max_depth > 2 else ""
        warnings.append(
            f"Treated {parent_classes[0]!r} as a class, although it contains the directories "
            f"{format_quoted_names(words[parent_classes[0]], 4)}. "
            f"If those are the classes, pass --level 2{hint}."
        )


def _list_subdirectories(directory_paths: Collection[tuple[str, ...]]) -> dict[str, set[str]]:
    subdirectories: dict[str, set[str]] = defaultdict(set)
    for parent, name, *_ in (path for path in directory_paths if len(path) > 1):
        if not is_generic_name(name):
            subdirectories[parent].add(name)
    return subdirectories


def _are_ids(names: Collection[str]) -> bool:
    return all(_ID_PATTERN.fullmatch(name) and not _CLASS_ID_PATTERN.fullmatch(name) for name in names)
