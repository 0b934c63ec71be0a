"""Checks that generate the report's warnings, in order of decreasing severity."""

from collections.abc import Iterator, Mapping
from typing import Any

from visionkit.report.content import Caution, OperatingPoint, ReportContent, Results
from visionkit.report.task_report import TaskReport, create_task_report
from visionkit.utils.formatting import format_count, format_list, format_percent, quote_name, shorten_text

MIN_GROUP_COUNT = 100
MAX_INTERVAL_WIDTH = 0.10
MAX_GENERALIZATION_GAP = 0.10


def collect_warnings(content: ReportContent) -> list[Caution]:
    """Return `content.cautions`, followed by the warnings that the checks generate."""
    warnings = [Caution("", item) if isinstance(item, str) else item for item in content.cautions]
    if content.score_caveat:
        warnings.insert(0, Caution("Every score in this report has a caveat:", content.score_caveat))
    if content.audit:
        warnings += _check_leakage(content.audit)
        for shortcut in content.audit.get("shortcuts", ())[:3]:
            warnings.append(Caution("The dataset has a shortcut.", shortcut["text"], "shortcuts"))
    if content.results and content.pooled_results:
        warnings += _check_test_gap(content.results, content.pooled_results)
    warnings += _check_subgroups(content)
    if content.results:
        warnings += _check_primary_metric(content.results, is_cross_validated=bool(content.cross_validation))
        for point in content.results.operating_points:
            warnings += _check_operating_point(point)
        warnings += _check_selective_accuracy(content.results)
        warnings += create_task_report(content.task).check_results(content.results)
    warnings += _check_overfitting(content)
    if content.audit:
        warnings += _check_data_quality(content.audit, create_task_report(content.task))
    return warnings


def _check_leakage(audit: Mapping[str, Any]) -> Iterator[Caution]:
    if audit["leaks"] and not audit["leaks_left_out"]:
        yield Caution(
            "There is data leakage between splits.",
            f"A duplicate in another split was found for {format_count(len(audit['leaks']), 'image')}. A "
            "model can memorize those images, so the scores on this split are probably overestimated.",
            "leaks",
        )


def _check_test_gap(results: Results, pooled_results: Results) -> Iterator[Caution]:
    """Warn if the primary metric's interval in `results` is entirely worse than that in `pooled_results`."""
    key, name = results.task.primary_metric
    scale = results.task.get_metric_scale(key)
    interval = results.scores.intervals[key]
    pooled_interval = pooled_results.scores.intervals[key]
    if not (interval and pooled_interval):
        return
    is_worse = interval.low > pooled_interval.high if scale.is_error else interval.high < pooled_interval.low
    if is_worse:
        yield Caution(
            f"The model is clearly worse on the {results.split} images than in cross-validation.",
            f"Its {name} is {scale.format_value(getattr(results.scores, key))}, against "
            f"{scale.format_value(getattr(pooled_results.scores, key))}. It may overfit the scenes, patients "
            f"or devices of its training images, or the {results.split} images may be harder. Do not expect "
            "the cross-validation score on new images. More varied training images may help.",
            "folds",
        )


def _check_subgroups(content: ReportContent) -> Iterator[Caution]:
    """Warn once per underperforming subgroup, from the test results or else from the pooled folds."""
    reported_subgroups = set()
    for results, anchor in ((content.results, "by"), (content.pooled_results, "pooled-by")):
        for column, subgroups in results.by.items() if results else ():
            for value, (scores, accuracy_gap, _) in subgroups.items():
                if results and accuracy_gap and (column, value) not in reported_subgroups:
                    reported_subgroups.add((column, value))
                    key, name = results.task.primary_metric
                    scale = results.task.get_metric_scale(key)
                    overall_scores = (
                        results.by_overall[column].scores if results.by_overall else results.scores
                    )
                    yield Caution(
                        f"The model is clearly worse where {shorten_text(column)} is {quote_name(value)}.",
                        f"On those {format_count(scores.n, f'{results.split} {results.unit}')}, {name} is "
                        f"{scale.format_value(getattr(scores, key))}, against "
                        f"{scale.format_value(getattr(overall_scores, key))} overall. Their accuracy is "
                        f"{100 * accuracy_gap:.1f} points below that of other images of the same classes.",
                        anchor,
                    )


