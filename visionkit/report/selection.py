"""Selection and ordering of the images, classes and metrics that the report displays."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, zip_longest
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from visionkit.evaluation import Scores
from visionkit.report.content import AnyScores, CrossValidation, ReportContent, Results
from visionkit.report.task_report import create_task_report
from visionkit.tasks import ClassificationTask

SAMPLE_IMAGE_COUNT = 18
# The maximum number of images shown per group. The group's other files are listed in a table.
MAX_GROUP_IMAGES = 24
MAX_EXEMPLAR_COUNT = 24
NO_LABEL_TEXT = "no label"
MAX_LISTED_FILES = 2000
MAX_MATRIX_CLASSES = 12
MAX_TABLE_ROWS = 200
CLASS_METRIC_NAMES = {
    "sensitivity": "Sensitivity", "specificity": "Specificity", "precision": "Precision", "npv": "NPV",
    "f1": "F1", "roc_auc": "ROC AUC", "average_precision": "Average precision",
}  # fmt: skip


class PredictionExample(NamedTuple):
    """An image with its label, and the model's prediction and confidence for the class `class_index`."""

    path: str
    label: str
    prediction: str
    confidence: float | None
    class_index: int


class ConfusionSubmatrix(NamedTuple):
    """The confusion matrix of a subset of classes. `other_counts` sums each row's omitted columns."""

    classes: list[str]
    counts: list[list[int]]
    other_counts: list[int]


