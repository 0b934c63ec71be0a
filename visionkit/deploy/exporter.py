"""The protocol of export formats. Plugins register implementations under the kind `exporter`."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from visionkit.deploy.backend import ModelOutputs
from visionkit.errors import DuplicateNameError, ModelError, PluginError
from visionkit.model_card import ModelCard
from visionkit.registry import build, names

if TYPE_CHECKING:
    from torch import nn

Runner = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

_REFERENCE_INPUT_SIZE = 224 * 224 * 3
_CHECKSUM_PLACEHOLDER = "checksum" * 8


@dataclass(frozen=True)
class ExportSource:
    """The model that an exporter converts.

    Attributes:
        module: The model, in eval mode on the CPU. It normalises a batch like `samples` and returns logits
            (batch_size, num_classes) and features (batch_size, num_features).
        samples: At least two inputs for tracing and calibration: uint8 training images (num_samples, height,
            width, channels), or float32 for a model that was trained on preprocessed tensors.
    """

    module: nn.Module
    samples: np.ndarray


class Candidate(NamedTuple):
    """A serialized converted model, with a `note` for the user if it is a fallback conversion."""

    model: bytes
    note: str = ""


class Exporter(Protocol):
    """An export format. Its constructor must be fast: import large libraries inside the methods."""

    @property
    def suffix(self) -> str:
        """The file extension, such as `.onnx`."""

    @property
    def precisions(self) -> Sequence[str]:
        """The supported values among `fp32`, `fp16` and `int8`. The first is the default."""

    def convert(self, source: ExportSource, precision: str) -> Iterable[Candidate]:
        """Yield candidates, most quantized first. Iteration stops once a candidate passes validation."""

    def pack(self, model: bytes, card: str) -> bytes:
        """Return the content of a file that stores a candidate's `model` and the JSON model `card`."""

    def unpack(self, content: bytes) -> tuple[str, Runner]:
        """Return the JSON model card and a function equivalent to `ExportSource.module` on NumPy batches.

        The function must accept any batch size.

        Raises:
            ValueError: `content` is not in this format. The message states the cause.
        """


def find_exporter(path: Path) -> Exporter | None:
    """Return the exporter for the suffix of `path`. A built-in suffix loads no plugins."""
    for name in ("onnx", *names("exporter")):
        try:
            exporter: Exporter = build("exporter", name)
        except PluginError, DuplicateNameError:  # a broken plugin must not affect other exporters
            continue
        if exporter.suffix == path.suffix.lower():
            return exporter
    return None


def pack_with_checksum(exporter: Exporter, model: bytes, model_card: ModelCard) -> bytes:
    """Pack `model` and `model_card` with the SHA-256 of the file as packed with `_CHECKSUM_PLACEHOLDER`.

    The checksum is omitted if the format compresses the model card or rejects the substituted bytes.
    """
    template = exporter.pack(model, replace(model_card, checksums=[_CHECKSUM_PLACEHOLDER]).to_json())
    placeholder = _CHECKSUM_PLACEHOLDER.encode()
    if template.count(placeholder) == 1:
        content = template.replace(placeholder, hashlib.sha256(template).hexdigest().encode())
        with contextlib.suppress(ValueError):
            exporter.unpack(content)
            return content
    return exporter.pack(model, replace(model_card, checksums=[]).to_json())


def has_valid_checksum(content: bytes, model_card: ModelCard) -> bool:
    for checksum in model_card.checksums:
        checksum_offset = content.rfind(str(checksum).encode())
        digest = hashlib.sha256(memoryview(content)[:checksum_offset])
        digest.update(_CHECKSUM_PLACEHOLDER.encode())
        digest.update(memoryview(content)[checksum_offset + len(_CHECKSUM_PLACEHOLDER) :])
        if digest.hexdigest() != checksum:
            return False
    return True


class ExportBackend:
    """The inference backend of an exported model."""

    def __init__(
        self,
        runner: Runner,
        model_card: ModelCard,
        *,
        is_accelerated: bool = False,
        is_thread_safe: bool = False,
    ) -> None:
        preprocessing = model_card.preprocessing
        self.is_thread_safe = is_thread_safe
        self._runner = runner
        self._num_classes = len(model_card.classes)
        self._expects_pixels = preprocessing is not None
        # Small batches keep activations in the CPU cache; a GPU is faster with large batches.
        input_size = int(np.prod(preprocessing.shape)) if preprocessing else _REFERENCE_INPUT_SIZE
        self.batch_size = max(
            1, min(256, (32 if is_accelerated else 4) * _REFERENCE_INPUT_SIZE // input_size)
        )

    def __call__(self, batch: np.ndarray) -> ModelOutputs:
        if self._expects_pixels and batch.dtype != np.uint8:
            raise ModelError(
                f"An export requires uint8 images, which it normalises; got {batch.dtype} input. "
                "Pass `images` without normalisation."
            )
        dtype = np.uint8 if self._expects_pixels else np.float32
        logits, features = self._runner(np.ascontiguousarray(batch, dtype))
        if logits.shape != (len(batch), self._num_classes):
            raise ModelError(
                f"The export returned logits of shape {logits.shape} for {len(batch)} images, but its model "
                f"card lists {self._num_classes} classes. Export the run again."
            )
        return ModelOutputs(logits, features)

    def compute_heatmaps(self, pixels: np.ndarray, classes: np.ndarray) -> np.ndarray:
        raise ModelError("Grad-CAM requires gradients, which an export lacks. Load the run directory.")
