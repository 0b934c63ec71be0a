"""Drift detection: comparison of a batch of unlabelled images with a model's held-out images."""

import dataclasses
import itertools
import math
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from visionkit.deploy.batch_inference import InferenceBatch
from visionkit.errors import DataError, ImageError, ModelError
from visionkit.evaluation.drift import (
    CLASS_MIX,
    FEATURES,
    MIN_IMAGE_COUNT,
    DriftReference,
    ImageMeasurements,
    MeanTests,
)
from visionkit.images import image_size
from visionkit.images.statistics import STATISTIC_NAMES, compute_image_statistics
from visionkit.model_card import ModelCard
from visionkit.prediction import require_finite_outputs
from visionkit.tasks import ClassificationTask
from visionkit.utils.formatting import format_count, quote_name

SIGNIFICANCE_LEVEL = 0.05
_TESTED_COMPONENT_COUNT = 12
_MAX_SHIFTED_IMAGES = 24
# With more out-of-distribution images, the confidences say nothing about the accuracy.
_MAX_OOD_FRACTION = 0.25
_DIRECTION_WORDS = {
    "brightness": ("darker", "brighter"),
    "contrast": ("lower", "higher"),
    "sharpness": ("more blurred", "sharper or noisier"),
    "compression": ("fewer JPEG artifacts", "more JPEG artifacts"),
    "size": ("smaller", "larger"),
}


@dataclass(frozen=True)
class DriftCheck:
    """The test of one property of the images.

    Attributes:
        name: `brightness`, `contrast`, `color`, `sharpness`, `compression`, `size`, `features` or
            `class_mix`.
        p_value: Adjusted for the number of checks, so that it compares directly with 0.05.
        shift: The largest change of a mean, in standard deviations of the held-out images.
        description: The change in words.
    """

    name: str
    drifted: bool
    p_value: float
    shift: float
    description: str


