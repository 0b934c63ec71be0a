"""The result object that `train`, `evaluate` and `update` return."""

import html
import os
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from visionkit.evaluation import Interval
from visionkit.report.leaderboard import LeaderboardEntry, format_leaderboard_rows
from visionkit.report.selection import format_overall_row_name, rank_by_miss_rate, should_show_group_scores
from visionkit.report.task_report import create_task_report
from visionkit.tasks import Task, infer_stored_task
from visionkit.utils.formatting import format_count, format_interval, format_percent, quote_name
from visionkit.utils.schema import decode_record

# Longer leaderboard names, as those of large blends, continue on further lines.
_MAX_NAME_WIDTH = 48


@dataclass(frozen=True)
class Run(os.PathLike[str]):
    """A result directory. It is path-like, so it can be passed as a path, as in `load(run)`.

    Attributes:
        metrics: The content of `metrics.json`.
        history: One row per epoch. It prints as a table.
    """

    folder: Path
    metrics: dict[str, Any] = field(repr=False)
    history: list[dict[str, Any]] = field(default_factory=list, repr=False)

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    @property
    def leaderboard(self) -> list[LeaderboardEntry]:
        """The score and cost of each candidate, in the order of evaluation. Empty for `evaluate`."""
        return [decode_record(LeaderboardEntry, fields) for fields in self.metrics.get("leaderboard", ())]

    def _repr_html_(self) -> str:
        return f"<pre style='white-space: pre-wrap'>{html.escape(self.summary())}</pre>"

    def summary(self) -> str:
        """Return the text summary of the results that the commands print."""
        lines = ["No test score: too few images for a test split, or split.test is 0."]
        unit = self.metrics.get("unit", "image")
        if (test_metrics := self.metrics["test"]) is not None:
            task = infer_stored_task(test_metrics, self.metrics.get("task"))
            lines = _format_test_scores(test_metrics, task, unit)
            lines += _format_subgroup_scores(self.metrics, test_metrics["n"], task, unit)
        fold_metrics = self.metrics.get("cross_validation")
        if fold_metrics and not fold_metrics.get("sets_threshold"):
            task = infer_stored_task(fold_metrics["mean"], self.metrics.get("task"))
            metric_texts = (
                f"{label} {task.get_metric_scale(key).format_value(fold_metrics['mean'][key])} ± "
                f"{task.get_metric_scale(key).format_number(fold_metrics['std'][key])}"
                for key, label in task.metric_names.items()
                if fold_metrics["mean"][key] is not None
            )
            means_text = f" {', '.join(metric_texts)}" if create_task_report(task).shows_fold_means else ""
            lines.append(f"Over {len(fold_metrics['folds'])} folds:{means_text}")
            pooled_scores = fold_metrics.get("pooled")
            if pooled_scores and pooled_scores[task.primary_metric[0]] is not None:
                lines += [
                    f"  pooled, {_format_primary_metric(pooled_scores, unit, task)}",
                    *_format_subgroup_scores(fold_metrics, pooled_scores["n"], task, unit),
                ]
        lines += _format_input_scores(self.metrics)
        lines += _format_leaderboard(self.leaderboard, self.metrics)
        shortcuts = (f"Shortcut: {text}" for text in self.metrics.get("shortcuts", ()))
        location = f"Report: {self.report}" if self.report.exists() else f"Directory: {self.folder}"
        return "\n".join([*lines, *shortcuts, *self.metrics.get("changes", ()), location])


CROSS_VALIDATION_CAVEAT = "cross-validated, since there is no test split"


def _format_test_scores(test_metrics: dict[str, Any], task: Task, unit: str) -> list[str]:
    caveat = f" [{test_metrics['caveat']}]" if "caveat" in test_metrics else ""
    unit = unit if CROSS_VALIDATION_CAVEAT in caveat else f"test {unit}"
    lines = [f"On {format_count(test_metrics['n'], unit)}:"]
    label_width = max(map(len, task.metric_names.values())) + 1
    for key, label in task.metric_names.items():
        if test_metrics[key] is None:
            continue
        scale = task.get_metric_scale(key)
        interval = scale.format_interval(Interval(*test_metrics["intervals"][key]))
        baseline = scale.format_value(test_metrics["baseline"][key])
        lines.append(
            f"  {label:<{label_width}}{scale.format_value(test_metrics[key]):>6}  "
            f"(95% confidence interval {interval}; baseline {baseline}){caveat}"
        )
    lines += [f"  {line}{caveat}" for line in create_task_report(task).format_summary(test_metrics)]
    ranked_classes = rank_by_miss_rate(
        {
            name: (row["support"], row["sensitivity"])
            for name, row in test_metrics.get("per_class", {}).items()
        }
    )
    for name, miss_count, support in ranked_classes[:1]:
        if miss_count:
            noun = create_task_report(task).text["class"]
            lines.append(f"  weakest {noun} {quote_name(name)}: {miss_count:,} of {support:,} missed{caveat}")
    for point in test_metrics.get("operating_points") or filter(None, [test_metrics.get("operating_point")]):
        rates = ", ".join(f"{name} {format_percent(point[name])}" for name in ("sensitivity", "specificity"))
        lines.append(f"  for {', '.join(point['positive'])}: {rates}{caveat}")
        lines += [
            f"  That is below the target {name} of {100 * target:g}%."
            for name, target in point.get("target", {}).items()
            if target is not None and point[name] is not None and point[name] < target
        ]
    if review := test_metrics.get("review"):
        accuracy_text = ""
        if review["n"]:
            interval = format_interval(Interval(*review["interval"]))
            accuracy_text = f": accuracy {format_percent(review['accuracy'])} ({interval})"
        lines.append(
            f"  {format_percent(review['share'])} need no review{accuracy_text}, for a target of "
            f"{100 * review['target']:g}%{caveat}"
        )
    return lines


