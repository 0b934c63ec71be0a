"""The training objective of multi-label classification."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from visionkit.errors import OptionError
from visionkit.losses.objective import Objective

_MULTICLASS_LOSSES = ("CrossEntropy", "ClassWeighted", "CrossEntropyLoss", "NLLLoss")


class MultilabelObjective(Objective):
    """The objective for (batch_size, num_classes) targets in [0, 1], with NaN for unknown labels."""

    default_loss = "binary_cross_entropy"

    def select_loss(self, smoothing: float, *, is_weighted: bool = False) -> tuple[str, dict[str, Any]]:
        # Positives are rare in almost every label, so they are weighted regardless of `is_weighted`.
        smoothing = smoothing if is_weighted else smoothing / 2
        return self.default_loss, {"positive_weights": "square_root", "label_smoothing": smoothing}

    def adapt_loss(self, loss: Any, has_unknown_targets: Callable[[], bool]) -> Any:
        if hasattr(loss, "for_several_labels"):
            return loss.for_several_labels()
        name = getattr(getattr(loss, "spec", None), "name", type(loss).__name__)
        hint = "Use binary_cross_entropy, focal or asymmetric, or implement `for_several_labels`."
        if hasattr(loss, "spec") or name in _MULTICLASS_LOSSES:
            raise OptionError(f"The loss {name} does not support multi-label classification. {hint}")
        if has_unknown_targets():
            raise OptionError(f"The loss {name} would receive NaN targets for unknown labels. {hint}")
        return loss

    def prepare_loss(self, loss: Any, get_targets: Callable[[], np.ndarray], classes: list[str]) -> None:
        if hasattr(loss, "prepare_labels"):
            targets = get_targets()
            loss.prepare_labels(classes, np.nansum(targets, axis=0), np.nansum(1 - targets, axis=0))
        elif hasattr(loss, "prepare"):
            loss.prepare(classes, np.nansum(get_targets(), axis=0))

    def compute_sample_scores(self, logits: Tensor, targets: Tensor) -> Tensor:
        observed_counts = (~targets.isnan()).sum(1).clamp_min(1)
        return ((logits >= 0) == targets.round()).sum(1) / observed_counts
