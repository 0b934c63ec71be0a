"""The order in which a report shows errors, and their relation to duplicates."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, islice, zip_longest

from visionkit.report.content import ReportContent
from visionkit.report.selection import PredictionExample, list_errors

# Limits the report's generation time, because each heatmap requires a forward pass of the model.
MAX_HEATMAP_COUNT = 18


def number_paths(path_sets: Sequence[Sequence[str]]) -> dict[str, int]:
    """Return the 1-based number of each path's set, which is its `number` in `findings.csv`."""
    return {path: number for number, paths in enumerate(path_sets, 1) for path in paths}


def select_heatmap_errors(content: ReportContent) -> list[PredictionExample]:
    """Return the most confident errors of each label, at most one per duplicate set, grouped by label.

    The labels are selected in round-robin order, so that a frequent label cannot displace a rare one.
    """
    if not content.results or not content.results.explain:
        return []
    set_numbers = number_paths(content.duplicates)
    distinct_errors: dict[int | str, PredictionExample] = {}
    for error in list_errors(content.results):
        distinct_errors.setdefault(set_numbers.get(error.path, error.path), error)
    errors_by_label: defaultdict[int | str, list[PredictionExample]] = defaultdict(list)
    for error in distinct_errors.values():
        errors_by_label[error.class_index if content.task.is_multilabel else error.label].append(error)
    interleaved_errors = filter(
        None, chain(*zip_longest(*islice(errors_by_label.values(), MAX_HEATMAP_COUNT)))
    )
    selected_errors = set(islice(interleaved_errors, MAX_HEATMAP_COUNT))
    return [error for error in chain(*errors_by_label.values()) if error in selected_errors]


def order_errors(content: ReportContent, leading_errors: list[PredictionExample]) -> list[PredictionExample]:
    """Return `leading_errors`, followed by the other errors in order of decreasing confidence."""
    return list(dict.fromkeys([*leading_errors, *(list_errors(content.results) if content.results else ())]))


def create_duplicate_tags(content: ReportContent) -> dict[str, str]:
    """Return a caption such as "Duplicate set 3" or "Label conflict 1" for each path that has duplicates."""
    conflicts = (content.audit or {}).get("conflicts", ())
    return {
        path: f"{name} {number}"
        for name, path_sets in (("Duplicate set", content.duplicates), ("Label conflict", conflicts))
        for path, number in number_paths(path_sets).items()
    }
