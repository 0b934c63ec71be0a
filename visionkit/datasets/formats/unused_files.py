"""Detection of annotation and split files that describe a directory's images, but that no reader used."""

import re
from collections.abc import Iterator
from pathlib import Path
from random import Random

from visionkit.datasets.formats.discovery import DIRECTORY_LABEL_OPTION, find_dataset_files, find_tables
from visionkit.datasets.formats.listing import NONE_OPTION, ImageListing, format_quoted_names
from visionkit.datasets.formats.path_labels import parse_table_split, split_name_words
from visionkit.datasets.formats.sidecars import pair_sidecars
from visionkit.datasets.formats.source import DataSource
from visionkit.datasets.tabular.discovery import is_geometry_file_name
from visionkit.datasets.tabular.split_files import SPLIT_FILE_PATTERN, defines_split
from visionkit.errors import DataError

_SUFFIXES = (
    ".csv", ".tsv", ".txt", ".lst", ".list", ".json", ".jsonl", ".ndjson", ".xml", ".yaml", ".yml",
    ".manifest", ".flist", ".toml", ".mat", ".npy", ".pkl", ".pickle",
)  # fmt: skip
_MAX_SCANNED_BYTES = 2 * 10**6
_SIDECAR_SAMPLE_COUNT = 30
_ANNOTATION_WORDS = frozenset(
    ("annotation", "annotations", "ann", "anno", "annos", "label", "labels", "gt", "truth")
)
_LABEL_KEY_PATTERN = re.compile(
    r"""["<](labels?|categor(y|ies)(_id)?|class(es|[_-]?name|title|ifications)?|annotations?|regions|flags)[">]""",
    re.I,
)
_TOKEN_PATTERN = re.compile(r"[^\s\"'<>,;:/\\|=\[\]\x00-\x1f\ufffd]+")
# Only the name of a binary file can be checked. NumPy files more often hold features and their labels.
_INDEX_NAME = r"split|setid|(train|test|val)\w*(list|idx|ids|ind(ex|ices))|(list|idx|ids)\w*(train|test|val)"
_NAME_PATTERN_BY_SUFFIX = {".mat": re.compile(f"label|anno|{_INDEX_NAME}"), ".npy": re.compile(_INDEX_NAME)}
_EXPORT_KEY_PATTERN = re.compile(r'"(regions|\w*annotations?)"')
_PREDICTION_OR_CAPTION_PATTERN = re.compile(r'"(caption|predicted|unfamiliar)"')
# `"train": 0.8` or `train = 800` is the size of a split, and not its content.
_SPLIT_SIZE_PATTERN = re.compile(r"""\btrain["']?[ \t]*[:=][ \t]*[\d.]+%?[ \t]*(,\s*["'a-z]|[}\r\n])""")


def check_unused_files(source: DataSource, listing: ImageListing, *, include_annotations: bool) -> None:
    """Raise `DataError` for an unused file that may hold the split or, optionally, the labels.

    If the options already select the reading, the file is only reported in `source.warnings`.
    """
    options = source.options
    is_confirmed = options.format or DIRECTORY_LABEL_OPTION in (options.label, options.default_label)
    for path, is_split_file in _find_unused_files(source, listing):
        if (options.split == NONE_OPTION) if is_split_file else not include_annotations:
            continue
        name = source.format_path(path)
        message = f"{name} seems to {'split' if is_split_file else 'label'} these images, but was not used."
        if is_confirmed:
            source.warnings.append(message)
            return
        causes = [warning for warning in find_tables(source)[1] if name in warning]
        hint = ", or --split none to compute a new split" if is_split_file else ""
        raise DataError(
            " ".join([message, *causes[:1]])
            + " Convert it to a table with the columns path, label and split. To continue without it, pass "
            f"--format {listing.format}{hint}."
        )


def describe_unread_files(source: DataSource) -> str:
    """Return a sentence that names the unused files which may hold the missing labels, or an empty string."""
    paths = [
        path
        for path in source.find_files(*_SUFFIXES, ".h5")
        if path not in source.used_files and re.search("label|anno|truth", source.format_path(path).lower())
    ]
    names = format_quoted_names(map(source.format_path, paths), 2)
    return f" The labels may be in {names}, which no reader could match to the images." if paths else ""


def _find_unused_files(source: DataSource, listing: ImageListing) -> Iterator[tuple[Path, bool]]:
    """Yield each such file, and whether it defines a split."""
    yield from _find_unused_tables(source, listing)
    yield from _find_unread_files(source, listing)
    yield from ((path, False) for path in _find_conflicting_sidecars(source, listing))


