"""The request and response schemas of the OpenAPI description."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from fastapi import Form
from pydantic import BaseModel, Field

from visionkit.deploy.server.feedback.table import LabelSelection
from visionkit.prediction import ReviewReason
from visionkit.tasks import OperatingThreshold, Task
from visionkit.tasks.label_parsing import LABEL_SEPARATOR


class _PredictionResponse(BaseModel):
    path: str = Field(description="The upload's file name.")
    unfamiliar: bool = Field(description="Whether the image is out-of-distribution.")
    needs_review: bool = Field(description="Whether the prediction requires manual review.")
    review_reasons: list[ReviewReason] = Field([], description="Present only if `needs_review` is true.")


class MulticlassPrediction(_PredictionResponse):
    label: str
    confidence: float
    probabilities: dict[str, float]


class MultilabelPrediction(_PredictionResponse):
    labels: list[str] = Field(description="Non-excluded labels that reach their thresholds. May be empty.")
    probabilities: dict[str, float]


class RegressionPrediction(_PredictionResponse):
    value: float
    interval: tuple[float, float] | None = Field(description="The 90% prediction interval, if there is one.")


class AnomalyPrediction(_PredictionResponse):
    label: str = Field(description="`normal` or `anomalous`.")
    anomaly_score: float = Field(description="How unusual the image is. Above 1, it is anomalous.")


class ExplanationResponse(BaseModel):
    image: str = Field(description="A JPEG, as a data URL.")
    grad_cam: str | None = Field(
        description="`image` with a Grad-CAM overlay; unchanged if the heatmap is zero, null for an export."
    )


class _FeedbackResponse(BaseModel):
    held_out: bool = Field(description="Whether this image matches a validation or test image.")


class MulticlassFeedbackResponse(_FeedbackResponse):
    label: str
    new_class: bool


class MultilabelFeedbackResponse(_FeedbackResponse):
    labels: list[str]
    unknown: list[str] = Field(description="Labels that are not annotated for this image.")
    new_labels: list[str] = Field(description="The entries of `labels` that are not model classes.")


class ModelResponse(BaseModel):
    id: str = Field(description="A hash that identifies the model.")
    task: str = Field(description="`single`, `multi`, `ordinal`, `regression`, `anomaly`, or a plugin's.")
    classes: list[str]
    features: list[str] | None = Field(description="The feature columns of a model of cases; else null.")
    new_classes: list[str] = Field(description="Feedback classes that are not model classes.")
    thresholds: dict[str, float] = Field(description="The minimum probability to predict each listed class.")
    exclusive_labels: list[list[str]] = Field(description="Pairs that are never predicted together.")
    operating_points: list[OperatingThreshold]
    review_accuracy: float | None = Field(description="The target accuracy of unreviewed predictions.")
    feedback: bool = Field(description="Whether corrections are stored.")
    max_megabytes: float
    max_megapixels: float


class ErrorResponse(BaseModel):
    error: str
    path: str | None = Field(None, description="The upload's file name, if the file caused the error.")


async def _parse_class_form(
    label: Annotated[str, Form(description="The correct class, which may be new.")],
) -> str:
    return label


async def _parse_labels_form(
    labels: Annotated[list[str], Form(description="The correct labels, separated by `|`. May be empty.")],
    shown: Annotated[
        list[str] | None, Form(description="All annotated labels. Defaults to the model's labels.")
    ] = None,
) -> LabelSelection:
    return LabelSelection(_split_labels(labels), None if shown is None else _split_labels(shown))


def _split_labels(fields: list[str]) -> list[str]:
    return [name for field in fields for name in field.split(LABEL_SEPARATOR) if name]


class TaskSchemas(NamedTuple):
    """The task-specific schemas. `feedback_parser` parses the form fields of POST /feedback."""

    prediction_response: type[BaseModel]
    feedback_parser: Callable[..., Any]
    feedback_response: type[BaseModel]


def get_task_schemas(task: Task) -> TaskSchemas:
    if task.is_multilabel:
        return TaskSchemas(MultilabelPrediction, _parse_labels_form, MultilabelFeedbackResponse)
    responses: dict[str, type[BaseModel]] = {
        "value": RegressionPrediction,
        "anomaly_score": AnomalyPrediction,
    }
    response = next(
        (responses[key] for key in task.prediction_fields if key in responses), MulticlassPrediction
    )
    return TaskSchemas(response, _parse_class_form, MulticlassFeedbackResponse)
