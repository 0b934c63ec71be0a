"""Multi-class classification metrics with confidence intervals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from visionkit.errors import VisionkitError, format_suggestion
from visionkit.evaluation import arrays
from visionkit.evaluation.arrays import Floats, Indices, Mask
from visionkit.evaluation.basic_metrics import estimate_multiclass_metrics
from visionkit.evaluation.calibration import reliability
from visionkit.evaluation.intervals import Estimate, Interval, compute_interval, estimate_proportion
from visionkit.evaluation.ranking import estimate_ranking_metrics
from visionkit.utils.schema import declare_stored_keys, decode_record, encode_record

# Keeps the loss finite when the true class's probability has underflowed to zero.
MIN_PROBABILITY = float(np.finfo(np.float64).eps)


class StoredScores:
    """The conversion of a dataclass of scores, which has `classes`, to and from `metrics.json`."""

    def to_dict(self: Any) -> dict[str, Any]:
        """Return the fields as JSON-serializable values."""
        return {**encode_record(self), "classes": self.classes}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return decode_record(cls, stored, ignore_unknown=True)


@declare_stored_keys(
    "support", "sensitivity", "specificity", "precision", "f1", "roc_auc", "average_precision", "intervals",
    "npv",
)  # fmt: skip
@dataclass(frozen=True)
class ClassScores:
    """One-vs-rest metrics of a class. An undefined metric and its confidence interval are None.

    Attributes:
        npv: The negative predictive value. Runs before format version 3 lack it, also in `intervals`.
    """

    support: int
    sensitivity: float | None
    specificity: float | None
    precision: float | None
    f1: float | None
    roc_auc: float | None
    average_precision: float | None
    intervals: Mapping[str, Interval | None]
    npv: float | None = None


@declare_stored_keys("label", "accuracy", "balanced_accuracy", "macro_f1")
@dataclass(frozen=True)
class Baseline:
    """The metrics of a classifier that always predicts the majority class `label`."""

    label: str
    accuracy: float
    balanced_accuracy: float
    macro_f1: float


@declare_stored_keys(
    "n", "n_groups", "accuracy", "balanced_accuracy", "macro_f1", "loss", "calibration_error", "baseline",
    "intervals", "per_class", "confusion",
)  # fmt: skip
@dataclass(frozen=True)
class Scores:
    """Multi-class metrics on `n` images from `n_groups` independent groups.

    Attributes:
        intervals: 95% confidence intervals of `accuracy`, `balanced_accuracy` and `macro_f1`.
        per_class: One-vs-rest metrics by class name, in class order.
        confusion: Counts of shape (num_classes, num_classes), indexed by true class, then predicted class.
    """

    n: int
    n_groups: int
    accuracy: float
    balanced_accuracy: float
    macro_f1: float
    loss: float
    calibration_error: float
    baseline: Baseline
    intervals: Mapping[str, Interval]
    per_class: Mapping[str, ClassScores] = field(repr=False)
    confusion: Indices = field(repr=False, compare=False)

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of `confusion`."""
        return list(self.per_class)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON-serializable values."""
        return {**encode_record(self), "classes": self.classes, "confusion": self.confusion.tolist()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Scores:
        confusion = np.array(stored["confusion"])
        return decode_record(cls, {**stored, "confusion": confusion}, ignore_unknown=True)


def score(
    labels: ArrayLike,
    probabilities: ArrayLike,
    classes: Sequence[str],
    *,
    predicted: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    majority_class: int | str | None = None,
    class_mask: Mask | None = None,
) -> Scores:
    """Compute multi-class metrics and their 95% confidence intervals.

    Args:
        labels: True class indices or names, shape (num_samples,).
        probabilities: Shape (num_samples, num_classes).
        classes: The class name of each column of `probabilities`.
        predicted: Predicted class indices or names, shape (num_samples,). Defaults to the argmax.
        groups: Group ids, shape (num_samples,). Images with the same id (one patient, or duplicates) are
            not independent, which widens the confidence intervals.
        majority_class: The most frequent training class, for the baseline. Defaults to the most frequent
            class in `labels`.
        class_mask: The classes that balanced accuracy and macro F1 average over, shape (num_classes,).

    Example:
        >>> score([0, 1, 1, 0], [[0.9, 0.1], [0.2, 0.8], [0.6, 0.4], [0.7, 0.3]], ["cat", "dog"]).accuracy
        0.75
    """
    labels = _encode_class_names(labels, classes, "labels")
    targets, probabilities = arrays.validate_model_outputs(labels, probabilities)
    sample_count, num_classes = probabilities.shape
    if not len(classes) == len(set(classes)) == num_classes:
        raise VisionkitError(
            f"`classes` must have {num_classes} distinct names, one per column of `probabilities`; "
            f"got {len(classes)}, of which {len(set(classes))} are distinct."
        )
    row_sums = probabilities.sum(axis=1)
    if probabilities.min() < 0 or not np.allclose(row_sums, 1, atol=0.02):
        raise VisionkitError(
            f"`probabilities` must be >= 0 and each row must sum to 1; got minimum {probabilities.min():g} "
            f"and sums from {row_sums.min():g} to {row_sums.max():g}. Apply softmax to logits first."
        )
    if predicted is None:
        predictions = probabilities.argmax(axis=1)
    else:
        predicted = _encode_class_names(predicted, classes, "predicted")
        predictions = arrays.validate_class_indices(predicted, num_classes, sample_count, "predicted")
    if class_mask is not None and (np.shape(class_mask) != (num_classes,) or not class_mask[targets].any()):
        raise VisionkitError(
            f"`class_mask` must have shape ({num_classes},) and select a class in `labels`; got {class_mask}."
        )
    groups = arrays.encode_groups(groups, sample_count)
    if majority_class is None:
        majority_index = int(np.bincount(targets).argmax())
    else:
        majority_index = int(_encode_class_names([majority_class], classes, "majority_class")[0])
    baseline_estimates = estimate_multiclass_metrics(
        targets, np.full(sample_count, majority_index), num_classes, class_mask
    )
    estimates = estimate_multiclass_metrics(targets, predictions, num_classes, class_mask)
    true_probabilities = probabilities[np.arange(sample_count), targets]
    confusion = np.bincount(targets * num_classes + predictions, minlength=num_classes**2)
    return Scores(
        n=sample_count,
        n_groups=int(groups.max()) + 1,
        **{name: estimate.value for name, estimate in estimates.items()},
        loss=float(-np.log(np.maximum(true_probabilities, MIN_PROBABILITY)).mean()),
        calibration_error=reliability(targets, probabilities).error,
        baseline=Baseline(
            classes[majority_index], **{name: estimate.value for name, estimate in baseline_estimates.items()}
        ),
        intervals={name: compute_interval(estimate, groups) for name, estimate in estimates.items()},
        per_class={
            name: compute_class_scores(
                targets == index, predictions == index, probabilities[:, index], groups
            )
            for index, name in enumerate(classes)
        },
        confusion=confusion.reshape(num_classes, -1),
    )


def _encode_class_names(values: ArrayLike, classes: Sequence[str], parameter_name: str) -> np.ndarray:
    array = np.asarray(values)
    index_by_name = {name: index for index, name in enumerate(classes)}
    if not (array.ndim == 1 and array.size and isinstance(array[0], str)):
        return array
    if unknown_names := [name for name in array.tolist() if name not in index_by_name]:
        raise VisionkitError(
            f"`{parameter_name}`: {unknown_names[0]!r} is not in `classes`."
            f"{format_suggestion(str(unknown_names[0]), classes)}"
        )
    return np.array([index_by_name[name] for name in array.tolist()])


def estimate_binary_rates(positive_mask: Mask, predicted_mask: Mask) -> dict[str, Estimate | None]:
    """Estimate sensitivity, specificity and both predictive values from (num_samples,) masks."""
    return {
        "sensitivity": estimate_proportion(predicted_mask, positive_mask),
        "specificity": estimate_proportion(~predicted_mask, ~positive_mask),
        "precision": estimate_proportion(positive_mask, predicted_mask),
        "npv": estimate_proportion(~positive_mask, ~predicted_mask),
    }


def compute_class_scores(
    positive_mask: Mask, predicted_mask: Mask, probabilities: Floats, groups: Indices
) -> ClassScores:
    """Compute one class's one-vs-rest metrics. All arguments have shape (num_samples,)."""
    estimates = {
        **estimate_binary_rates(positive_mask, predicted_mask),
        "f1": estimate_proportion(positive_mask & predicted_mask, positive_mask | predicted_mask),
        **estimate_ranking_metrics(probabilities, positive_mask),
    }
    values = {name: estimate.value if estimate else None for name, estimate in estimates.items()}
    intervals = {
        name: compute_interval(estimate, groups) if estimate else None for name, estimate in estimates.items()
    }
    # F1 is not a proportion, but it is a monotonic function of one: the Jaccard index estimated above.
    if values["f1"] is not None and intervals["f1"] is not None:
        values["f1"], low, high = (
            2 * jaccard / (1 + jaccard) for jaccard in (values["f1"], *intervals["f1"])
        )
        intervals["f1"] = Interval(low, high)
    return ClassScores(support=int(positive_mask.sum()), intervals=intervals, **values)