def _find_unused_tables(source: DataSource, listing: ImageListing) -> Iterator[tuple[Path, bool]]:
    """Yield the tables that list the images, but whose labels or split no column rule recognized."""
    classes = set(listing.labels)
    for table in find_tables(source)[0]:
        if SPLIT_FILE_PATTERN.search(Path(table.source).stem) and not (
            listing.splits or defines_split(table)
        ):
            yield source.root / table.source, True
        elif listing.format == "directory" and table.source.endswith((".json", ".jsonl")):
            # An export such as VIA's was only joined as metadata.
            text = _read_start(source.root / table.source).casefold()
            has_classes = any(f'"{label.casefold()}"' in text for label in classes)
            is_export = _EXPORT_KEY_PATTERN.search(text) and not _PREDICTION_OR_CAPTION_PATTERN.search(text)
            if is_export and not has_classes:
                yield source.root / table.source, False
        elif listing.format == "directory" and not (table.columns or defines_split(table)):
            path = Path(table.source)  # one list for each class, such as `annotations/sky.txt`
            if (
                path.parent.name.lower() in _ANNOTATION_WORDS
                and len(table) < len(listing.paths)
                and path.stem not in classes
            ):
                yield source.root / path, False


def _find_unread_files(source: DataSource, listing: ImageListing) -> Iterator[tuple[Path, bool]]:
    """Yield the files that are not readable as tables, but refer to the images or their groups."""
    has_test_split = "test" in (listing.splits or ())
    paths = [
        path
        for path in find_dataset_files(source, "")
        if path.suffix.lower() in ("", *_SUFFIXES) and path not in source.used_files
    ]
    # A bare number or word may be anything, so such a stem counts only with its suffix.
    stems = {path.stem for path in listing.paths if re.search(r"\d", path.stem) and not path.stem.isdecimal()}
    image_names = stems | {path.name for path in listing.paths} if paths else set()
    group_names = _list_group_names(listing) if paths else set()
    for path in paths:
        words = set(split_name_words(path.stem))
        is_split_file = bool(parse_table_split(path.name) or SPLIT_FILE_PATTERN.search(path.stem))
        if is_geometry_file_name(path.name) or {"log", "logs", "results", "attribute", "attributes"} & words:
            continue
        if name_pattern := _NAME_PATTERN_BY_SUFFIX.get(path.suffix.lower()):
            if not has_test_split and name_pattern.search(path.stem.lower()):
                yield path, is_split_file or "setid" in words
            continue
        text = _read_start(path)
        if _PREDICTION_OR_CAPTION_PATTERN.search(text) and not is_split_file:
            continue
        tokens = set(_TOKEN_PATTERN.findall(text))
        has_images = len(tokens & image_names) >= min(max(2, len(listing.paths) / 20), 100)
        has_split_words = "train" in tokens and not tokens.isdisjoint(("test", "val"))
        # A split file may also refer to images by their position, their patient or their directory.
        has_references = len(tokens & group_names) > 1 or (
            has_split_words and SPLIT_FILE_PATTERN.search(path.stem) and not _SPLIT_SIZE_PATTERN.search(text)
        )
        if not (has_images or (is_split_file and has_references)):
            continue
        if is_split_file or has_split_words:
            if not has_test_split:
                yield path, True
        elif words & {*_ANNOTATION_WORDS, "classes", "categories"} or _LABEL_KEY_PATTERN.search(text):
            yield path, False


def _list_group_names(listing: ImageListing) -> set[str]:
    """Return the groups, directories and file name prefixes that look like ids, such as `P07`."""
    names = {name for path in listing.paths for name in (path.parent.name, path.stem.partition("_")[0])}
    names = names.union(filter(None, listing.groups or ())) - set(listing.labels)
    return {name for name in names if re.search(r"\d", name) and not name.isdecimal()}


def _find_conflicting_sidecars(source: DataSource, listing: ImageListing) -> list[Path]:
    """Return sidecars with labels, such as Labelme's, if most images have one that omits their class."""
    if listing.format != "directory":
        return []
    pairs = pair_sidecars(source, source.find_files(".json", ".xml", ".txt", ".cls"))
    label_by_path = dict(zip(listing.paths, listing.labels, strict=True))
    files = [
        file for file, image in pairs.items() if image in label_by_path and file not in source.used_files
    ]
    if len(files) < len(listing.paths) / 2:
        return []
    sample_files = Random(0).sample(files, min(len(files), _SIDECAR_SAMPLE_COUNT))
    texts = {file: _read_start(file).casefold().strip() for file in sorted(sample_files)}
    # Single words that repeat are labels, unless each directory has only one.
    words = set(texts.values())
    is_single_words = len(words) <= len(texts) / 2 and all(re.fullmatch(r"[\w-]+", word) for word in words)
    word_pairs = {(label_by_path[pairs[file]], text) for file, text in texts.items()}
    if is_single_words and len(word_pairs) > len(dict(word_pairs)):
        return [*texts]
    conflicting_files = []
    for file, text in texts.items():
        has_labels = _LABEL_KEY_PATTERN.search(text) or _ANNOTATION_WORDS & {
            *split_name_words(file.parent.name)
        }
        label = re.escape(label_by_path[pairs[file]].casefold())
        if has_labels and not re.search(rf"(?<![\w/]){label}(?![\w/\\])", text):
            conflicting_files.append(file)
    return conflicting_files


def _read_start(path: Path) -> str:
    """Return the start of `path` as text. Removing NUL makes the ASCII in a UTF-16 file searchable."""
    try:
        with path.open("rb") as file:
            return file.read(_MAX_SCANNED_BYTES).replace(b"\0", b"").decode(errors="replace")
    except OSError:  # `find_tables` reports an unreadable table
        return ""
