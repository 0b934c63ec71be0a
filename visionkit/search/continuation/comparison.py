"""Comparison of a parent and a child model on the parent's test images."""

import numpy as np

from visionkit.datasets import ImageDataset
from visionkit.recipes.schema import NestedDict
from visionkit.tasks import Predictions
from visionkit.utils.formatting import format_count
from visionkit.utils.schema import encode_record


def compare_with_parent(
    dataset: ImageDataset,
    test_indices: np.ndarray,
    parent_predictions: Predictions,
    child_predictions: Predictions,
    *,
    is_student: bool = False,
) -> tuple[NestedDict | None, list[str]]:
    """Return metrics and messages that compare the predictions on the (num_samples,) `test_indices`."""
    if not len(test_indices):
        return None, ["The parent run has no test images, so the models cannot be compared."]
    task = dataset.task
    labels = dataset.labels[test_indices]
    # Exclude `macro_f1`: one prediction of a new class, absent from `labels`, adds an F1 of 0 to the mean.
    keys = [key for key in task.metric_names if is_student or key != "macro_f1"]
    names = {key: task.metric_names[key][0].upper() + task.metric_names[key][1:] for key in keys}
    parent_text, child_text = ("for the teacher", "for the student") if is_student else ("before", "after")
    parent_scores = {key: task.compute_metrics(labels, *parent_predictions)[key] for key in names}
    child_scores = {key: task.compute_metrics(labels, *child_predictions)[key] for key in names}
    differences = task.compare_metrics(
        labels, child_predictions, parent_predictions, dataset.groups[test_indices]
    )
    changes = {key: encode_record(differences[key]) for key in names}
    messages = []
    for key, name in names.items():
        scale = task.get_metric_scale(key)
        low, high = (scale.format_number(changes[key][bound], "+") for bound in ("low", "high"))
        messages.append(
            f"{name} on the parent run's {format_count(len(test_indices), 'test image')}: "
            f"{scale.format_value(parent_scores[key])} {parent_text}, "
            f"{scale.format_value(child_scores[key])} {child_text} "
            f"(95% confidence interval of the change: {low} to {high}{scale.difference_unit})."
        )
    metrics = {"n": len(test_indices), "before": parent_scores, "after": child_scores, "change": changes}
    return metrics, messages
