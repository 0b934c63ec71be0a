"""Label Studio's CSV and JSON-MIN exports, in which a row is one annotation or an unannotated task."""

from visionkit.datasets.tabular.table import TextTable

_ANNOTATION_ID_COLUMN = "annotation_id"


def is_export(table: TextTable) -> bool:
    return {_ANNOTATION_ID_COLUMN, "annotator", "lead_time"} <= table.columns.keys()


def get_reserved_columns(table: TextTable) -> list[str]:
    """Return the Label Studio metadata columns of `table`, to exclude from label column detection."""
    return table.find_columns(["agreement", "history"]) if is_export(table) else []


def find_unannotated_rows(table: TextTable) -> set[int]:
    annotation_ids = table.columns[_ANNOTATION_ID_COLUMN] if is_export(table) else []
    return {row for row, annotation_id in enumerate(annotation_ids) if not annotation_id}
