"""The metadata that lets a program without visionkit reproduce an export's predictions."""

from typing import Any

import numpy as np

from visionkit.images import Preprocessing
from visionkit.images.color_conversion import BACKGROUND_COLOR
from visionkit.images.preparation import (
    CLAHE_CLIP_LIMIT,
    CLAHE_GRID_SHAPE,
    RESIZE_FILTER,
    get_jpeg_draft_size,
)
from visionkit.model_card import ModelCard
from visionkit.tasks import ClassificationTask
from visionkit.utils.schema import encode_record

_OPERATING_POINT_RULE = (
    " If there is an operating point, choose among its `positive` classes if their summed probability "
    "reaches its `threshold`, and otherwise among the other classes."
)
_CASE_RULE = (
    "The graph's logits are those of single images. Before scaling them, combine those of a case with the "
    "model card's `case_model`, as visionkit.load does."
)
_DECISION_RULES = {
    "single": "Predict the most probable class." + _OPERATING_POINT_RULE,
    "ordinal": "Multiply the probability-weighted mean index by `grade_scale`, add `grade_shift`, and clip "
    "the result between that mean and the most probable index. Predict the class whose index is nearest."
    + _OPERATING_POINT_RULE,
    "regression": "The scaled and shifted logit is the value. Its 90% prediction interval extends `margin` "
    "to each side.",
    "anomaly": "The second logit is the anomaly score. The image is anomalous if that exceeds the first, "
    "which is 1.",
    "multi": "Predict each label whose probability reaches its value in `thresholds`. Of two "
    "`exclusive_labels`, prefer one with an operating point, then the one with the larger margin.",
}


def describe_inference(model_card: ModelCard) -> dict[str, Any]:
    """Return the steps before and after the graph, as JSON values."""
    preprocessing = model_card.preprocessing
    return {"input": preprocessing and _describe_input(preprocessing), "output": _describe_output(model_card)}


def _describe_input(preprocessing: Preprocessing) -> dict[str, Any]:
    height, width, channels = preprocessing.shape
    return {
        "height": height,
        "width": width,
        "channels": channels,
        "color_mode": {1: "L", 3: "RGB"}.get(channels),
        "jpeg_draft_size": get_jpeg_draft_size(preprocessing),
        "exif_transpose": True,
        "color_space": "sRGB",
        "background_color": BACKGROUND_COLOR,
        "resize_filter": RESIZE_FILTER.name,
        "antialias": True,
        "extra_steps": _list_extra_steps(preprocessing),
    }


def _list_extra_steps(preprocessing: Preprocessing) -> list[str]:
    steps = []
    if preprocessing.channels not in (1, 3):
        steps.append(f"Read all {preprocessing.channels} bands, and resize each separately.")
    if not isinstance(preprocessing.window, str):
        ranges = " or ".join(
            f"{list(window.black)} to {list(window.white)}" for window in preprocessing.window
        )
        steps.append(
            f"Before resizing, map values of more than 8 bits linearly from {ranges} to 0 to 255, with "
            "clipping and rounding. Use the range that best fits the image."
        )
    if preprocessing.crop_from:
        steps.append(
            f"Resize the shorter side to {preprocessing.crop_from} pixels, preserving the aspect ratio, and "
            "crop `height` x `width` pixels from the center."
        )
    if preprocessing.clahe:
        target = "the Y channel of YCrCb" if preprocessing.channels == 3 else "each channel"
        steps.append(
            f"After resizing, apply OpenCV's CLAHE with clipLimit={CLAHE_CLIP_LIMIT} and tileGridSize="
            f"{CLAHE_GRID_SHAPE} to {target}."
        )
    if preprocessing.mask_blend:
        steps.append(
            f"Finally, blend in the white-on-black mask with an opacity of {preprocessing.mask_blend}."
        )
    return steps


def _describe_output(model_card: ModelCard) -> dict[str, Any]:
    task = model_card.task
    calibration = model_card.calibration
    scale, shift = (
        np.broadcast_to(values, len(model_card.classes)).tolist()
        for values in task.get_logit_transform(calibration)
    )
    output = {
        "classes": model_card.classes,
        "logit_scale": scale,
        "logit_shift": shift,
        "activation": "sigmoid" if task.is_multilabel else "softmax",
        "decision_rule": _DECISION_RULES.get(task.name, f"See the plugin that defines the task {task.name}."),
        "thresholds": task.get_thresholds(calibration),
        "exclusive_labels": task.list_exclusive_labels(model_card.classes),
        "operating_points": [*map(encode_record, task.list_operating_points(calibration))],
    }
    if model_card.case_model:
        output["decision_rule"] = f"{_CASE_RULE} {output['decision_rule']}"
    if not isinstance(task, ClassificationTask):
        output["activation"] = "identity"
    return output | task.get_decision_parameters()