@dataclass(frozen=True)
class DriftResult:
    """The comparison of a batch with the model's held-out images.

    Attributes:
        drifted: Whether `p_value` is below 0.05.
        p_value: The smallest of the checks' p-values. It is conservative.
        kind: `appearance` if the images look different, `class_mix` if only the class frequencies differ,
            and None without drift.
        estimated_accuracy: From the model's confidence. None if too many images are out-of-distribution, or
            the task has no classes. It tends to be too high if `kind` is `appearance`.
        reference_accuracy: The accuracy on the held-out images.
        most_shifted: If the appearance has drifted, the paths (else indices) of the images that moved most.
        unreadable: The paths (else the indices) of the images that could not be read and were skipped.
    """

    drifted: bool
    p_value: float
    kind: str | None
    image_count: int
    reference_count: int
    estimated_accuracy: float | None
    reference_accuracy: float | None
    checks: list[DriftCheck]
    most_shifted: list[str | int] = field(default_factory=list)
    unreadable: list[str | int] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `drift --json` prints."""
        return dataclasses.asdict(self)

    def summary(self) -> str:
        """Return the text that `drift` prints."""
        titles = {
            None: "No drift",
            "appearance": "Drift in appearance",
            CLASS_MIX: "Drift in the class mix only",
        }
        lines = [
            f"{titles[self.kind]}: {format_count(self.image_count, 'image')} compared with "
            f"{self.reference_count:,} held-out images (p = {self.p_value:.2g}).",
            *(f"  {check.name}: {check.description}" for check in self.checks if check.drifted),
        ]
        if self.estimated_accuracy is not None:
            caveat = " The true accuracy may be lower." if self.kind == "appearance" else ""
            lines.append(
                f"Estimated accuracy: {self.estimated_accuracy:.0%}, against {self.reference_accuracy:.0%} "
                f"on the held-out images.{caveat}"
            )
        elif self.reference_accuracy is not None:
            lines.append("The accuracy cannot be estimated: too many images are out-of-distribution.")
        return "\n".join(lines)


def require_drift_reference(model_card: ModelCard, origin: object) -> DriftReference:
    model_card.reject_cases("Drift detection")
    if model_card.drift_reference is None:
        raise ModelError(
            f"{origin} has no drift reference. `visionkit train` stores one if it has at least "
            f"{MIN_IMAGE_COUNT} held-out images; earlier releases and `Engine` do not. Train the model again."
        )
    return model_card.drift_reference


def detect_drift(model_card: ModelCard, batches: Iterable[InferenceBatch], origin: object) -> DriftResult:
    """Measure and test the images of `batches`. Errors call the model `origin`."""
    require_drift_reference(model_card, origin)
    measurements = []
    readable_ids: list[str | int] = []
    unreadable_ids: list[str | int] = []
    indices = itertools.count()
    for batch in batches:
        sizes = []
        for image, status, index in zip(batch.images, batch.statuses, indices, strict=False):
            image_id = os.fspath(image) if isinstance(image, str | os.PathLike) else index
            if isinstance(status, ImageError):
                unreadable_ids.append(image_id)
            else:
                readable_ids.append(image_id)
                sizes.append(image_size(image))
        if batch.outputs:
            require_finite_outputs(batch.outputs.logits, origin)
            measurements.append(measure_images(model_card, batch.pixels, sizes, *batch.outputs))
    result = evaluate_drift(model_card, measurements, readable_ids)
    return dataclasses.replace(result, unreadable=unreadable_ids)


def measure_images(
    model_card: ModelCard,
    pixels: Iterable[np.ndarray],
    sizes: Iterable[tuple[int, int]],
    logits: np.ndarray,
    features: np.ndarray,
) -> ImageMeasurements:
    """Measure images from their (height, width, channels) inputs, original sizes and model outputs."""
    preprocessing = model_card.preprocessing
    detector = model_card.detector
    assert preprocessing is not None
    assert detector is not None
    pixel_statistics = [
        compute_image_statistics(image, size, preprocessing)
        for image, size in zip(pixels, sizes, strict=True)
    ]
    coordinates, distances = detector.project_features(features)
    # An export rescales the threshold for its quantization error, so the ratio is comparable with the run's.
    log_distances = np.log(distances / detector.threshold + 1e-3)
    statistics = np.column_stack([pixel_statistics, log_distances, coordinates[:, :_TESTED_COMPONENT_COUNT]])
    if not isinstance(task := model_card.task, ClassificationTask):
        return ImageMeasurements(statistics, coordinates, statistics[:, :0], np.zeros(len(logits)))
    probabilities, predictions = task.predict(logits, model_card.calibration)
    return ImageMeasurements(
        statistics, coordinates, probabilities, task.compute_confidence(probabilities, predictions)
    )


def evaluate_drift(
    model_card: ModelCard, batches: Collection[ImageMeasurements], image_ids: Sequence[str | int] = ()
) -> DriftResult:
    """Test the images of all `batches` together. `image_ids` names them, if `most_shifted` is needed."""
    reference = require_drift_reference(model_card, "The model")
    if (image_count := sum(len(batch.statistics) for batch in batches)) < MIN_IMAGE_COUNT:
        raise DataError(
            f"Drift detection needs at least {MIN_IMAGE_COUNT} readable images; got {image_count}."
        )
    images = ImageMeasurements(*map(np.concatenate, zip(*batches, strict=True)))
    tests = reference.test_means(images)
    ood_fraction = float(np.mean(images.statistics[:, len(STATISTIC_NAMES)] > 0))
    names = np.array(tests.names)
    check_names = list(dict.fromkeys(tests.names))
    checks = []
    shift_scores = np.zeros(image_count)
    for name in check_names:
        columns = np.flatnonzero(names == name)
        column = int(columns[tests.p_values[columns].argmin()])
        # Bonferroni's correction gives each test, and then each check, an equal part of the level.
        p_value = float(tests.p_values[column]) * len(columns)
        if name == CLASS_MIX:
            p_value = 2 * min(p_value, tests.joint_class_p_value)
        p_value = min(1.0, p_value * len(check_names))
        shift = float(tests.z_scores[:, column].mean())
        description = f"{ood_fraction:.0%} of the images are out-of-distribution"
        if name == CLASS_MIX:
            fraction = images.probabilities[:, column - columns[0]].mean()
            class_name = quote_name(model_card.classes[column - columns[0]])
            description = f"{class_name} went from {fraction - tests.changes[column]:.0%} to {fraction:.0%}"
        elif name != FEATURES:
            description = _describe_change(tests, column)
        checks.append(DriftCheck(name, p_value < SIGNIFICANCE_LEVEL, p_value, shift, description))
        if checks[-1].drifted and name != CLASS_MIX:
            shift_scores += np.sign(shift) * tests.z_scores[:, column]
    drifted_names = {check.name for check in checks if check.drifted}
    kind = "appearance" if drifted_names - {CLASS_MIX} else CLASS_MIX if drifted_names else None
    has_classes = CLASS_MIX in check_names
    accuracy = float(np.clip(reference.accuracy + images.confidences.mean() - reference.confidence, 0, 1))
    shifted_indices = np.argsort(-shift_scores)[:_MAX_SHIFTED_IMAGES].tolist()
    return DriftResult(
        drifted=bool(drifted_names),
        p_value=min(check.p_value for check in checks),
        kind=kind,
        image_count=image_count,
        reference_count=reference.image_count,
        estimated_accuracy=accuracy if has_classes and ood_fraction <= _MAX_OOD_FRACTION else None,
        reference_accuracy=reference.accuracy if has_classes else None,
        checks=checks,
        most_shifted=[image_ids[index] for index in shifted_indices if image_ids and kind == "appearance"],
    )


def _describe_change(tests: MeanTests, column: int) -> str:
    name = tests.names[column]
    change = float(tests.changes[column])
    if name == "color":
        channel = "red" if column == tests.names.index(name) else "blue"
        return f"{abs(math.expm1(change)):.0%} {'more' if change > 0 else 'less'} {channel}"
    word = _DIRECTION_WORDS[name][change > 0]
    return word if name in ("sharpness", "compression") else f"{abs(math.expm1(change)):.0%} {word}"
