"""The loss and the training objective of ordinal classification."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from visionkit.errors import OptionError
from visionkit.losses.multiclass import MulticlassObjective
from visionkit.losses.weights import ClassWeights, PerClassLoss, to_probabilities, validate_label_smoothing
from visionkit.registry import register


@register("loss", "ordinal")
class OrdinalLoss(PerClassLoss):
    """Cross-entropy plus the squared error of the expected grade: the default for ordered classes.

    Args:
        distance_weight: The factor of the squared error, which is scaled to a range of 4 grades.
        weights: Class weights, as for `class_weighted`.
        label_smoothing: The fraction of each cross-entropy target that is spread over all classes.
    """

    def __init__(
        self, distance_weight: float = 2.0, weights: ClassWeights | None = None, label_smoothing: float = 0.0
    ) -> None:
        super().__init__(weights)
        if distance_weight < 0:
            raise OptionError(f"`distance_weight` must be >= 0; got {distance_weight}.")
        self.distance_weight = distance_weight
        self.label_smoothing = validate_label_smoothing(label_smoothing)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        targets = to_probabilities(targets, logits)
        grades = torch.linspace(0, 4, logits.shape[1], dtype=logits.dtype, device=logits.device)
        distances = (logits.softmax(dim=1) - targets) @ grades
        losses = functional.cross_entropy(
            logits, targets, reduction="none", label_smoothing=self.label_smoothing
        )
        weights = targets @ self._get_weights(logits)
        return weights @ (losses + self.distance_weight * distances.square()) / weights.sum().clamp_min(1e-12)


class OrdinalObjective(MulticlassObjective):
    default_loss = "ordinal"

    def select_loss(self, smoothing: float, *, is_weighted: bool = False) -> tuple[str, dict[str, Any]]:
        return self.default_loss, super().select_loss(smoothing, is_weighted=is_weighted)[1]
