"""Scores per group (such as a patient) and per subgroup (a value of a metadata column)."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from visionkit import report
from visionkit.datasets import ImageDataset
from visionkit.datasets.formats.listing import format_quoted_names
from visionkit.datasets.label_normalization import is_missing_id
from visionkit.errors import OptionError, format_suggestion
from visionkit.evaluation.subgroups import find_shared_classes, find_underperforming_subgroups
from visionkit.images import natural_key
from visionkit.model_card import ModelCard
from visionkit.runs.image_index import INFERRED_GROUP_COLUMN, drop_generated_name
from visionkit.tasks import ClassificationTask
from visionkit.utils.csv_files import normalize_column_name, normalize_id

MISSING_VALUE = "(missing)"
_MAX_SUBGROUP_COUNT = 100
_MAX_UNBINNED_VALUES = 10
_NUMBER_PATTERN = re.compile(r"-?\d+(\.\d+)?")
_ID_COLUMN_PATTERN = re.compile("id$|group|site|cent(er|re)|hospital|scanner|device")


def extract_column(column_values: Sequence[Mapping[str, str]], column: str) -> tuple[str, np.ndarray]:
    """Return the dataset's name for `column`, and its (num_images,) values, with one spelling per id."""
    column_by_key = {normalize_column_name(name): name for row in column_values for name in row}
    if (name := column_by_key.get(normalize_column_name(column))) is None:
        hint = "It has only image and label columns."
        if column_by_key:
            hint = f"Its columns are {format_quoted_names(column_by_key.values(), 30)}."
        suggestion = format_suggestion(column, column_by_key.values())
        raise OptionError(f"The dataset has no column {column!r} for `by` or `folds`.{suggestion} {hint}")
    spelling_by_id: dict[str, str] = {}
    texts = (row.get(name, "") for row in column_values)
    return name, np.array(
        [
            MISSING_VALUE
            if is_missing_id(text) and text.casefold() != "none"
            else spelling_by_id.setdefault(normalize_id(text), text)
            for text in texts
        ]
    )


def assign_subgroups(column_values: Sequence[Mapping[str, str]], column: str) -> tuple[str, np.ndarray]:
    """Return the name and (num_images,) values of `column`, with numbers such as age binned by quartile."""
    name, values = extract_column(column_values, column)
    observed_mask = values != MISSING_VALUE
    unique_values = set(values[observed_mask].tolist())
    if (
        len(unique_values) > _MAX_UNBINNED_VALUES
        and all(_NUMBER_PATTERN.fullmatch(value) for value in unique_values)
        and not _ID_COLUMN_PATTERN.search(normalize_column_name(name))
    ):
        numbers = values[observed_mask].astype(float)
        values = values.astype(object)
        quartiles = np.searchsorted(np.quantile(numbers, [0.25, 0.5, 0.75]), numbers)
        bin_names = {
            quartile: f"{numbers[quartiles == quartile].min():g} to {numbers[quartiles == quartile].max():g}"
            for quartile in set(quartiles)
        }
        values[observed_mask] = [bin_names[quartile] for quartile in quartiles]
    elif len(unique_values) > _MAX_SUBGROUP_COUNT:
        raise OptionError(
            f"The --by column {name!r} must have <= {_MAX_SUBGROUP_COUNT} distinct values; "
            f"got {len(unique_values):,}."
        )
    return name, values.astype(str)


def add_subgroup_scores(
    results: report.Results, model_card: ModelCard, by: Sequence[str], dataset: ImageDataset | None = None
) -> report.Results:
    """Return `results` with the scores of each group, and of each value of the columns `by`.

    Bins and spellings are derived from all of `dataset`, so that they are consistent across its subsets.
    """
    all_rows = results.cells
    if dataset is not None and by:
        all_rows = [dataset.cells_of(i) | dataset.get_inferred_group_column(i) for i in range(len(dataset))]
    # Skip `by` columns that are absent from `results.cells`, as can happen in an update's test split.
    column_names = {normalize_column_name(name) for row in results.cells for name in row}
    column_subgroups = {}
    overall_scores = {}
    for column in (column for column in by if normalize_column_name(column) in column_names):
        name, all_values = assign_subgroups(all_rows, column)
        subgroup_by_value = dict(zip((row.get(name) for row in all_rows), all_values, strict=True))
        values = np.array([subgroup_by_value[row.get(name)] for row in results.cells])
        overall_scores[name], column_subgroups[name] = _score_subgroups(results, values)
    return dataclasses.replace(
        results, per_group=_score_groups(results, model_card), by=column_subgroups, by_overall=overall_scores
    )


