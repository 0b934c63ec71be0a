"""Parsing of class and split names in file and directory names."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote

from visionkit.datasets.formats.listing import (
    EVAL_SPLIT,
    casefold_text,
    normalize_unicode,
    parse_split_name,
    select_held_out_split,
)
from visionkit.datasets.label_normalization import is_unlabelled_name
from visionkit.utils.class_matching import ClassMatcher, Tolerance
from visionkit.utils.storage import MAX_NAME_BYTES, shorten_name

_CLASS_PREFIX_PATTERN = re.compile(r"([^\W\d_]+(?:[ _-][^\W\d_]+)*)[ ._(-]*\d")
_WORD_END_PATTERN = re.compile(r"(?<=[^\W\d_])(?![^\W\d_])|(?<=\d)(?!\d)|(?<=[^\w\s])")
_GENERIC_NAME_PATTERN = re.compile(
    r"(im|img|image|photo|pic|picture|frame|scan|file|sample|data|all|dsc[nf]?|pxl|dji|gopr|mvimg|untitled"
    r"|download|screen ?shot|whatsapp image|unknown|unlabell?ed|pred|predict|prediction|inference)s?"
)
_TRAIN_VAL_PATTERN = re.compile(r"train[ _+-]?val(id(ation)?)?", re.I)
_LIST_SUFFIX_PATTERN = re.compile(r"(list|label|id|idx|name)s?$")  # as in `testlist01.txt`
# Characters that are invalid in a directory name on some systems, or that make the directory hidden.
_UNSAFE_CHARACTER_PATTERN = r'[%/\\:*?"<>|]|^[.@$]|^_(?=_)|\.$'
_RESERVED_NAME_PATTERN = re.compile(r"con|prn|aux|nul|(com|lpt)\d|masks|dicomdir|system volume information")


def escape_class_name(name: str, classes: Iterable[str] = ()) -> str:
    """Return a portable directory name that is parsed back as class `name`, such as `T-shirt%2Ftop`.

    If `classes` has both `A` and `a`, `A` becomes `%41`, since Windows and macOS ignore case.
    A name over `MAX_NAME_BYTES` is shortened, and is then read back only through `create_path_matcher`.
    """

    def escape_match(match: re.Match[str]) -> str:
        return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="surrogateescape"))

    key = casefold_text(name)
    has_case_conflict = any(label != name and casefold_text(label) == key for label in classes)
    capitals = [re.escape(letter) for letter in name if has_case_conflict and letter != letter.lower()]
    escaped_name = re.sub("|".join([_UNSAFE_CHARACTER_PATTERN, *capitals]), escape_match, name)
    # Escape the last character of a split, generic or reserved name, which would not be parsed as a class.
    is_reserved = _RESERVED_NAME_PATTERN.fullmatch(casefold_text(escaped_name))
    if is_generic_name(escaped_name) or is_unlabelled_name(escaped_name) or is_reserved:
        escaped_name = re.sub(".$", escape_match, escaped_name)
    return shorten_name(escaped_name)


def unescape_class_name(name: str) -> str:
    """Invert `escape_class_name`. Any other name, such as `10%20mg`, is returned unchanged."""
    if "%" not in name:
        return name
    decoded_name = unquote(name)
    encodings = (escape_class_name(decoded_name), escape_class_name(decoded_name, [decoded_name.lower()]))
    return decoded_name if name in encodings else name


def parse_directory_split(name: str) -> str | None:
    """Parse a split name as `parse_split_name` does, allowing a prefix, as in `seg_train`."""
    name = _TRAIN_VAL_PATTERN.sub("train", name)
    return parse_split_name(name) or parse_split_name(re.split(r"[ _-]", name)[-1])


def split_name_words(name: str) -> list[str]:
    """Return the lowercase words of a name such as `trainLabels_v2`."""
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)]


def parse_table_split(name: str) -> str | None:
    """Return the split in a file name such as `trainLabels.csv`. `train_val_list.txt` means `train`."""
    words = split_name_words(_TRAIN_VAL_PATTERN.sub("train", name))
    splits = {parse_split_name(_LIST_SUFFIX_PATTERN.sub("", word)) for word in words} - {None}
    if len(splits) > 1:
        splits = {"val" if split == EVAL_SPLIT else split for split in splits}
    if splits == {"train", "val"}:
        return "train"
    return None if len(splits) > 1 and "train" in splits else select_held_out_split(splits)


def is_generic_name(name: str) -> bool:
    """Return whether `name` is a split or a generic name, such as `IMG` or `photos`, and not a class."""
    return bool(_GENERIC_NAME_PATTERN.fullmatch(casefold_text(name)) or parse_directory_split(name))


def create_path_matcher(classes: Sequence[str]) -> ClassMatcher:
    """Return a matcher for directory and file names, including those that `escape_class_name` shortens."""
    matcher = ClassMatcher(classes, Tolerance.PATH)
    for name in classes:
        if 3 * len(name.encode(errors="surrogateescape")) > MAX_NAME_BYTES:  # each byte may become `%XX`
            alias = normalize_unicode(unescape_class_name(escape_class_name(name, classes)))
            matcher.aliases.setdefault(alias, name)
    return matcher


def match_class_prefix(file_name: str, matcher: ClassMatcher) -> str | None:
    """Return the longest class of `matcher` that is a whole-word prefix of `file_name`, or None."""
    name = normalize_unicode(file_name)
    word_ends = [match.start() for match in _WORD_END_PATTERN.finditer(name)]
    return next(filter(None, (matcher.find_class(name[:end]) for end in reversed(word_ends))), None)


def infer_classes(file_names: Sequence[str]) -> list[str] | None:
    """Return each file's class if all names have the form `cat.12.jpg` with plausible classes, else None."""
    matches = [_CLASS_PREFIX_PATTERN.match(normalize_unicode(name)) for name in file_names]
    prefixes = [match[1] for match in matches if match]
    prefix_counts = Counter(map(casefold_text, prefixes))
    has_plausible_class_count = 2 <= len(prefix_counts) <= len(prefixes) / 2
    if (
        len(prefixes) < len(file_names)
        or not has_plausible_class_count
        or any(map(is_generic_name, prefix_counts))
    ):
        return None
    first_spelling = {casefold_text(prefix): prefix for prefix in reversed(prefixes)}
    return [first_spelling[casefold_text(prefix)] for prefix in prefixes]


def infer_class_from_path(path: Path, classes: Sequence[str]) -> str | None:
    """Return the member of `classes` that matches the directory or file name of `path`, or None."""
    matcher = create_path_matcher(classes)
    return matcher.find_class(unescape_class_name(path.parent.name)) or match_class_prefix(path.name, matcher)
