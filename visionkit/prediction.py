"""Conversion of logits to predictions, shared by training, inference, exports and the server."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from visionkit.errors import ModelError
from visionkit.model_card import ModelCard

type ReviewReason = Literal["unreadable", "multi_frame", "unfamiliar", "low_confidence", "missing_image"]


@dataclass(frozen=True)
class Prediction:
    """The prediction for one image, or for one case.

    Attributes:
        path: The file path, or None for an in-memory image. For a case, that of its deciding image.
        label: The predicted class, or None if the image is unreadable or the task is multi-label.
        confidence: The probability of `label`.
        probabilities: The calibrated probability of each class, by name.
        unfamiliar: Whether the image is out-of-distribution.
        error: The reason that the image could not be read.
        labels: For a multi-label model, the labels whose probabilities reach their thresholds.
        needs_review: Whether the prediction requires manual review.
        review_reasons: Any of `unreadable`, `multi_frame` (only the first frame was read), `unfamiliar`,
            `low_confidence` (below the threshold for the run's `review.accuracy`) and `missing_image` (a
            file of the case does not exist).
        value: For a regression model, the predicted number.
        interval: The bounds of its 90% prediction interval, or None if the model has no interval.
        anomaly_score: For an anomaly model, how unusual the image is. Above 1, `label` is `anomalous`.
        case: For a model of cases, the case's id, or else the names of its images.
        deciding_images: For a case, the path of the image that decided each predicted label.
    """

    path: str | None
    label: str | None = None
    confidence: float = 0.0
    probabilities: dict[str, float] = field(default_factory=dict)
    unfamiliar: bool = False
    error: str | None = None
    labels: list[str] | None = None
    needs_review: bool = False
    review_reasons: list[ReviewReason] = field(default_factory=list)
    value: float | None = None
    interval: tuple[float, float] | None = None
    anomaly_score: float | None = None
    case: str | None = None
    deciding_images: dict[str, str] | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `predict --json` prints."""
        case_field = {"case": self.case} if self.case else {}
        if self.error is not None:
            return {**case_field, "path": self.path, "error": self.error}
        fields: dict[str, Any]
        if self.value is not None:
            fields = {"value": self.value, "interval": self.interval and list(self.interval)}
        elif self.anomaly_score is not None:
            fields = {"label": self.label, "anomaly_score": self.anomaly_score}
        elif self.labels is not None:
            fields = {"labels": self.labels, "probabilities": self.probabilities}
        else:
            fields = {"label": self.label, "confidence": self.confidence, "probabilities": self.probabilities}
        if self.deciding_images is not None:
            fields["deciding_images"] = self.deciding_images
        return {
            **case_field,
            "path": self.path,
            **fields,
            "unfamiliar": self.unfamiliar,
            "needs_review": self.needs_review,
            **({"review_reasons": self.review_reasons} if self.review_reasons else {}),
        }

    @property
    def given(self) -> list[str]:
        """The predicted labels as a list, for any task."""
        if self.labels is not None:
            return self.labels
        return [] if self.label is None else [self.label]


def require_finite_outputs(outputs: np.ndarray, origin: object = "The model") -> np.ndarray:
    if not np.isfinite(outputs).all():
        raise ModelError(
            f"{origin} outputs NaN or infinity in {np.sum(~np.isfinite(outputs))} of {outputs.size} values: "
            "it is corrupt, or the input contains NaN."
        )
    return outputs


def predict_from_logits(logits: np.ndarray, model_card: ModelCard) -> tuple[np.ndarray, np.ndarray]:
    """Return calibrated probabilities (num_samples, num_classes) and predictions.

    The predictions are class indices (num_samples,), or multi-label booleans (num_samples, num_classes).
    """
    return model_card.task.predict(logits, model_card.calibration)


def is_model_input(inputs: Any) -> bool:
    """Return whether `inputs` is a float tensor, or a float array that is 2-D or channels-first 4-D."""
    if hasattr(inputs, "is_floating_point"):
        return bool(inputs.is_floating_point())
    if not isinstance(inputs, np.ndarray) or inputs.dtype.kind != "f":
        return False
    return inputs.ndim == 2 or (inputs.ndim == 4 and inputs.shape[1] <= 4 < inputs.shape[3])
