"""Metric tables for publication, with 95% confidence intervals."""

from visionkit.evaluation import Interval
from visionkit.report.content import AnyScores, ReportContent
from visionkit.report.selection import CLASS_METRIC_NAMES, list_subgroup_scores
from visionkit.tasks import MetricScale
from visionkit.tasks.metric_scale import PercentageScale
from visionkit.utils.formatting import capitalize_first_letter

TABLE_NAMES = ("summary", "classes")


def build_paper_tables(content: ReportContent) -> dict[str, list[list[str]]]:
    """Return the rows of each of `TABLE_NAMES`, header first: image-level, group-level and by subgroup."""
    entries: list[tuple[list[str], AnyScores]] = []
    for source, results in (("test", content.results), ("pooled folds", content.pooled_results)):
        if results:
            source += f" ({content.score_caveat})" if content.score_caveat else ""
            entries.append(([source, f"all {results.unit}s"], results.scores))
            if results.per_case and (results.unit == "image" or results.per_case.scores.n < results.scores.n):
                entries.append(([source, "each group once"], results.per_case.scores))
            for column in results.by:
                subgroup_scores = list_subgroup_scores(results, column)
                entries += [([source, f"{column}: {value}"], scores) for value, scores in subgroup_scores]
    if not entries:
        return {}
    metric_names = content.task.metric_names
    scales = {key: content.task.get_metric_scale(key) for key in metric_names}
    metric_headers = [
        capitalize_first_letter(name) + (" (%)" if scales[key].is_percentage else "")
        for key, name in metric_names.items()
    ]
    summary_rows = [["Answers", "Cases", "N", *metric_headers]]
    class_keys = _list_class_metrics(entries[0][1])
    class_rows = [
        ["Answers", "Cases", "Class", "N", *(f"{CLASS_METRIC_NAMES[key]} (%)" for key in class_keys)]
    ]
    for row_headers, scores in entries:
        cells = [
            _format_score(getattr(scores, key), scores.intervals[key], scales[key]) for key in metric_names
        ]
        summary_rows.append([*row_headers, str(scores.n), *cells])
        for name, row in scores.per_class.items():
            cells = [
                _format_score(getattr(row, key), row.intervals[key], PercentageScale()) for key in class_keys
            ]
            class_rows.append([*row_headers, name, str(row.support), *cells])
    tables = zip(TABLE_NAMES, (summary_rows, class_rows), strict=True)
    return {name: rows for name, rows in tables if len(rows) > 1}


def _list_class_metrics(scores: AnyScores) -> list[str]:
    """Return the keys of the stored per-class metrics. Runs before format version 3 lack `npv`."""
    rows = scores.per_class.values()
    return [key for key in CLASS_METRIC_NAMES if all(key in row.intervals for row in rows)]


def _format_score(value: float | None, interval: Interval | None, scale: MetricScale) -> str:
    if value is None or interval is None:
        return "undefined"
    return "{} ({} to {})".format(*map(scale.format_number, (value, *interval)))
