"""The paths, labels, groups and splits of a directory or manifest, determined without opening any image."""

import re
import unicodedata
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from visionkit.cases.columns import CaseColumns
from visionkit.errors import DataError, OptionError
from visionkit.utils.formatting import format_count, shorten_text

# Resolved to `test` if a validation split also exists (Food-11), and otherwise to `val` (Hugging Face).
EVAL_SPLIT = "eval"
SPLIT_ORDER = ("train", "val", EVAL_SPLIT, "test")
_SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev", "minival"), "val"),
    **dict.fromkeys(("eval", "evaluation"), EVAL_SPLIT),
    **dict.fromkeys(("test", "testing", "holdout", "heldout", "held_out", "held-out"), "test"),
}
NONE_OPTION = "none"
UNLABELLED = "unlabelled"
_SPLIT_SUFFIXES = "set|subset|split|data|dataset|images|imgs|files|samples|dir|folder"
_SPLIT_NAME_PATTERN = re.compile(rf"({'|'.join(_SPLIT_ALIASES)})(?:[ _-]?(?:{_SPLIT_SUFFIXES}|\d+))?")


class LabellingWarning(str):
    """A warning about missing or selected labels. It is not shown in a labelling session."""


class TooFewClassesError(DataError):
    """The images have fewer than two classes."""


@dataclass(frozen=True)
class UnlabelledRow:
    """An image file without a label, and the group, split and cells of its table row if it has one."""

    path: Path
    group: str | None = None
    split: str | None = None
    columns: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ImageListing:
    """Labelled image files, as parallel lists.

    Attributes:
        paths: Absolute paths.
        labels: Class names. With `is_multilabel`, each image's labels joined into one string.
        groups: Group ids, such as patients, each of which stays within one split; None where unknown.
        splits: The user-specified "train", "val" or "test"; None where unspecified.
        root: The listed directory, or the base of relative paths.
        warnings: Messages for the user, such as which files were excluded.
        grouping: The column, pattern or `subfolder` that defined the groups; None for a `group` column.
        columns: The values of the other manifest columns for each image.
        is_multilabel: Whether an image may have any number of labels.
        value_column: For regression, the name of the column whose numbers are the labels.
        classes: The class names in the order that the format declares, or None.
        link_keys: Internal keys. Images with equal keys are also assigned to one group.
        info_messages: How the input was interpreted, such as which columns were used.
        format: The name of the reader.
        unlabelled_rows: The table's other rows, which have no label.
        case_columns: If the images belong to cases, the columns that define those.
    """

    paths: list[Path]
    labels: list[str]
    groups: list[str | None] | None
    splits: list[str | None] | None
    root: Path
    warnings: list[str] = field(default_factory=list)
    grouping: str | None = None
    columns: list[dict[str, str]] | None = None
    is_multilabel: bool = False
    link_keys: list[str | None] | None = None
    classes: list[str] | None = None
    value_column: str | None = None
    info_messages: list[str] = field(default_factory=list, compare=False)
    format: str | None = field(default=None, compare=False)
    unlabelled_rows: list[UnlabelledRow] = field(default_factory=list, compare=False)
    case_columns: CaseColumns | None = None

    def __post_init__(self) -> None:
        if self.splits and EVAL_SPLIT in self.splits:
            eval_alias = "test" if "val" in self.splits else "val"
            object.__setattr__(
                self, "splits", [eval_alias if split == EVAL_SPLIT else split for split in self.splits]
            )


def parse_split_name(text: str) -> str | None:
    """Return the member of `SPLIT_ORDER` for a name such as `Training`, `valid` or `test_set`, or None."""
    match = _SPLIT_NAME_PATTERN.fullmatch(text.strip().lower())
    return _SPLIT_ALIASES[match[1]] if match else None


def select_held_out_split(splits: Iterable[str | None]) -> str | None:
    """Return the last of `splits` in `SPLIT_ORDER`, so that an image listed in two is never trained on."""
    return max(filter(None, splits), key=SPLIT_ORDER.index, default=None)


def resolve_split_alias(split: str | None, existing_splits: Container[str | None]) -> str | None:
    """Treat `val` and `eval` as aliases, as in `val.csv` for `eval/`, unless both exist."""
    alias = {"val": EVAL_SPLIT, EVAL_SPLIT: "val"}.get(split or "", split)
    return alias if split not in existing_splits and alias in existing_splits else split


def normalize_unicode(text: str) -> str:
    """Return `text` in NFC, because macOS stores accented letters decomposed."""
    return unicodedata.normalize("NFC", text)


def casefold_text(text: str) -> str:
    """Return a comparison key for `text` that ignores case and Unicode normal form."""
    return normalize_unicode(text).casefold()


def format_quoted_names(names: Iterable[str], max_items: int = 12) -> str:
    quoted_names = [repr(shorten_text(name)) for name in names]
    suffix = f" and {len(quoted_names) - max_items:,} more" if len(quoted_names) > max_items else ""
    return ", ".join(quoted_names[:max_items]) + suffix


def extract_groups_by_pattern(paths: Sequence[Path], pattern: str, warnings: list[str]) -> list[str | None]:
    """Return the first capture group, or else the whole match, of `pattern` in each file name."""
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise OptionError(f"The group pattern '{pattern}' is not a regular expression: {error}.") from None
    matches = (expression.search(path.name) for path in paths)
    groups = [(match[min(1, expression.groups)] or None) if match else None for match in matches]
    if not any(groups):
        raise DataError(
            f"The group pattern '{pattern}' matches no file name (the first is '{paths[0].name}'). "
            r"Pass a regular expression such as 'patient(\d+)', a manifest's column, or 'subfolder'."
        )
    if re.fullmatch(r"[\w -]+", pattern):  # a literal would assign all matching files to one group
        raise DataError(
            f"`group` is invalid: the data has no column '{pattern}' to group by, and as a pattern it yields "
            r"one group. Pass a column name, or a regular expression such as 'patient(\d+)'."
        )
    if unmatched_count := groups.count(None):
        count_text = format_count(unmatched_count, "file name")
        warnings.append(f"The group pattern '{pattern}' does not match {count_text}.")
    return groups
