"""Text files that name one image in each line, followed by its values, as research datasets ship them."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from visionkit.datasets.formats.path_labels import parse_table_split, split_name_words
from visionkit.datasets.tabular.reader import read_text_lines
from visionkit.datasets.tabular.records import has_image_suffix
from visionkit.datasets.tabular.size_limits import check_shape
from visionkit.datasets.tabular.table import TextTable
from visionkit.images.discovery import IMAGE_SUFFIXES

LABEL_COLUMN = "label"
_PREVIEW_LINE_COUNT = 50
_FILE_NAME_PATTERN = re.compile(rf"(.{{1,500}}?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))(?:\s|$)", re.I)
_INTEGER_PATTERN = re.compile(r"-?\d{1,9}")
# keras-yolo3 and Roboflow's export for it list each box as `x_min,y_min,x_max,y_max,class_id`.
_BOX_PATTERN = re.compile(r"(-?[\d.]+,){4}\d{1,9}")
_METRICS_LINE_PATTERN = re.compile(r"\d+[\s,]+-?\d+\.\d*[1-9][-+.,\de\s]*")
# The words of a file name that say nothing about which attribute the file lists.
_FILLER_PATTERN = re.compile(
    r"(image|img|file|list|label|anno|annotation)s?|class(es)?|set|data|default|gt|ground|truth"
)
_COLUMN_BY_WORD = {
    **dict.fromkeys(("identity", "identities", "person", "patient", "patients", "subject", "group"), "group"),
    **dict.fromkeys(("split", "splits", "partition"), "partition"),
}

type ImageMatcher = Callable[[str], bool]


def read_id_table(path: Path, is_image: ImageMatcher) -> dict[str, str] | None:
    """Return the image path of each id if every line is `ID PATH`, as in CUB's `images.txt`."""

    def parse_pairs(lines: list[str]) -> dict[str, str] | None:
        rows = [line.split(maxsplit=1) for line in lines]
        paths_by_id = {row[0]: row[1] for row in rows if len(row) == 2 and not has_image_suffix(row[0])}
        return paths_by_id if len(paths_by_id) == len(rows) > 1 else None

    preview = parse_pairs(_read_content_lines(path, _PREVIEW_LINE_COUNT))
    if not (preview and all(map(has_image_suffix, preview.values()))):
        return None
    paths_by_id = parse_pairs(_read_content_lines(path))
    return paths_by_id if paths_by_id and any(map(is_image, paths_by_id.values())) else None


def read_text_list(path: Path, is_image: ImageMatcher, paths_by_id: Mapping[str, str]) -> TextTable | None:
    """Read a list whose lines begin with an image's name or id. Return None for any other text file."""

    accepts_numbers = has_list_name(path) and not is_metrics_log(path)

    def names_image(line: str) -> bool:
        name = _split_line(line)[0]
        # A number may be anything, such as an epoch, unless the file's name says that it lists images.
        is_plausible = not name.isdecimal() or accepts_numbers
        return is_plausible and (name in paths_by_id or is_image(name) or is_image(line))

    preview = _read_content_lines(path, _PREVIEW_LINE_COUNT)
    is_list = _is_majority([*map(names_image, preview[1:] or preview)])
    lines = _read_content_lines(path) if is_list or parse_table_split(path.name) else []
    # An official split list also applies to a subset of its images.
    if not (is_list or any(names_image(line) and not line.split()[0].isdecimal() for line in lines)):
        return None
    header = None
    # Unlike a row whose image is missing, a header has no file name and no numbers.
    fields = lines[0].split("\t") if "\t" in lines[0] else lines[0].split()
    is_textual = not any(has_image_suffix(field) or _INTEGER_PATTERN.fullmatch(field) for field in fields)
    if is_textual and not names_image(lines[0]) and not (len(fields) < 3 and re.search(r"[\d/]", lines[0])):
        header, lines = fields, lines[1:]
    has_bare_names = all(map(is_image, preview[1:]))  # names may contain spaces
    rows = [[line] if has_bare_names and is_image(line) else _split_line(line) for line in lines]
    value_rows = [row[1:] for row in rows]
    width = max(map(len, value_rows))
    check_shape(str(path), len(rows), width + 1)
    if header and width == 1 and {"label", "class", "category"} & set(split_name_words(header[-1])):
        header = [LABEL_COLUMN]
    if header and len(header) in (width, width + 1):  # CelebA's header omits the image column
        columns = dict(zip(header[len(header) - width :], _transpose_rows(value_rows), strict=False))
    else:
        columns = _name_columns(path, value_rows)
    names = [paths_by_id.get(row[0], row[0]) for row in rows]
    locations = [f"{path}, entry {number}" for number in range(1, len(rows) + 1)]
    return TextTable(str(path), {**columns, "path": names}, locations)


