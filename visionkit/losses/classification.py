"""Cross-entropy and its variants for imbalanced classes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from visionkit.errors import OptionError
from visionkit.losses.binary import BinaryFocalLoss
from visionkit.losses.weights import (
    ClassWeights,
    PerClassLoss,
    compute_focal_loss,
    to_probabilities,
    validate_alpha,
    validate_label_smoothing,
)
from visionkit.registry import register


@register("loss", "cross_entropy")
class CrossEntropy(nn.Module):
    """Cross-entropy. `label_smoothing` is the fraction of each target that is spread over all classes."""

    def __init__(self, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.label_smoothing = validate_label_smoothing(label_smoothing)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(logits, targets, label_smoothing=self.label_smoothing)


@register("loss", "class_weighted")
class ClassWeighted(PerClassLoss):
    """Cross-entropy with class weights, either specified or computed from the training split.

    Args:
        weights: `"balanced"` (inverse frequency), its `"square_root"`, one number per class, or a mapping
            from class name, in which omitted classes have weight 1.
        label_smoothing: The fraction of each target that is spread over all classes.
    """

    def __init__(self, weights: ClassWeights = "balanced", label_smoothing: float = 0.0) -> None:
        super().__init__(weights)
        self.label_smoothing = validate_label_smoothing(label_smoothing)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        targets = to_probabilities(targets, logits)
        # Weight each sample by its true class. Weighting the smoothed target instead would let a rare
        # class's large weight bias all other samples towards that class.
        weights = targets @ self._get_weights(logits)
        losses = functional.cross_entropy(
            logits, targets, reduction="none", label_smoothing=self.label_smoothing
        )
        return (weights * losses).sum() / weights.sum().clamp_min(1e-12)


@register("loss", "focal")
class Focal(PerClassLoss):
    """Focal loss, which down-weights easy samples.

    The mean of `-alpha * weight * (1 - p) ** gamma * log(p)`, where `p` is the true class's probability.
    In multi-label classification, labels are independent, and `alpha` and `weights` apply to positives.

    Args:
        gamma: The focusing exponent; 0 is equivalent to cross-entropy.
        alpha: A scalar factor, or one factor per class.
        weights: Class weights, as for `class_weighted`.
    """

    def __init__(
        self, gamma: float = 2.0, alpha: float | Sequence[float] = 1.0, weights: ClassWeights | None = None
    ) -> None:
        super().__init__(weights)
        if gamma < 0:
            raise OptionError(f"`gamma` must be >= 0; got {gamma}.")
        self.gamma = gamma
        self.alpha = nn.Buffer(torch.as_tensor(alpha, dtype=torch.float32))

    def for_several_labels(self) -> BinaryFocalLoss:
        return BinaryFocalLoss(self.gamma, self.alpha, self._weight_spec)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        targets = to_probabilities(targets, logits)
        class_factors = validate_alpha(self.alpha, logits) * self._get_weights(logits) * targets
        return (class_factors * compute_focal_loss(logits.log_softmax(dim=1), self.gamma)).sum(dim=1).mean()
