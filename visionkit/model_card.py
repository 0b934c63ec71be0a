"""The model card: the JSON metadata that inference requires in addition to the weights."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from visionkit.cases.model import CaseModel
from visionkit.errors import ModelError, OptionError, VisionkitError
from visionkit.evaluation.drift import DriftReference
from visionkit.images import Preprocessing
from visionkit.images.windows import FIRST_PAGE_SCALING
from visionkit.ood import OodDetector
from visionkit.tasks import Calibration, MulticlassTask, OperatingThreshold, Task, load_task
from visionkit.utils.schema import declare_stored_keys, decode_record, encode_record

FORMAT_VERSION = 3


@declare_stored_keys("name", "options", "provider", "layer_shapes")
@dataclass(frozen=True)
class Architecture:
    """A registered model's name and options, and the distribution that provides it.

    `layer_shapes` maps the name of each pruned layer to its weight shape.
    """

    name: str
    options: dict[str, Any]
    provider: str | None = None
    layer_shapes: dict[str, list[int]] | None = None


@declare_stored_keys("accuracy", "threshold")
@dataclass(frozen=True)
class ReviewPolicy:
    """Selective prediction: a confidence below `threshold` requires review. `accuracy` is the target."""

    accuracy: float
    threshold: float


@declare_stored_keys(
    "classes", "preprocessing", "architecture", "temperature", "operating_point", "takes_tensors",
    "mirror_average", "detector", "finished", "task", "label_column", "review", "checksums", "seen",
    "drift_reference", "case_model", "format_version",
)  # fmt: skip
@dataclass(frozen=True)
class ModelCard:
    """Metadata of a saved model. A field with its default value is unused by the model.

    Attributes:
        classes: Class names, in logit order.
        preprocessing: None if the model was trained on user-preprocessed tensors.
        architecture: None for a module that was not created by `build`.
        temperature: The divisor of the logits in temperature scaling.
        takes_tensors: Whether training used user-preprocessed tensors, so float input is used as is.
        mirror_average: Whether to average the logits of the image and its horizontal flip.
        detector: The out-of-distribution detector.
        drift_reference: Aggregate statistics of the held-out images, for drift detection.
        case_model: Combines the logits of a case's images with its columns. It precedes the calibration.
        finished: False until a recipe's run has been calibrated.
        checksums: The SHA-256 of a run's weights, or of an export. Empty in format 1.
        task: The prediction task, with its fitted parameters.
        label_column: The `label` option of the training data, used as the default for other datasets.
        seen: In an export, perceptual hashes of its training images. Format 2 also hashed files and ids.
    """

    classes: list[str]
    preprocessing: Preprocessing | None
    architecture: Architecture | None = None
    temperature: float = 1.0
    operating_point: OperatingThreshold | None = None
    takes_tensors: bool = False
    mirror_average: bool = False
    detector: OodDetector | None = None
    finished: bool = True
    task: Task = field(default_factory=MulticlassTask)
    label_column: str | None = None
    review: ReviewPolicy | None = None
    checksums: list[str] = field(default_factory=list, compare=False, repr=False)
    seen: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    drift_reference: DriftReference | None = field(default=None, repr=False)
    case_model: CaseModel | None = field(default=None, repr=False)
    format_version: int = field(default=FORMAT_VERSION, compare=False)

    @property
    def calibration(self) -> Calibration:
        """The classes, temperature and operating point, as passed to `task`."""
        return Calibration(self.classes, self.temperature, self.operating_point)

    def replace_calibration(self, task: Task, calibration: Calibration) -> ModelCard:
        """Return a copy with the fitted `task` and `calibration`."""
        return dataclasses.replace(
            self, task=task, temperature=calibration.temperature, operating_point=calibration.operating_point
        )

    def reject_cases(self, feature: str) -> None:
        """Raise `OptionError` if this is a model of cases, which `feature` does not support."""
        if self.case_model:
            raise OptionError(
                f"{feature} works on single images, so it does not support a model that was trained with "
                "--images, --case or --features."
            )

    def to_json(self) -> str:
        fields = encode_record(self) | {"task": self.task.to_dict(), "format_version": FORMAT_VERSION}
        if self.case_model is None:  # the JSON is hashed into the model's id, which must not change
            del fields["case_model"]
        return json.dumps(fields, indent=2, default=_to_json_value) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes, origin: object) -> ModelCard:
        """Parse a model card. `origin` identifies its file in error messages."""
        try:
            fields = json.loads(text)
            if fields["format_version"] > FORMAT_VERSION:
                raise ModelError(
                    f"{origin} has format version {fields['format_version']}; the maximum supported is "
                    f"{FORMAT_VERSION}. It was written by a newer release: upgrade visionkit."
                )
            if fields.get("preprocessing") is not None:
                fields["preprocessing"] = {"window": FIRST_PAGE_SCALING} | fields["preprocessing"]
            if fields.get("task") is not None:
                fields["task"] = load_task(fields["task"])
            return decode_record(cls, fields)
        except ModelError:
            raise
        except (ValueError, KeyError, TypeError, VisionkitError) as error:
            raise ModelError(f"{origin} is corrupt ({error}). Restore a backup, or retrain.") from error


def _to_json_value(value: Any) -> Any:
    """Serialize the NumPy values, paths and plugin dataclasses that model options may contain."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)