def _score_subgroups(
    results: report.Results, values: np.ndarray
) -> tuple[report.Subgroup, dict[str, report.Subgroup]]:
    """Return the overall scores and those per value in (num_images,) `values`, over the same classes."""
    task = results.task
    classes = results.scores.classes
    clusters = results.clusters
    assert clusters is not None
    class_mask = np.ones(len(classes), bool)
    comparable_values: Collection[str] = set(values.tolist())
    shortfalls: Mapping[str, float] = {}
    if isinstance(task, ClassificationTask):
        label_matrix = task.to_label_matrix(results.labels, len(classes))
        class_mask, comparable_values = find_shared_classes(label_matrix, values)
        correct_mask = task.is_correct(results.labels, results.answers)
        strata = task.compute_strata(results.labels)
        shortfalls = find_underperforming_subgroups(correct_mask, strata, clusters, values)
    shared_classes = list(itertools.compress(classes, class_mask))

    def score_subset(selection: np.ndarray, is_comparable: bool, shortfall: float | None) -> report.Subgroup:
        scores = task.compute_scores(
            results.labels[selection],
            results.probabilities[selection],
            classes,
            predicted=results.answers[selection],
            groups=clusters[selection],
            class_mask=class_mask if is_comparable else None,
        )
        if is_comparable:
            return report.Subgroup(scores, shortfall, shared_classes)
        undefined_metrics: dict[str, Any] = dict.fromkeys(task.macro_metrics)
        scores = dataclasses.replace(
            scores, **undefined_metrics, intervals={**scores.intervals, **undefined_metrics}
        )
        return report.Subgroup(scores, shortfall, [])

    return score_subset(np.arange(len(values)), bool(comparable_values), None), {
        value: score_subset(values == value, value in comparable_values, shortfalls.get(value))
        for value in sorted(set(values.tolist()), key=natural_key)
    }


def encode_subgroup_metrics(results: report.Results) -> dict[str, Any]:
    metrics: dict[str, Any] = {}
    if group_scores := results.per_group:
        metrics["per_group"] = group_scores.scores.to_dict() | {
            "mixed_groups": group_scores.mixed,
            "duplicates_only": results.groups_are_duplicates,
        }
    if results.by:
        metrics["by"] = {
            column: {value: subgroup.to_dict() for value, subgroup in values.items()}
            for column, values in results.by.items()
        }
        metrics["by_overall"] = {
            column: subgroup.to_dict() for column, subgroup in results.by_overall.items()
        }
    return metrics


def _score_groups(results: report.Results, model_card: ModelCard) -> report.PerGroup | None:
    """Score per-group mean probabilities; None if ungrouped or most images are in mixed-label groups."""
    names = [drop_generated_name(row.get("group")) or row.get(INFERRED_GROUP_COLUMN) for row in results.cells]
    if not any(names) or results.clusters is None:
        return None
    keys = [f"group {normalize_id(name)}" if name else f"alone {index}" for index, name in enumerate(names)]
    _, first_rows, group_ids, group_sizes = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    mismatches = (results.labels != results.labels[first_rows][group_ids]).reshape(len(keys), -1).any(axis=1)
    is_uniform = np.bincount(group_ids, mismatches) == 0
    if group_sizes[is_uniform].sum() < len(keys) / 2:
        return None
    probability_sums = np.zeros((len(first_rows), results.probabilities.shape[1]))
    np.add.at(probability_sums, group_ids, results.probabilities)
    mean_probabilities = (probability_sums / group_sizes[:, None])[is_uniform]
    indices = first_rows[is_uniform]
    scores = model_card.task.compute_scores(
        results.labels[indices],
        mean_probabilities,
        model_card.classes,
        predicted=model_card.task.apply_decision_rule(mean_probabilities, model_card.calibration),
        groups=results.clusters[indices],
    )
    return report.PerGroup(scores, int((~is_uniform).sum()))