def has_list_name(path: Path) -> bool:
    """Return whether the name of `path` mentions a split, labels or groups."""
    words = split_name_words(path.stem)
    return bool(parse_table_split(path.name) or {"label", "labels", *_COLUMN_BY_WORD} & set(words))


def is_metrics_log(path: Path) -> bool:
    """Return whether most lines are a step number and fractions, as in `train_loss.txt`."""
    lines = _read_content_lines(path, _PREVIEW_LINE_COUNT)
    return _is_majority([bool(_METRICS_LINE_PATTERN.fullmatch(line[:200])) for line in lines])


def get_attribute_name(path: Path) -> str:
    """Return the attribute that a list is named after, such as `variant` for `images_variant_train.txt`."""
    words = split_name_words(path.stem)
    return "_".join(
        word for word in words if not (_FILLER_PATTERN.fullmatch(word) or parse_table_split(word))
    )


def _read_content_lines(path: Path, max_lines: int | None = None) -> list[str]:
    """Return the lines without comments, and without a first line that only counts the entries."""
    lines = [line for line in read_text_lines(path, max_lines) if line]
    lines = [line for line in lines if not line.startswith("#") or _FILE_NAME_PATTERN.match(line.split()[0])]
    has_count = len(lines) > 2 and lines[0].isdecimal() and all(len(line.split()) > 1 for line in lines[1:])
    return lines[1:] if has_count else lines


def _split_line(line: str) -> list[str]:
    if "\t" in line:
        return [field.strip() for field in line.split("\t")]
    if match := _FILE_NAME_PATTERN.match(line):  # Datumaro quotes a name that contains spaces
        return [match[1].replace('"', ""), *line[match.end() :].split()]
    return line.split()


def _name_columns(path: Path, rows: list[list[str]]) -> dict[str, list[str]]:
    """Return the values of a list without a header as columns, named after their role."""
    if any(rows) and all(_BOX_PATTERN.fullmatch(cell) for row in rows for cell in row):
        label_ids = [sorted({cell.rpartition(",")[2] for cell in row}) for row in rows]
        is_multilabel = any(len(ids) > 1 for ids in label_ids)
        return {f"{LABEL_COLUMN}s" if is_multilabel else LABEL_COLUMN: [*map("|".join, label_ids)]}
    columns = _transpose_rows(rows)
    if not columns or _is_majority([*map(has_image_suffix, columns[0])]):  # a second path, such as a mask's
        return {}
    role = next(
        (_COLUMN_BY_WORD[word] for word in split_name_words(path.stem) if word in _COLUMN_BY_WORD), None
    )
    has_one_split = parse_table_split(path.name) in ("train", "val", "test") and "test_split" not in path.stem
    if role and len(columns) == 1 and not has_one_split:
        return {role: columns[0]}
    # Datumaro names each list after its subset, and writes any number of ids from `synsets.txt`.
    has_synsets = path.with_name("synsets.txt").exists()
    attribute = get_attribute_name(path)
    name = LABEL_COLUMN if parse_table_split(path.name) or has_synsets or not attribute else attribute
    is_ragged = len(set(map(len, rows))) > 1
    is_numeric = [all(_INTEGER_PATTERN.fullmatch(cell) for cell in set(column) if cell) for column in columns]
    if len(columns) == 1:
        return {name: columns[0]}
    if not all(is_numeric):
        has_box = not is_ragged and len(columns) > 4 and all(is_numeric[1:])
        return {name: columns[0] if has_box else [" ".join(row) for row in rows]}
    if is_ragged or has_synsets:
        return {f"{name}s": ["|".join(row) for row in rows]}
    if {cell for column in columns for cell in column} <= {"0", "1", "-1"}:
        return {f"{name} {index}": column for index, column in enumerate(columns)}
    other_columns = {f"column {number}": column for number, column in enumerate(columns[1:], 3)}
    # In a class hierarchy, the first id determines the coarser ones.
    is_hierarchy = len(set(map(tuple, rows))) == len(set(columns[0]))
    return {name if is_hierarchy else "column 2": columns[0], **other_columns}


def _transpose_rows(rows: Sequence[Sequence[str]]) -> list[list[str]]:
    return [[row[index] if index < len(row) else "" for row in rows] for index in range(max(map(len, rows)))]


def _is_majority(flags: Sequence[bool]) -> bool:
    return sum(flags) > len(flags) / 2
