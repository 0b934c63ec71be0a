"""Parsing of the `review` manifest. It is identified by its header and parsed without format heuristics."""

from visionkit.datasets.label_normalization import is_missing_value, is_unlabelled_name
from visionkit.datasets.tabular.table import TextTable
from visionkit.tasks.label_parsing import LABEL_SEPARATOR
from visionkit.utils.formatting import format_count

STATUS_COLUMN = "review_status"
# The source of a row's label: the original dataset, or an annotator in the review page.
STATUS_GIVEN = "given"
STATUS_LABELLED = "labelled"


def is_review_manifest(table: TextTable, columns: list[str]) -> bool:
    return STATUS_COLUMN in table.columns and columns in (["label"], ["labels"])


def is_unlabelled_cell(cell: str) -> bool:
    """Return whether `cell` marks an unlabelled image. `#N/A` does, but `nan` may be a class name."""
    return not cell or is_unlabelled_name(cell) or (cell.startswith("#") and is_missing_value(cell))


def split_label_cell(cell: str, *, is_multilabel: bool) -> list[str]:
    return [*filter(None, map(str.strip, cell.split(LABEL_SEPARATOR)))] if is_multilabel else [cell]


def get_selection_bias_warnings(table: TextTable, rows: list[int]) -> list[str]:
    """Return a warning if the labelled `rows` are a subset that an annotator or a model selected."""
    statuses = table.columns[STATUS_COLUMN]
    labelled_count = sum(statuses[row].startswith(STATUS_LABELLED) for row in rows)
    has_test_split = any("test" in table.columns[name] for name in table.find_columns(["split"]))
    if not labelled_count or all(statuses) or has_test_split:
        return []
    return [
        f"`review` selected {format_count(labelled_count, 'labelled image')} from a larger pool, not at "
        "random, so scores on them may be biased. Its random check gives an unbiased estimate."
    ]
