"""Multi-label classification. Labels are a matrix of 1, 0 and -1 (unknown); predictions are booleans."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from visionkit.errors import DataError, OptionError
from visionkit.evaluation import Difference, LabelScores, score_labels
from visionkit.evaluation.arrays import UNKNOWN_LABEL, sigmoid, validate_label_matrix
from visionkit.evaluation.blending import Blend, fit_multilabel_blend
from visionkit.evaluation.comparison import compare_estimates
from visionkit.evaluation.exclusivity import find_exclusive_pairs, resolve_conflicts
from visionkit.evaluation.intervals import Estimate
from visionkit.evaluation.multilabel_calibration import fit_platt_scaling, select_f1_thresholds
from visionkit.evaluation.multilabel_metrics import compute_label_losses, estimate_multilabel_metrics
from visionkit.images import natural_key
from visionkit.registry import register
from visionkit.tasks import label_parsing
from visionkit.tasks.base import Calibration, OperatingThreshold, Predictions
from visionkit.tasks.classification import ClassificationTask, require_known_labels
from visionkit.tasks.label_parsing import UNKNOWN_SUFFIX, format_label_set
from visionkit.utils.schema import declare_stored_keys

_THRESHOLD_MARGIN = 1e-3


@register("task", "multi")
@declare_stored_keys("scales", "shifts", "thresholds", "wishes", "exclusive_pairs")
@dataclass(frozen=True)
class MultilabelTask(ClassificationTask):
    """Multi-label classification: each image has any number of labels.

    The lists have an entry for each label. They are empty until the model is calibrated.

    Args:
        scales: A label's probability is the sigmoid of `scale * logit + shift`.
        shifts: See `scales`.
        thresholds: A label is predicted when its probability reaches this value.
        operating_targets: By label, the `sensitivity` or `specificity` for which its threshold was chosen.
        exclusive_pairs: Index pairs of labels that are never predicted together.
    """

    scales: list[float] = field(default_factory=list)
    shifts: list[float] = field(default_factory=list)
    thresholds: list[float] = field(default_factory=list)
    operating_targets: dict[str, dict[str, float | None]] = field(default_factory=dict)
    exclusive_pairs: list[list[int]] = field(default_factory=list)

    name = "multi"
    objective = "visionkit.losses.multilabel:MultilabelObjective"
    report = "visionkit.report.multilabel:MultilabelReport"
    metric_names: ClassVar = {
        "mean_average_precision": "mean average precision", "macro_f1": "macro F1", "micro_f1": "micro F1"
    }  # fmt: skip
    selection_metric = "mean_average_precision"
    macro_metrics = ("mean_average_precision", "macro_f1")
    is_multilabel = True
    scores_type = LabelScores
    label_column = "labels"
    prediction_fields = ("labels",)

    def encode_labels(self, labels: Any, classes: Sequence[str] | None) -> tuple[list[str], np.ndarray]:
        if (matrix := label_parsing.to_label_matrix(labels)) is not None:
            names = [*map(str, range(matrix.shape[1]) if classes is None else classes)]
            if len(names) != matrix.shape[1]:
                raise DataError(
                    f"`labels` must have {len(names)} columns, one per class; got {matrix.shape[1]}."
                )
            return label_parsing.validate_label_names(names), validate_label_matrix(matrix).copy()
        token_rows = [label_parsing.parse_labels(value, classes) for value in labels]
        tokens = {token for row in token_rows for token in row}
        parsed_names = {token.removesuffix(UNKNOWN_SUFFIX) for token in tokens}
        names = sorted(parsed_names, key=natural_key) if classes is None else [*map(str, classes)]
        require_known_labels(parsed_names & tokens, label_parsing.validate_label_names(names))
        column_by_name = {name: column for column, name in enumerate(names)}
        label_matrix = np.zeros((len(token_rows), len(names)), np.int8)
        for sample_index, row in enumerate(token_rows):
            for token in row:
                if (column := column_by_name.get(token.removesuffix(UNKNOWN_SUFFIX))) is not None:
                    label_matrix[sample_index, column] = 1 if token in column_by_name else UNKNOWN_LABEL
        return names, label_matrix

    def format_labels(self, labels: np.ndarray, classes: Sequence[str]) -> list[str]:
        return [
            format_label_set({classes[i]: bool(row[i] == 1) or None for i in np.flatnonzero(row).tolist()})
            for row in labels
        ]

    def find_present_labels(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sample_indices, class_indices = np.nonzero(labels == 1)
        return sample_indices, class_indices

    def to_label_matrix(self, labels: np.ndarray, num_classes: int) -> np.ndarray:
        return labels.astype(np.int8, copy=False)

    def from_label_matrix(self, label_matrix: np.ndarray) -> np.ndarray:
        return label_matrix

    def to_predictions(self, labels: np.ndarray) -> np.ndarray:
        return labels == 1

    def validate_labels(self, labels: np.ndarray, output_count: int) -> None:
        if labels.shape[1] != output_count:
            raise DataError(
                f"`labels` has {labels.shape[1]} columns, but the model has {output_count} outputs."
            )

    def compute_strata(self, labels: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        """Return the (num_samples,) index of each sample's rarest label, or `num_classes` if it has none."""
        label_counts = np.where(labels == 1, (labels == 1).sum(axis=0), np.inf)
        return np.where((labels == 1).any(axis=1), label_counts.argmin(axis=1), labels.shape[1])

    def to_targets(self, labels: np.ndarray) -> np.ndarray:
        """Return (num_samples, num_classes) targets, with NaN for unknown because MixUp propagates NaN."""
        return np.where(labels == UNKNOWN_LABEL, np.float32("nan"), labels.astype(np.float32))

    def to_labels(self, targets: np.ndarray) -> np.ndarray:
        return validate_label_matrix(targets.round())

    def predict_uncalibrated(self, logits: np.ndarray) -> Predictions:
        probabilities = sigmoid(logits)
        return probabilities, self._apply_constraints(logits >= 0, probabilities)

    def fit_blend(self, logits: np.ndarray, labels: np.ndarray, indices: np.ndarray) -> Blend:
        return fit_multilabel_blend(logits, labels, indices)

    def fit_calibration(
        self, logits: np.ndarray, labels: np.ndarray, calibration: Calibration
    ) -> tuple[Self, Calibration]:
        [scales], shifts = fit_platt_scaling(logits[None], labels)
        # A label without both a positive and a negative held-out sample keeps its uncalibrated logit.
        can_calibrate = (labels == 1).any(axis=0) & (labels == 0).any(axis=0)
        scales = np.where(can_calibrate, scales, 1.0)
        shifts = np.where(can_calibrate, shifts, 0.0)
        probabilities = sigmoid(logits * scales + shifts)
        # The threshold of an uncalibrated label must exceed its probability on every held-out negative.
        max_negative_probabilities = probabilities.max(axis=0, where=labels == 0, initial=0)
        fallback_thresholds = np.clip(max_negative_probabilities + _THRESHOLD_MARGIN, 0.5, 1)
        thresholds = np.where(can_calibrate, select_f1_thresholds(probabilities), fallback_thresholds)
        task = dataclasses.replace(self, scales=scales.tolist(), shifts=shifts.tolist())
        return dataclasses.replace(task, thresholds=thresholds.tolist(), operating_targets={}), calibration

    def disable_untrained_labels(self, train_labels: np.ndarray) -> Self:
        # Also disable labels with unknown entries but no negatives, which would be predicted for every image.
        present_mask = train_labels == 1
        is_trained = present_mask.any(axis=0) & ((train_labels == 0).any(axis=0) | present_mask.all(axis=0))
        scales = np.where(is_trained, self.scales or 1.0, 0.0).tolist()
        shifts = np.where(is_trained, self.shifts or 0.0, -30.0).tolist()
        thresholds = np.where(is_trained, self.thresholds or 0.5, 0.5).tolist()
        return dataclasses.replace(self, scales=scales, shifts=shifts, thresholds=thresholds)

    def fit_constraints(self, labels: np.ndarray, groups: np.ndarray | None = None) -> Self:
        return dataclasses.replace(self, exclusive_pairs=find_exclusive_pairs(labels, groups))

    def list_exclusive_labels(self, classes: Sequence[str]) -> list[list[str]]:
        return [[classes[index] for index in pair] for pair in self.exclusive_pairs]

    def list_fitted_thresholds(self) -> list[float]:
        return self.thresholds

    def get_thresholds(self, calibration: Calibration) -> dict[str, float]:
        classes = calibration.classes
        return dict(zip(classes, self.thresholds or [0.5] * len(classes), strict=True))

    def group_positive_classes(
        self, classes: Sequence[str], names: Sequence[str], *, are_negative: bool
    ) -> list[list[str]]:
        if are_negative:
            raise OptionError("In the recipe, operating_point: a multi-label task requires `positive`.")
        return [[name] for name in classes if name in names]

    def format_threshold_scope(self, positive: Sequence[str]) -> str:
        return f" for {positive[0]}"

    def add_operating_point(
        self, point: OperatingThreshold, calibration: Calibration
    ) -> tuple[Self, Calibration]:
        [label] = point.positive
        thresholds = list(self.thresholds)
        thresholds[calibration.classes.index(label)] = point.threshold
        target = {"sensitivity": point.sensitivity, "specificity": point.specificity}
        targets = self.operating_targets | {label: target}
        return dataclasses.replace(self, thresholds=thresholds, operating_targets=targets), calibration

    def list_operating_points(self, calibration: Calibration) -> list[OperatingThreshold]:
        thresholds = self.get_thresholds(calibration)
        return [
            OperatingThreshold(
                [label], thresholds[label], target.get("sensitivity"), target.get("specificity")
            )
            for label, target in self.operating_targets.items()
        ]

    def compute_probabilities(self, logits: np.ndarray, calibration: Calibration) -> np.ndarray:
        return sigmoid(logits * np.array(self.scales) + self.shifts if self.scales else logits)

    def get_logit_transform(self, calibration: Calibration) -> tuple[Any, Any]:
        return self.scales or 1.0, self.shifts or 0.0

    def apply_decision_rule(
        self, probabilities: np.ndarray, calibration: Calibration | None = None
    ) -> np.ndarray:
        margins = probabilities - np.array(self.thresholds or 0.5)
        # Prioritize labels with an operating point, because suppression would lower their sensitivity.
        target_labels = [*self.operating_targets]
        has_target = np.isin(calibration.classes, target_labels) if calibration and target_labels else False
        return self._apply_constraints(margins >= 0, margins + has_target)

    def _apply_constraints(self, predicted: np.ndarray, priorities: np.ndarray) -> np.ndarray:
        if not self.exclusive_pairs:
            return predicted
        return resolve_conflicts(predicted, priorities, self.exclusive_pairs)

    def format_prediction(self, probabilities: Mapping[str, float], predicted: Any) -> dict[str, Any]:
        return {"labels": [name for name, is_set in zip(probabilities, predicted, strict=True) if is_set]}

    def measure_agreement(self, first: Predictions, second: Predictions) -> tuple[float, np.ndarray]:
        differences = np.nan_to_num(np.abs(first[0] - second[0]), nan=1.0)
        # Count only the labels that either model predicts, because true negatives would dominate.
        predicted_count = int((first[1] | second[1]).sum())
        return 1 - float(np.sum(first[1] != second[1]) / max(predicted_count, 1)), differences.max(axis=1)

    def compute_confidence(self, probabilities: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return np.where(predicted, probabilities, 1 - probabilities).prod(axis=1)

    def is_correct(self, labels: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return ((labels == predicted) | (labels == UNKNOWN_LABEL)).all(axis=1)

    def estimate_metrics(
        self, labels: np.ndarray, probabilities: np.ndarray, predicted: np.ndarray
    ) -> dict[str, Estimate]:
        return estimate_multilabel_metrics(labels, probabilities, predicted.astype(bool))

    def compute_metrics(
        self, labels: np.ndarray, probabilities: np.ndarray, predicted: np.ndarray
    ) -> dict[str, float]:
        correct_mask = labels == predicted
        value_masks = np.stack([labels == 0, labels == 1])
        support = value_masks.sum(axis=1)
        recalls = (value_masks & correct_mask).sum(axis=1)[support > 0] / support[support > 0]
        estimates = self.estimate_metrics(labels, probabilities, predicted)
        return {
            "accuracy": float(correct_mask.sum() / max(support.sum(), 1)),
            "balanced_accuracy": float(recalls.sum() / max(len(recalls), 1)),
            **{name: estimate.value for name, estimate in estimates.items()},
        }

    def compare_metrics(
        self, labels: np.ndarray, first: Predictions, second: Predictions, groups: np.ndarray | None
    ) -> dict[str, Difference]:
        first_metrics, second_metrics = (
            self.estimate_metrics(labels, *predictions) for predictions in (first, second)
        )
        correct_mask = np.stack([self.is_correct(labels, predicted) for _, predicted in (first, second)])
        return {
            name: compare_estimates(first_metrics[name], second_metrics[name], correct_mask, groups)
            for name in first_metrics
        }

    def compute_losses(
        self, labels: np.ndarray, probabilities: np.ndarray, *, balanced: bool = False
    ) -> np.ndarray:
        weights = np.maximum((labels == 1).sum(axis=0), 1) ** -0.5 if balanced else None
        return np.average(compute_label_losses(labels, probabilities), axis=1, weights=weights)

    def compute_scores(
        self, labels: np.ndarray, probabilities: np.ndarray, classes: Sequence[str], *,
        predicted: np.ndarray, groups: np.ndarray | None, train_labels: np.ndarray | None = None,
        class_mask: np.ndarray | None = None,
    ) -> LabelScores:  # fmt: skip
        return score_labels(
            labels, probabilities, classes, predicted=predicted, groups=groups, class_mask=class_mask
        )

    def select_comparable_classes(self, class_sets: Sequence[set[str]]) -> set[str]:
        if not (shared_classes := set.intersection(*class_sets)):
            raise DataError(f"These runs have no label in common. Label counts: {[*map(len, class_sets)]}.")
        return shared_classes

    def rank_label_errors(
        self, labels: np.ndarray, probabilities: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return (num_samples,) indices, ranked by each sample's largest label loss, and their scores."""
        max_losses = compute_label_losses(labels, probabilities).max(axis=1)
        order = np.argsort(-max_losses, kind="stable")
        return order, 1 - np.exp(-max_losses[order])
