"""Conversion of a model's outputs to predictions with their review reasons."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from visionkit.deploy.backend import ModelOutputs
from visionkit.model_card import ModelCard
from visionkit.prediction import Prediction, ReviewReason, predict_from_logits, require_finite_outputs
from visionkit.tasks import require_classification


def create_predictions(
    model_card: ModelCard,
    outputs: ModelOutputs,
    inputs: list[tuple[str | None, list[ReviewReason]]],
    origin: object,
) -> Iterator[Prediction]:
    """Yield a prediction for each row of `outputs`. `inputs` has its path and reasons from decoding."""
    with np.errstate(all="ignore"):
        probabilities, predicted_labels = predict_from_logits(outputs.logits, model_card)
    require_finite_outputs(probabilities[:, : len(model_card.classes)], origin)
    task = model_card.task
    output_names = [column.removeprefix("p_") for column in task.list_output_columns(model_card.classes)]
    # A model that predicts classes absent from training uses its detector only for drift detection.
    detector = None if task.test_only_classes else model_card.detector
    ood_mask = detector.detect_outliers(outputs.features).tolist() if detector else [False] * len(inputs)
    uncertain_mask = [False] * len(inputs)
    if policy := model_card.review:
        confidence = require_classification(task, "`review`").compute_confidence(
            probabilities, predicted_labels
        )
        uncertain_mask = (confidence < policy.threshold).tolist()
    for (path, reasons), row, decision, is_ood, is_uncertain in zip(
        inputs, probabilities.tolist(), predicted_labels.tolist(), ood_mask, uncertain_mask, strict=True
    ):
        outputs_by_name = dict(zip(output_names, row, strict=True))
        fields: dict[str, Any] = {"probabilities": outputs_by_name}
        fields |= task.format_prediction(outputs_by_name, decision)
        if is_ood and "unfamiliar" not in reasons:
            reasons.append("unfamiliar")
        if is_uncertain:
            reasons.append("low_confidence")
        yield Prediction(
            path,
            unfamiliar="unfamiliar" in reasons,
            needs_review=bool(reasons),
            review_reasons=reasons,
            **fields,
        )
