"""The stored model that combines the logits of a case's images with its feature columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from visionkit.cases.columns import CASE_COLUMN, CaseColumns, ColumnEffect
from visionkit.tasks import Task
from visionkit.utils.schema import declare_stored_keys

type Cells = Mapping[str, str]


def index_cases(image_cells: Sequence[Cells]) -> list[np.ndarray]:
    """Return the (case_size,) indices into `image_cells` of each case, in order of first appearance."""
    indices_by_key: dict[str, list[int]] = {}
    for index, cells in enumerate(image_cells):
        indices_by_key.setdefault(cells[CASE_COLUMN], []).append(index)
    return [*map(np.array, indices_by_key.values())]


def pool_logits(logits: np.ndarray) -> np.ndarray:
    """Return the mean of (case_size, num_classes) `logits`, and the maximum and minimum relative to it."""
    mean = logits.mean(axis=0)
    return np.stack([mean, logits.max(axis=0) - mean, logits.min(axis=0) - mean])


class CaseOutputs(NamedTuple):
    """The (num_cases, num_classes) logits, and in that shape the index of each class's deciding image.

    The deciding image is the one with the highest logit for the class.
    """

    logits: np.ndarray
    deciding_indices: np.ndarray

    def select_images(self) -> np.ndarray:
        """Return the (num_cases,) deciding image of the class with the highest logit."""
        return self.deciding_indices[np.arange(len(self.logits)), self.logits.argmax(axis=1)]


@declare_stored_keys("columns", "pooling_weights", "biases", "effects")
@dataclass(frozen=True)
class CaseModel:
    """A linear model of the pooled image logits and the encoded columns. The task calibrates its logits.

    Attributes:
        pooling_weights: Shape (3, num_classes), with a row for each row of `pool_logits`.
        biases: Shape (num_classes,).
        effects: By name, the feature columns that the model uses.
    """

    columns: CaseColumns
    pooling_weights: list[list[float]]
    biases: list[float]
    effects: Mapping[str, ColumnEffect]

    def is_unfamiliar(self, cells: Cells) -> bool:
        """Return whether a column that the model uses has a value unlike those of the training cases."""
        return any(effect.is_unfamiliar(cells[name]) for name, effect in self.effects.items())

    def combine_images(self, task: Task, logits: np.ndarray, image_cells: Sequence[Cells]) -> CaseOutputs:
        """Return the outputs of the cases of `index_cases`, from (num_images, num_classes) `logits`."""
        logits = task.normalize_logits(logits)
        cases = index_cases(image_cells)
        weights = np.array(self.pooling_weights)
        case_logits = np.array([(weights * pool_logits(logits[case])).sum(axis=0) for case in cases])
        for name, effect in self.effects.items():
            case_logits += (
                effect.encode_cells([image_cells[case[0]][name] for case in cases]) @ effect.weights
            )
        deciding_indices = np.array([case[logits[case].argmax(axis=0)] for case in cases])
        return CaseOutputs(case_logits + self.biases, deciding_indices)
