"""The training objective of multi-class classification."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from visionkit.losses.objective import Objective


class MulticlassObjective(Objective):
    """The objective for (batch_size,) class indices or (batch_size, num_classes) probabilities."""

    default_loss = "cross_entropy"

    def select_loss(self, smoothing: float, *, is_weighted: bool = False) -> tuple[str, dict[str, Any]]:
        if is_weighted:
            return "class_weighted", {"weights": "square_root", "label_smoothing": smoothing}
        return self.default_loss, {"label_smoothing": smoothing}

    def prepare_loss(self, loss: Any, get_targets: Callable[[], np.ndarray], classes: list[str]) -> None:
        if hasattr(loss, "prepare"):
            targets = get_targets()
            is_soft = targets.ndim == 2
            counts = np.nansum(targets, axis=0) if is_soft else np.bincount(targets, minlength=len(classes))
            loss.prepare(classes, counts)

    def compute_sample_scores(self, logits: Tensor, targets: Tensor) -> Tensor:
        return logits.argmax(1) == (targets if targets.ndim == 1 else targets.argmax(1))