def _format_input_scores(metrics: dict[str, Any]) -> list[str]:
    if not (entries := metrics.get("input_scores")):
        return []
    task = infer_stored_task(metrics["test"] or metrics["val"], metrics.get("task"))
    key, name = task.primary_metric
    width = max(len(entry["inputs"]) for entry in entries)
    return [
        f"By input, {name} on {entries[0]['held_out']:,} held-out cases (* selected):",
        *(
            f"{'*' if entry['selected'] else ' '} {entry['inputs']:<{width}}  "
            f"{task.get_metric_scale(key).format_value(entry['score'])}"
            for entry in entries
        ),
    ]


def _format_leaderboard(entries: list[LeaderboardEntry], metrics: dict[str, Any]) -> list[str]:
    if not entries:
        return []
    test_metrics = metrics["test"] or {}
    task = infer_stored_task(test_metrics or metrics["val"], metrics.get("task"))
    if not create_task_report(task).shows_leaderboard:
        return []
    caveat = test_metrics.get("caveat", CROSS_VALIDATION_CAVEAT)
    caveat = "" if caveat == CROSS_VALIDATION_CAVEAT else f"  [{caveat}]"
    rows = format_leaderboard_rows(entries, task)
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    name_width = min(name_width, _MAX_NAME_WIDTH)
    lines = ["Leaderboard, on held-out images outside the test split (* selected):"]
    for entry, (name, *cells) in zip([None, *entries], rows, strict=True):
        first_line, *other_lines = textwrap.wrap(name, name_width, break_on_hyphens=False)
        line = "  ".join([first_line.ljust(name_width), *map(str.rjust, cells, widths, strict=True)])
        lines.append(f"{'*' if entry and entry.selected else ' '} {line}{caveat if entry else ''}")
        lines += [f"    {other_line}" for other_line in other_lines]
    return lines


def _format_subgroup_scores(metrics: dict[str, Any], image_count: int, task: Task, unit: str) -> list[str]:
    group_scores = metrics.get("per_group")
    lines = []
    if (
        group_scores
        and not group_scores.get("duplicates_only")
        and should_show_group_scores(
            group_scores["n"] + (mixed_count := group_scores["mixed_groups"]), image_count
        )
    ):
        exclusion_note = f"; excluded {mixed_count:,} with mixed labels" if mixed_count else ""
        lines.append(f"  per group, {_format_primary_metric(group_scores, 'group', task)}{exclusion_note}")
    for column, values in metrics.get("by", {}).items():
        if overall_scores := metrics.get("by_overall", {}).get(column):
            shared_count = len(overall_scores["averaged_over"])
            num_classes = len(overall_scores["classes"])
            if task.primary_metric[0] in task.macro_metrics and shared_count < num_classes:
                name = format_overall_row_name(shared_count, num_classes)
                lines.append(f"  {column} {name}, {_format_primary_metric(overall_scores, unit, task)}")
        for value, scores in values.items():
            line = f"  {column} {value}, {_format_primary_metric(scores, unit, task)}"
            if shortfall := scores["shortfall"]:
                line += f", clearly worse: accuracy {100 * shortfall:.1f} points lower on the same classes"
            lines.append(line)
    return lines


def _format_primary_metric(scores: dict[str, Any], unit: str, task: Task) -> str:
    key, name = task.primary_metric
    if key not in task.macro_metrics:  # a ROC AUC, for example, is undefined in a subgroup of one class
        defined_metrics = (item for item in task.metric_names.items() if scores[item[0]] is not None)
        key, name = next(defined_metrics, (key, name))
    if scores[key] is None:
        return f"{format_count(scores['n'], unit)}: {name} undefined, as some compared labels are missing"
    scale = task.get_metric_scale(key)
    interval = scale.format_interval(Interval(*scores["intervals"][key]))
    return f"{format_count(scores['n'], unit)}: {name} {scale.format_value(scores[key])} ({interval})"