def _check_primary_metric(results: Results, *, is_cross_validated: bool) -> Iterator[Caution]:
    scores = results.scores
    key, name = results.task.primary_metric
    if not (interval := scores.intervals[key]):
        return
    yield from create_task_report(results.task).check_baseline(results)
    sample_size = format_count(scores.n, results.unit)
    if scores.n_groups < scores.n:
        noun = "group" if results.unit == "case" else "case"
        sample_size += f" in {format_count(scores.n_groups, f'independent {noun}')}"
    scale = results.task.get_metric_scale(key)
    interval_text = scale.format_interval(interval)
    detail = f"With {sample_size}, the 95% confidence interval of the {name} is {interval_text}."
    # An error has the unit of the labels, so its interval is compared with the baseline's error.
    max_width = MAX_INTERVAL_WIDTH * (scores.to_dict()["baseline"][key] * 2 if scale.is_error else 1)
    if scores.n_groups < MIN_GROUP_COUNT:
        yield Caution(f"The {results.split} set is small.", detail, "scores")
    elif interval.high - interval.low > max_width:
        remedy = "More" if is_cross_validated else "Cross-validation or more"
        detail += f" {remedy} images would narrow it."
        yield Caution("The confidence interval is wide.", detail, "scores")


def _check_operating_point(point: OperatingPoint) -> Iterator[Caution]:
    for name in ("sensitivity", "specificity"):
        target = getattr(point, name)
        achieved_rate = getattr(point.scores, name)
        if target is not None and achieved_rate is not None and achieved_rate < target:
            yield Caution(
                f"The {name} target was missed.",
                f"The threshold for {format_list([*map(quote_name, point.positive)], 'or')} was set for "
                f"{format_percent(target)} on validation images, "
                f"and reached {format_percent(achieved_rate)} here.",
                "operating-point",
            )


def _check_selective_accuracy(results: Results) -> Iterator[Caution]:
    policy = results.review_rule
    scores = results.selective_scores
    if policy and scores and scores.interval and scores.interval.high < policy.accuracy:
        yield Caution(
            "Selective prediction missed its target accuracy.",
            f"The predictions accepted without review have an accuracy of {format_percent(scores.accuracy)}, "
            f"for a target of {format_percent(policy.accuracy)}.",
            "review",
        )


def _check_overfitting(content: ReportContent) -> Iterator[Caution]:
    # A cross-fitted head fits its training images almost perfectly even if it generalizes well, so its gap
    # is only the error rate. `_check_test_gap` covers such a run.
    if not content.history or content.final_fit:
        return
    best_row = next(
        (row for row in content.history if row["epoch"] == content.best_epoch), content.history[-1]
    )
    train_accuracy = best_row.get("train_accuracy")
    val_accuracy = best_row.get("val_accuracy")
    if train_accuracy is None or val_accuracy is None:
        return
    if train_accuracy - val_accuracy > MAX_GENERALIZATION_GAP:
        yield Caution(
            "The model overfits its training images.",
            f"Its accuracy is {format_percent(train_accuracy)} on them, but {format_percent(val_accuracy)} "
            "on held-out images. The reported scores already reflect this. More data or stronger "
            "augmentation may help.",
            "history",
        )


def _check_data_quality(audit: Mapping[str, Any], task_report: TaskReport) -> Iterator[Caution]:
    if audit["conflicts"]:
        yield Caution(
            "Some labels conflict.",
            f"In {format_count(len(audit['conflicts']), 'set')} of duplicates, copies of one image have "
            "different labels. The labels are unchanged. Check them: other labels may be wrong too.",
            "conflicts",
        )
    if merges := audit.get("joined_groups"):
        yield Caution(
            "Duplicates merge some groups.",
            f"Duplicates have different group ids, so {sum(len(merge['groups']) for merge in merges):,} "
            f"groups count as {len(merges):,}. The largest has {format_count(merges[0]['images'], 'image')}. "
            "This reduces the effective sample size and can unbalance the split.",
            "joined",
        )
    if audit["unreadable"]:
        yield Caution(
            f"{format_count(len(audit['unreadable']), 'file')} could not be read.",
            "Unreadable files are excluded from all counts and scores.",
            "unreadable",
        )
    yield from task_report.check_imbalance(audit["imbalance"] or 0)
    if audit.get("groups_are_duplicates"):
        yield Caution(
            "The group ids identify only duplicates.",
            "They do not identify patients, so different images of one patient or object can be in both the "
            "training and the test split. Such data leakage inflates the scores.",
            "counts",
        )
    elif not (audit["groups_given"] or audit.get("groups_inferred")):
        yield Caution(
            "The dataset has no patient or group ids.",
            "A patient, object or scene that appears in several dissimilar images can be in more than one "
            "split. Such data leakage inflates the scores. A “group” column in a manifest prevents it.",
            "counts",
        )
