"""The results of training and evaluation."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from visionkit.utils.notebooks import format_cell, format_html_table


class History(list[dict[str, Any]]):
    """A list with one row of metrics per epoch. `history["val_loss"]` returns a column; `repr` is a table."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            if self and key not in self.columns:
                raise KeyError(f"Unknown column {key!r}; expected one of: {', '.join(self.columns)}")
            return [row.get(key) for row in self]
        return super().__getitem__(key)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(key for row in self for key in row))

    def __repr__(self) -> str:
        table = [[name, *map(format_cell, self[name])] for name in self.columns]
        padded_columns = [[cell.rjust(max(map(len, column))) for cell in column] for column in table]
        return "\n".join("  ".join(line) for line in zip(*padded_columns, strict=True))

    def _repr_html_(self) -> str:
        return format_html_table(self.columns, ([row.get(name) for name in self.columns] for row in self))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))


@dataclass(frozen=True)
class Result:
    """A model's predictions and metrics on labelled images.

    Attributes:
        n: The number of evaluated images.
        loss: The value of the Engine's loss function on these images.
        metrics: All metrics by name, including user-defined metrics. In regression, the accuracies are NaN.
        logits: The model outputs, of shape (n, num_classes).
        probabilities: The predicted probabilities, of shape (n, num_classes).
        labels: True class indices of shape (n,); for multi-label, (n, num_classes) of 1, 0 or -1 (unknown).
        predictions: Class indices of shape (n,); for multi-label, (n, num_classes) booleans.
        mean_average_precision: Multi-label only, like `micro_f1`. Accuracy is then per image-label pair.
        paths: The image paths, if the data was an `ImageDataset`.
    """

    n: int
    accuracy: float
    balanced_accuracy: float
    macro_f1: float
    loss: float
    metrics: dict[str, float] = field(repr=False)
    logits: np.ndarray = field(repr=False)
    probabilities: np.ndarray = field(repr=False)
    labels: np.ndarray = field(repr=False)
    paths: list[str] | None = field(repr=False)
    predictions: np.ndarray = field(repr=False)
    mean_average_precision: float | None = field(default=None, repr=False)
    micro_f1: float | None = field(default=None, repr=False)

    def _repr_html_(self) -> str:
        return format_html_table(["images", *self.metrics], [[self.n, *self.metrics.values()]])
