"""The protocol of export formats that are a directory for another library, which `load` does not open."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from visionkit.model_card import ModelCard

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class TrainedModel:
    """The model that a `DirectoryExporter` converts.

    Attributes:
        module: The run's network in eval mode, from normalized images to uncalibrated logits.
        model_card: The classes, preprocessing and calibration.
        test_scores: The entry `test` of `metrics.json`, or None if the run has no scores.
        licences: The license of each set of pretrained weights that the run started from, by model name.
    """

    module: nn.Module
    model_card: ModelCard
    test_scores: Mapping[str, Any] | None
    licences: Mapping[str, str]


@runtime_checkable
class DirectoryExporter(Protocol):
    """An fp32 export format with several files. Import large libraries inside the methods."""

    @property
    def suffix(self) -> None:
        """None, because only `format` selects a directory format."""

    def create_files(self, model: TrainedModel) -> Mapping[str, bytes]:
        """Return the content of each file by name, in the order of writing, with the weights last.

        Raises:
            ModelError: The format cannot express `model`.
        """

    def is_export(self, directory: Path) -> bool:
        """Return whether this exporter wrote the files in `directory`, which may then be replaced."""

    def load_directory(self, directory: Path) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function from uint8 pixels (batch_size, height, width, channels) to probabilities.

        It must load `directory` as the format's users do, and return shape (batch_size, num_classes).
        """
