"""Validation of an export's outputs against those of its source run."""

import time
from dataclasses import dataclass, replace

import numpy as np

from visionkit.deploy.backend import InferenceBackend, ModelOutputs
from visionkit.evaluation.arrays import UNKNOWN_LABEL
from visionkit.model_card import ModelCard
from visionkit.prediction import predict_from_logits
from visionkit.tasks import ClassificationTask, Predictions, Task
from visionkit.utils.formatting import format_count, format_percent

MAX_ACCURACY_DROP = 0.01
_ROUNDING_TOLERANCE = 1e-3
_TIMED_BATCH_COUNT = 8


@dataclass(frozen=True)
class ExportCheck:
    """A comparison of an export with its run on the same images.

    Attributes:
        agreement: The fraction of images (if multi-label, of predicted labels) with equal predictions.
        accuracy: The export's accuracy, or None if the images have no classes.
        mean_shift: The mean over images of the distance between the run's and the export's probabilities.
        max_shift: The maximum over images of the same distance.
        detector_scale: The out-of-distribution threshold multiplier that preserves the run's outlier count.
    """

    images: int
    agreement: float
    accuracy: float | None
    run_accuracy: float | None
    mean_shift: float
    max_shift: float
    detector_scale: float

    @property
    def accuracy_drop(self) -> float:
        return round((self.run_accuracy or 0.0) - (self.accuracy or 0.0), 9)

    @property
    def is_exact(self) -> bool:
        """Whether the probabilities differ by no more than rounding error."""
        return self.max_shift <= _ROUNDING_TOLERANCE

    @property
    def is_acceptable(self) -> bool:
        """Whether the export may be written. Equal accuracy is insufficient: errors can cancel out."""
        return (
            self.accuracy_drop <= MAX_ACCURACY_DROP
            and self.agreement >= 0.95
            and self.mean_shift <= 0.1
            and 1 / 1.5 <= self.detector_scale <= 1.5
        )

    @property
    def meets_strict_tolerance(self) -> bool:
        """Whether to skip fallback conversions. `mean_shift` is a low-variance proxy for accuracy loss."""
        return (
            self.is_acceptable
            and self.agreement >= 0.99
            and self.mean_shift <= MAX_ACCURACY_DROP
            and 1 / 1.15 <= self.detector_scale <= 1.15
        )


def compare_outputs(
    run_outputs: ModelOutputs,
    export_outputs: ModelOutputs,
    labels: np.ndarray | None,
    model_card: ModelCard,
    holdout_logits: np.ndarray | None = None,
) -> ExportCheck:
    """Compare the outputs, after moving each image's run logits to its row of `holdout_logits` unless NaN.

    A head is overconfident on its training images, where the export's error rarely changes a prediction.
    That error is therefore added to the (num_images, num_classes) out-of-fold logits.
    """
    offsets = 0 if holdout_logits is None else np.nan_to_num(holdout_logits - run_outputs.logits)
    run_predictions = predict_from_logits(run_outputs.logits + offsets, model_card)
    export_predictions = predict_from_logits(export_outputs.logits + offsets, model_card)
    check = compare_predictions(run_predictions, export_predictions, labels, model_card.task)
    detector_scale = _compute_detector_scale(run_outputs.features, export_outputs.features, model_card)
    return replace(check, detector_scale=detector_scale)


def compare_predictions(
    run_predictions: Predictions, export_predictions: Predictions, labels: np.ndarray | None, task: Task
) -> ExportCheck:
    agreement, probability_shifts = task.measure_agreement(run_predictions, export_predictions)

    def compute_accuracy(predicted_labels: np.ndarray) -> float | None:
        if labels is None or not isinstance(task, ClassificationTask):
            return None
        return float(np.mean((predicted_labels == labels)[labels != UNKNOWN_LABEL]))

    return ExportCheck(
        images=len(probability_shifts),
        agreement=agreement,
        accuracy=compute_accuracy(export_predictions[1]),
        run_accuracy=compute_accuracy(run_predictions[1]),
        mean_shift=float(probability_shifts.mean()),
        max_shift=float(probability_shifts.max()),
        detector_scale=1.0,
    )


def _compute_detector_scale(
    run_features: np.ndarray, export_features: np.ndarray, model_card: ModelCard
) -> float:
    """Return the export's OOD distance relative to the run's. Features are (num_images, num_features)."""
    if (detector := model_card.detector) is None:
        return 1.0
    run_distances = np.sort(detector.compute_distances(run_features))
    export_distances = np.sort(detector.compute_distances(export_features))
    last_inlier_index = max(int(np.sum(run_distances <= detector.threshold)) - 1, 0)
    return float((export_distances[last_inlier_index] + 1e-6) / (run_distances[last_inlier_index] + 1e-6))


def scale_detector_threshold(model_card: ModelCard, scale: float) -> ModelCard:
    if model_card.detector is None:
        return model_card
    detector = replace(model_card.detector, threshold=model_card.detector.threshold * scale)
    return replace(model_card, detector=detector)


def measure_latency(backend: InferenceBackend, inputs: np.ndarray) -> float:
    """Return seconds per image for a batch of the (num_samples, ...) `inputs`.

    The fastest repetition is used, because other system load only adds time.
    """
    batch = inputs[: backend.batch_size]
    durations = []
    for _ in range(_TIMED_BATCH_COUNT):
        start_time = time.perf_counter()
        backend(batch)
        durations.append(time.perf_counter() - start_time)
    return min(durations) / len(batch)


def describe_check(check: ExportCheck) -> str:
    clauses = [
        f"agrees with its run on {format_percent(check.agreement)} of {format_count(check.images, 'image')}"
    ]
    if check.accuracy_drop > 0:
        clauses.append(f"loses {100 * check.accuracy_drop:.1f} points of accuracy")
    if abs(check.detector_scale - 1) > 0.1:
        clauses.append(f"scales the out-of-distribution distance by {check.detector_scale:.2f}")
    return f"{', '.join(clauses)} and shifts probabilities by {check.mean_shift:.2g} on average"
