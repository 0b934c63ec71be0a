"""The model card of a timm export, in the Hugging Face Hub's format. It has no paths and no ids."""

import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from visionkit import __version__
from visionkit.deploy.directory_exporter import TrainedModel
from visionkit.evaluation import Interval
from visionkit.images.preparation import get_jpeg_draft_size
from visionkit.model_card import ModelCard
from visionkit.tasks import MetricScale
from visionkit.tasks.metric_scale import PercentageScale


def describe_decision_rule(model_card: ModelCard) -> dict[str, Any]:
    """Return the activation function and the decision thresholds, which the weights cannot store."""
    task = model_card.task
    if task.is_multilabel:
        return {
            "activation": "sigmoid",
            "thresholds": task.get_thresholds(model_card.calibration),
            "exclusive_labels": task.list_exclusive_labels(model_card.classes),
        }
    point = model_card.operating_point
    operating_point = point and {"positive": point.positive, "threshold": point.threshold}
    return {"activation": "softmax", "operating_point": operating_point, **task.get_decision_parameters()}


def render_readme(model: TrainedModel, architecture: str) -> str:
    preprocessing = model.model_card.preprocessing
    assert preprocessing is not None
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(escape_markdown=_escape_markdown, format_score=_format_score)
    return environment.get_template("readme.md.jinja").render(
        architecture=architecture,
        classes=model.model_card.classes,
        task=model.model_card.task,
        preprocessing=preprocessing,
        draft_size=get_jpeg_draft_size(preprocessing),
        rule=describe_decision_rule(model.model_card),
        scores=model.test_scores,
        licences=model.licences,
        version=__version__,
    )


def _escape_markdown(text: str) -> str:
    """Return `text` on one line, with each character that could start markup or a link escaped."""
    return re.sub(r"[\\`*_\[\]<>|&~$#!:@]", r"\\\g<0>", " ".join(text.split()))


def _format_score(scores: dict[str, Any], key: str, scale: MetricScale | None = None) -> str:
    scale = scale or PercentageScale()
    interval = scores.get("intervals", {}).get(key)  # format 1 stores no intervals for classes
    interval_text = f" ({scale.format_interval(Interval(*interval))})" if interval else ""
    return scale.format_value(scores[key]) + interval_text
