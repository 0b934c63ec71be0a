"""Inference of classes and splits from a directory layout."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from visionkit.datasets.formats import path_labels
from visionkit.datasets.formats.archives import is_archive
from visionkit.datasets.formats.directory_groups import assign_groups
from visionkit.datasets.formats.directory_levels import (
    find_fold_directories,
    find_split_directories,
    infer_class_level,
    remove_fold_directories,
    warn_about_nested_classes,
)
from visionkit.datasets.formats.listing import (
    NONE_OPTION,
    SPLIT_ORDER,
    ImageListing,
    LabellingWarning,
    TooFewClassesError,
    casefold_text,
    normalize_unicode,
    parse_split_name,
    select_held_out_split,
)
from visionkit.datasets.formats.source import DataSource
from visionkit.datasets.label_normalization import find_case_conflict, is_unlabelled_name
from visionkit.datasets.options import DatasetOptions
from visionkit.errors import DataError
from visionkit.evaluation.anomaly_metrics import ANOMALY_CLASSES
from visionkit.images import natural_key
from visionkit.utils.class_matching import ClassMatcher
from visionkit.utils.formatting import format_count

_LAYOUT_HINT = "Expected one directory per class (cats/1.jpg, dogs/1.jpg), or file names such as cat.1.jpg."
_ANOMALY_HINT = "To detect defects from good images alone, pass --task anomaly."


@dataclass(frozen=True)
class _ImageFile:
    """An image file, with the parent directory names that are not yet interpreted as a class or split."""

    path: Path
    directories: tuple[str, ...]
    label: str = ""
    split: str | None = None


def list_class_directories(
    root: Path, options: DatasetOptions, source: DataSource | None = None
) -> ImageListing:
    """List the images in class directories, optionally inside split directories, or with class file names.

    `source` is the inventory of `root`, if the caller has it.

    Raises:
        DataError: There are no labelled images, or there is only one class.
    """
    root = Path(os.path.abspath(root))
    classes = options.classes
    source = source or DataSource(root)
    paths = source.images
    mask_count = len(source.images_and_masks) - len(paths)
    if not paths:
        archives = [path.name for path in sorted(root.glob("*")) if is_archive(path)]
        hint = f" It contains {archives[0]}: pass that as `data`, or unpack it." if archives else ""
        content = "only masks" if mask_count else "no images"
        raise DataError(f"Found {content} in {root}. {_LAYOUT_HINT}{hint}")
    warnings = [f"Skipped {format_count(mask_count, 'mask')}: masks are not samples."] if mask_count else []
    matcher = path_labels.create_path_matcher(classes or ())
    depth = len(root.parts)
    all_files = [_ImageFile(path, path.parts[depth:-1]) for path in paths]
    directory_names = {name for file in all_files for name in file.directories}
    ignored_names = {
        name for name in directory_names if is_unlabelled_name(name) and name not in matcher.aliases
    }
    files = [file for file in all_files if ignored_names.isdisjoint(file.directories)]
    files = _label_splits(files, matcher) if options.level else _label_folds(files, matcher, warnings)
    files = _apply_class_level(files, options, matcher, warnings)
    is_mostly_unlabelled = sum(not file.label for file in files) > len(files) / 2
    if is_mostly_unlabelled and (label := matcher.find_class(root.name)):
        files = [replace(file, label=label) for file in files]
    if options.allow_one_class:
        files = _label_flat_directory(files)
    ignored_files = [file for file in all_files if ignored_names & set(file.directories)]
    files = _exclude_unlabelled_files(files + ignored_files, root, options, warnings)
    labels = _normalize_label_case(files, classes)
    if classes is None and len(set(labels)) == 1 and not options.allow_one_class:
        raise TooFewClassesError(
            f"Found {format_count(len(files), 'image')} of one class, '{labels[0]}', in {root}, "
            f"and at least two classes are needed. {_LAYOUT_HINT} {_ANOMALY_HINT}"
        )
    splits: list[str | None] = [file.split or "train" for file in files]
    user_splits = splits if len(set(splits)) > 1 else None
    grouping = None if options.group == NONE_OPTION else options.group
    directories_by_path = {file.path: file.directories for file in files}
    groups = None if grouping is None else assign_groups(directories_by_path, grouping, warnings)
    return ImageListing([file.path for file in files], labels, groups, user_splits, root, warnings, grouping)


def _label_flat_directory(files: list[_ImageFile]) -> list[_ImageFile]:
    """If the training images are all unlabelled and in one directory, make that directory their class."""
    train_files = [file for file in files if file.split in (None, "train")]
    directories = {file.path.parent for file in train_files}
    if len(directories) != 1 or any(file.label for file in train_files):
        return files
    [directory] = directories
    label = normalize_unicode(directory.name)
    if train_files[0].split:
        label = ANOMALY_CLASSES[0]
    return [replace(file, label=label) if file.path.parent == directory else file for file in files]


def _group_by_top_directory(files: list[_ImageFile]) -> tuple[dict[str, list[_ImageFile]], list[_ImageFile]]:
    """Return the files of each top-level directory, relative to it, and the files in no directory."""
    subtrees = defaultdict(list)
    for file in files:
        if file.directories:
            subtrees[file.directories[0]].append(_ImageFile(file.path, file.directories[1:]))
    return subtrees, [file for file in files if not file.directories]


def _is_nested(files: list[_ImageFile]) -> bool:
    return any(file.directories for file in files)


def _label_splits(files: list[_ImageFile], matcher: ClassMatcher) -> list[_ImageFile]:
    subtrees, root_files = _group_by_top_directory(files)
    if len(subtrees) == 1:
        [(name, children)] = subtrees.items()
        if _is_nested(children) and not matcher.find_class(name) and len(children) > len(root_files):
            return _label_splits(children, matcher) + root_files
    split_by_directory = find_split_directories(
        {
            name: {file.directories[0] for file in children if file.directories}
            for name, children in subtrees.items()
        }
    )
    if not split_by_directory:
        return _assign_nested_splits(_label_classes(files, matcher))
    labelled_files: list[_ImageFile] = []
    for name in sorted(split_by_directory, key=lambda name: SPLIT_ORDER.index(split_by_directory[name])):
        classes = sorted({file.label for file in labelled_files if file.label})
        split_files = _label_classes(subtrees[name], matcher, path_labels.create_path_matcher(classes))
        labelled_files += [replace(file, split=split_by_directory[name]) for file in split_files]
    unsplit_files = [file for name in subtrees if name not in split_by_directory for file in subtrees[name]]
    return labelled_files + unsplit_files + root_files


def _label_classes(
    files: list[_ImageFile], matcher: ClassMatcher, split_matcher: ClassMatcher | None = None
) -> list[_ImageFile]:
    """Label one split's files. `matcher` has a model's classes, `split_matcher` those of previous splits."""
    active_matcher = matcher if matcher.aliases or split_matcher is None else split_matcher
    subtrees, root_files = _group_by_top_directory(files)
    if len(root_files) > len(files) / 2 and len(subtrees) < 2:
        return _label_by_name(root_files, active_matcher) + [file for file in files if file.directories]
    if len(subtrees) == 1 and not active_matcher.find_class(next(iter(subtrees))):
        [(name, children)] = subtrees.items()
        # Skip a sole directory level if its name is generic or its `children` have labels.
        labelled_files = _label_classes(children, matcher, split_matcher)
        if path_labels.is_generic_name(name) or any(file.label for file in labelled_files):
            return labelled_files + root_files
    labelled_files = []
    for name, children in subtrees.items():
        class_name = path_labels.unescape_class_name(name)
        label = matcher.find_class(class_name) or normalize_unicode(class_name)
        labelled_files += [_ImageFile(file.path, file.directories, label) for file in children]
    return labelled_files + root_files


def _label_by_name(files: list[_ImageFile], matcher: ClassMatcher) -> list[_ImageFile]:
    names = [file.path.name for file in files]
    if not matcher.aliases:
        labels = path_labels.infer_classes(names) or [""] * len(files)
    else:
        labels = [path_labels.match_class_prefix(name, matcher) or "" for name in names]
        # 1.jpg, 2.jpg, ... are sequence numbers, not labels, even if the class names are numeric.
        pairs = zip(labels, files, strict=True)
        if any(label.isdigit() and label == file.path.stem for label, file in pairs):
            return files
    return [replace(file, label=label) for file, label in zip(files, labels, strict=True)]


def _assign_nested_splits(files: list[_ImageFile]) -> list[_ImageFile]:
    """Assign splits for the layout CLASS/train, CLASS/test, or else to any deeper split directory."""
    subdirectories: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for file in files:
        subdirectories[file.label]["".join(file.directories[:1])] = []
    splits_by_label = {label: find_split_directories(names) for label, names in subdirectories.items()}
    labels_with_splits = {
        label
        for label, names in subdirectories.items()
        if all(name in splits_by_label[label] or parse_split_name(name) for name in names)
    }

    def assign_split(file: _ImageFile) -> _ImageFile:
        split = select_held_out_split(map(parse_split_name, file.directories))
        if file.label not in labels_with_splits:
            return replace(file, split=split)
        split = select_held_out_split([split, splits_by_label[file.label].get(file.directories[0])])
        return replace(file, directories=file.directories[1:], split=split)

    return list(map(assign_split, files))


def _label_folds(files: list[_ImageFile], matcher: ClassMatcher, warnings: list[str]) -> list[_ImageFile]:
    """Label `files` as if there were no fold directories. Without splits, the last fold is held out."""
    directory_paths = {file.directories for file in files}
    folds = {name for name in find_fold_directories(directory_paths) if not matcher.find_class(name)}
    if len(folds) < 2:
        return _label_splits(files, matcher)
    first_fold, *_, last_fold = sorted(folds, key=natural_key)
    fold_by_path = {
        file.path: next((name for name in file.directories if name in folds), None) for file in files
    }
    new_paths = remove_fold_directories(directory_paths, folds)
    files = _label_splits([replace(file, directories=new_paths[file.directories]) for file in files], matcher)
    if len({file.split for file in files if fold_by_path[file.path] == first_fold}) > 1:
        warnings.append(f"Each fold has its own split of the images, so only {first_fold!r} was read.")
        return [file for file in files if fold_by_path[file.path] in (None, first_fold)]
    if any(file.label and file.split not in (None, "train") for file in files):
        return files
    warnings.append(
        f"The last fold, {last_fold!r}, is the test split. To split at random, pass --split none."
    )
    return [
        replace(file, split="test" if fold_by_path[file.path] == last_fold else "train") for file in files
    ]


def _exclude_unlabelled_files(
    files: list[_ImageFile], root: Path, options: DatasetOptions, warnings: list[str]
) -> list[_ImageFile]:
    classes = options.classes
    unlabelled_files = [file for file in files if not file.label]
    if not unlabelled_files:
        return files
    example = unlabelled_files[0].path.relative_to(root)
    summary = f"{format_count(len(unlabelled_files), 'image')} without a class, such as {example}"
    train_files = [file for file in files if file.split == "train"]
    has_unlabelled_train = train_files and not any(file.label for file in train_files)
    if len(unlabelled_files) == len(files) or (has_unlabelled_train and not classes):
        hint = f" The classes are {', '.join(classes[:20])}." if classes else f" {_ANOMALY_HINT}"
        if options.allow_one_class:
            hint = " For the task 'anomaly', put the normal images in a directory of their own, such as good."
        raise TooFewClassesError(f"Found {summary}, in {root}. {_LAYOUT_HINT}{hint}")
    warnings.append(LabellingWarning(f"Left out {summary}."))
    return [file for file in files if file.label]


def _apply_class_level(
    files: list[_ImageFile], options: DatasetOptions, matcher: ClassMatcher, warnings: list[str]
) -> list[_ImageFile]:
    """Relabel `files` from a deeper directory if `options.level` or a model's classes select one."""
    level = options.level
    directory_paths = {(file.label, *file.directories) for file in files if file.label}
    if level is None and matcher.aliases:
        class_depths = {
            next((i for i, name in enumerate(path, 1) if matcher.find_class(name)), 1)
            for path in directory_paths
        }
        level = max(class_depths, default=1)
    if level is None and options.group != "subfolder":
        level = infer_class_level(directory_paths, warnings)
        if level == 1 and not options.group:
            warn_about_nested_classes(directory_paths, warnings)
    if (level or 1) == 1:
        return files

    def relabel_file(file: _ImageFile) -> _ImageFile:
        if not (file.label and (parents := file.directories[: (level or 1) - 1])):
            return file
        name = normalize_unicode(path_labels.unescape_class_name(parents[-1]))
        label = matcher.find_class(name) or name
        # The directories above the class are not classes, so any word of their names may give the split.
        split = select_held_out_split(map(path_labels.parse_table_split, (file.label, *parents[:-1])))
        return _ImageFile(file.path, file.directories[len(parents) :], label, file.split or split)

    return list(map(relabel_file, files))


def _normalize_label_case(files: list[_ImageFile], classes: Sequence[str] | None) -> list[str]:
    """Merge labels that differ only in case across splits. Raise `DataError` if they share one split."""
    spellings: dict[str, str] = {}
    case_sensitive_keys = set()
    for split in dict.fromkeys(file.split for file in files):
        labels = list(dict.fromkeys(file.label for file in files if file.split == split))
        if (pair := find_case_conflict(labels)) and not set(pair) <= set(classes or ()):
            raise DataError(
                f"The directories '{pair[0]}' and '{pair[1]}' differ only in case. Merge or rename them."
            )
        case_sensitive_keys |= {
            key for key, count in Counter(map(casefold_text, labels)).items() if count > 1
        }
        spellings = {casefold_text(label): label for label in labels} | spellings
    return [
        file.label if (key := casefold_text(file.label)) in case_sensitive_keys else spellings[key]
        for file in files
    ]