def select_sample_paths(label_by_path: Mapping[str, str]) -> list[str]:
    """Sample evenly spaced paths from the classes in round-robin order, and return them sorted by class."""
    paths_by_class = defaultdict(list)
    for path, label in label_by_path.items():
        paths_by_class[label].append(path)
    per_class_count = -(-SAMPLE_IMAGE_COUNT // max(len(paths_by_class), 1))
    class_samples = [
        paths[:: max(len(paths) // per_class_count, 1)][:per_class_count]
        for paths in [*paths_by_class.values()][:: max(len(paths_by_class) // SAMPLE_IMAGE_COUNT, 1)]
    ]
    interleaved_paths = (path for row in zip_longest(*class_samples) for path in row if path is not None)
    return sorted(islice(interleaved_paths, SAMPLE_IMAGE_COUNT), key=label_by_path.__getitem__)


def iterate_paths(content: ReportContent) -> Iterator[str]:
    """Yield all image paths in `content`, whose common prefix is the dataset directory."""
    yield from content.label_of
    yield from content.results.paths if content.results else ()
    yield from content.cross_validation.paths if content.cross_validation else ()
    if audit := content.audit:
        yield from audit["unreadable"]
        yield from (path for group in (*audit["duplicates"], *audit["conflicts"]) for path in group)
        yield from (leak[key] for leak in audit["leaks"] for key in ("path", "matches"))
        yield from (outlier["path"] for outlier in audit["odd_sizes"])


def sort_by_label_frequency(group: Sequence[str], label_by_path: Mapping[str, str]) -> list[str]:
    """Sort `group` with one path per label first, so that truncation keeps every label; then rarest first."""
    label_counts = Counter(map(label_by_path.get, group))
    ranked_paths = sorted(group, key=lambda path: label_counts[label_by_path.get(path)])
    first_paths = {label_by_path.get(path): path for path in reversed(ranked_paths)}
    return sorted(ranked_paths, key=lambda path: first_paths[label_by_path.get(path)] != path)


def list_group_files(groups: Sequence[Sequence[str]]) -> list[tuple[int, str]]:
    """Return up to `MAX_LISTED_FILES` pairs of a group index and a path."""
    files = ((index, path) for index, group in enumerate(groups) for path in group)
    return list(islice(files, MAX_LISTED_FILES))


def describe_leak_splits(leaks: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Return a caption such as "in train" for each path in `leaks`."""
    key_pairs = (("path", "split"), ("matches", "matches_split"))
    return {leak[path_key]: f"in {leak[split_key]}" for leak in leaks for path_key, split_key in key_pairs}


def rank_by_miss_rate(class_statistics: Mapping[str, tuple[int, float | None]]) -> list[tuple[str, int, int]]:
    """Convert (support, sensitivity) by class to (name, false negatives, support) rows.

    The rows are sorted by descending miss rate, then by ascending support.
    """
    rows = [
        (name, round(support * (1 - (sensitivity or 0))), support)
        for name, (support, sensitivity) in class_statistics.items()
        if support
    ]
    return sorted(rows, key=lambda row: (-row[1] / row[2], row[2]))


def rank_classes_by_sensitivity(scores: AnyScores) -> list[tuple[str, int, int]]:
    return rank_by_miss_rate({name: (row.support, row.sensitivity) for name, row in scores.per_class.items()})


def should_show_group_scores(group_count: int, image_count: int) -> bool:
    """Return whether group-level metrics are informative: False if most groups have one image."""
    return group_count < 0.9 * image_count


def list_subgroup_scores(results: Results, column: str) -> list[tuple[str, AnyScores]]:
    """Return (value, scores) rows for `column`, after an overall row if the macro averages omit classes."""
    rows = [(value, subgroup.scores) for value, subgroup in results.by[column].items()]
    overall_subgroup = results.by_overall.get(column)
    num_classes = len(results.scores.classes)
    if overall_subgroup and len(overall_subgroup.averaged_over) < num_classes:
        rows.insert(
            0,
            (
                format_overall_row_name(len(overall_subgroup.averaged_over), num_classes),
                overall_subgroup.scores,
            ),
        )
    return rows


def format_overall_row_name(shared_count: int, num_classes: int) -> str:
    return f"all (means over {shared_count:,} of {num_classes:,} classes)"


def list_count_columns(classes: Sequence[Mapping[str, int]]) -> list[tuple[str, str]]:
    """Return the key and heading of each column of the audit's class table that has a nonzero count."""
    split_headings = {"train": "Training", "val": "Validation", "test": "Test"}
    headings = {"images": "Images", "groups": "Independent cases", **split_headings}
    return [(key, heading) for key, heading in headings.items() if any(row.get(key) for row in classes)]


def list_errors(results: Results) -> list[PredictionExample]:
    """Return the incorrect predictions, in order of decreasing confidence."""
    error_indices = np.flatnonzero(results.task.measure_errors(results.labels, results.answers))
    examples = _build_error_examples(results, results.scores.classes, results.answers, error_indices)
    examples.sort(key=lambda pair: -pair[0])
    return [example for _, example in examples[: create_task_report(results.task).max_error_count]]


def list_exemplars(content: ReportContent) -> list[PredictionExample]:
    """Return the correct predictions whose heatmaps the task's report shows."""
    if not (results := content.results):
        return []
    examples = []
    for sample_index, class_index in create_task_report(results.task).select_exemplars(
        results, MAX_EXEMPLAR_COUNT
    ):
        name = results.scores.classes[class_index]
        probability = _get_probability(results, sample_index, class_index)
        examples.append(
            PredictionExample(str(results.paths[sample_index]), name, name, probability, class_index)
        )
    return examples


def compute_example_heatmaps(
    results: Results, examples: list[PredictionExample]
) -> list[tuple[PredictionExample, NDArray[Any], NDArray[Any]]]:
    """Return (example, (height, width, channels) image, 2-D heatmap) tuples; empty without heatmaps."""
    if results.explain is None or not examples:
        return []
    paths = [example.path for example in examples]
    explanations = results.explain(paths, [example.class_index for example in examples])
    return [(example, *pair) for example, pair in zip(examples, explanations, strict=False)]


def list_label_errors(results: CrossValidation) -> list[PredictionExample]:
    """Return the samples whose label the out-of-fold predictions contradict, highest error score first."""
    order, error_scores = results.task.rank_label_errors(results.labels, results.probabilities)
    predictions = results.task.fit_constraints(results.labels).apply_decision_rule(results.probabilities)
    # An ordinal prediction can equal the label even if its probability is low.
    suspect_mask = (error_scores > 0.5) & (
        results.task.measure_errors(results.labels, predictions)[order] > 0
    )
    min_count = create_task_report(results.task).min_suspect_count
    suspect_mask[:min_count] = error_scores[:min_count] > 0
    examples = _build_error_examples(results, results.classes, predictions, order[suspect_mask])
    return [example for _, example in examples]


def summarize_fold_metric(folds: Sequence[AnyScores], metric_name: str) -> tuple[float | None, float]:
    """Return the mean and standard deviation of `metric_name` over the `folds` in which it is defined."""
    values = [value for fold in folds if (value := getattr(fold, metric_name)) is not None]
    return statistics.mean(values) if values else None, statistics.stdev(values) if len(values) > 1 else 0.0


def select_confusion_submatrix(scores: Scores) -> ConfusionSubmatrix:
    """Restrict the confusion matrix to the `MAX_MATRIX_CLASSES` most frequently confused classes."""
    names = scores.classes
    counts = scores.confusion
    error_counts = counts - np.diag(counts.diagonal())
    max_errors = np.maximum(error_counts.max(axis=0), error_counts.max(axis=1))
    class_indices = np.sort(np.argsort(-max_errors, kind="stable")[:MAX_MATRIX_CLASSES])
    submatrix = counts[np.ix_(class_indices, class_indices)]
    other_counts = counts[class_indices].sum(axis=1) - submatrix.sum(axis=1)
    return ConfusionSubmatrix(
        [names[index] for index in class_indices], submatrix.tolist(), other_counts.tolist()
    )


def select_table_classes(scores: AnyScores) -> list[str]:
    """Return the classes in order or, if there are more than `MAX_MATRIX_CLASSES`, lowest F1 first."""
    if len(scores.per_class) <= MAX_MATRIX_CLASSES:
        return scores.classes
    f1_by_class = {name: 2 if row.f1 is None else row.f1 for name, row in scores.per_class.items()}
    return sorted(f1_by_class, key=f1_by_class.__getitem__)[:MAX_TABLE_ROWS]


def _get_probability(source: Results | CrossValidation, sample_index: int, class_index: int) -> float | None:
    has_probabilities = isinstance(source.task, ClassificationTask)
    return float(source.probabilities[sample_index, class_index]) if has_probabilities else None


def _build_error_examples(
    source: Results | CrossValidation,
    classes: Sequence[str],
    predictions: NDArray[Any],
    indices: NDArray[Any],
) -> list[tuple[float, PredictionExample]]:
    """Return (error confidence, example) pairs. A multi-label sample shows its most confident error.

    `predictions` has the shape of `source.labels`, and `indices` has shape (num_errors,).
    """
    task_report = create_task_report(source.task)
    labels = source.labels[indices]
    class_indices, confidences = task_report.locate_errors(
        labels, source.probabilities[indices], predictions[indices]
    )
    label_texts = source.task.format_labels(labels, classes)
    examples = []
    for row, class_index, text in zip(indices.tolist(), class_indices.tolist(), label_texts, strict=True):
        label = text or NO_LABEL_TEXT
        caption = task_report.describe_error(source.labels[row], predictions[row], class_index, classes)
        probability = _get_probability(source, row, class_index)
        examples.append(PredictionExample(str(source.paths[row]), label, caption, probability, class_index))
    return list(zip(confidences.tolist(), examples, strict=True))
