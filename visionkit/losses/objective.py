"""The training objective of a task, which contains the task's torch-dependent code."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from visionkit.tasks import Task


class Objective(ABC):
    """The base class for selecting and preparing a task's loss and for scoring training batches.

    Attributes:
        default_loss: The registered loss used when neither the user nor a training plan specifies one.
    """

    default_loss: ClassVar[str]

    def select_loss(self, smoothing: float, *, is_weighted: bool = False) -> tuple[str, dict[str, Any]]:
        """Return the name and options of a plan's loss. `is_weighted` up-weights rare classes."""
        return self.default_loss, {}

    def adapt_loss(self, loss: Any, has_unknown_targets: Callable[[], bool]) -> Any:
        """Return the variant of `loss` for this task, or raise `OptionError` if there is none."""
        return loss

    def prepare_loss(self, loss: Any, get_targets: Callable[[], np.ndarray], classes: list[str]) -> None:
        """Pass training target statistics to `loss` if it accepts them. `get_targets` may be slow."""
        return

    @abstractmethod
    def compute_sample_scores(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return (batch_size,) scores such as accuracies, on the device, for (batch_size, ...) logits."""

    def to_history_metric(self, mean_score: float, task: Task) -> float:
        """Convert the mean of `compute_sample_scores` to the task's `history_metric`."""
        return mean_score


def create_objective(task: Task) -> Objective:
    """Instantiate the class that `task.objective` names."""
    return pkgutil.resolve_name(task.objective)()


def compute_loss(loss: Any, logits: Tensor, targets: Tensor, indices: Tensor | None) -> Tensor:
    """Return the scalar loss of (N, num_classes) `logits`, passing (N,) `indices` if `loss.uses_indices`."""
    if indices is not None and getattr(loss, "uses_indices", False):
        return loss(logits, targets, indices=indices)
    return loss(logits, targets)
