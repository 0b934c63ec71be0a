"""Binary losses, which treat each label independently. NaN targets are ignored."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from visionkit.errors import OptionError
from visionkit.losses.weights import (
    WEIGHT_EXPONENTS,
    ClassWeights,
    PerClassLoss,
    compute_focal_loss,
    to_probabilities,
    validate_alpha,
    validate_label_smoothing,
)
from visionkit.registry import register
from visionkit.utils.schema import declare_stored_name


def _mask_unknown_targets(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return (batch_size, num_classes) targets with NaN set to 0, and weights to average non-NaN ones."""
    targets = to_probabilities(targets, logits)
    observed_mask = ~targets.isnan()
    return targets.nan_to_num(), observed_mask / observed_mask.sum().clamp_min(1)


class _PositiveWeightedLoss(PerClassLoss):
    def for_several_labels(self) -> Self:
        return self

    def prepare_labels(self, classes: Sequence[str], positives: np.ndarray, negatives: np.ndarray) -> None:
        """Set the weights from (num_classes,) label counts. Multi-label tasks call this, not `prepare`."""
        if isinstance(self._weight_spec, str):
            imbalance_ratios = np.maximum(negatives, 1) / np.maximum(positives, 1)
            self._set_weights(imbalance_ratios ** WEIGHT_EXPONENTS[self._weight_spec])
        elif isinstance(self._weight_spec, Mapping):
            super().prepare(classes, positives)

    def prepare(self, classes: Sequence[str], counts: np.ndarray) -> None:
        self.prepare_labels(classes, counts, counts.sum() - counts)


@register("loss", "binary_cross_entropy")
class BinaryCrossEntropy(_PositiveWeightedLoss):
    """Binary cross-entropy on each label's sigmoid: the default for multi-label classification.

    Args:
        positive_weights: The weight of positives relative to negatives: `"balanced"` (negative count over
            positive count), its `"square_root"`, one number per label, or a mapping from label name.
        label_smoothing: The fraction by which each target is moved towards 0.5.
    """

    def __init__(self, positive_weights: ClassWeights | None = None, label_smoothing: float = 0.0) -> None:
        super().__init__(positive_weights, "positive_weights")
        self.label_smoothing = validate_label_smoothing(label_smoothing)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        targets, mean_weights = _mask_unknown_targets(logits, targets)
        # Use the unsmoothed `targets`, so that a large positive weight does not amplify the smoothing term.
        weights = mean_weights * (1 + (self._get_weights(logits) - 1) * targets)
        smoothed_targets = targets + self.label_smoothing * (0.5 - targets)
        return functional.binary_cross_entropy_with_logits(logits, smoothed_targets, weights, reduction="sum")


@declare_stored_name("BinaryFocal")
class BinaryFocalLoss(_PositiveWeightedLoss):
    """The multi-label form of `focal`. `alpha` and `weights` apply only to positive labels."""

    def __init__(self, gamma: float, alpha: Tensor, weights: ClassWeights | None) -> None:
        super().__init__(weights)
        self.gamma = gamma
        self.alpha = nn.Buffer(alpha)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        targets, mean_weights = _mask_unknown_targets(logits, targets)
        positive_loss = compute_focal_loss(functional.logsigmoid(logits), self.gamma)
        negative_loss = compute_focal_loss(functional.logsigmoid(-logits), self.gamma)
        factors = validate_alpha(self.alpha, logits) * self._get_weights(logits)
        return (mean_weights * (factors * targets * positive_loss + (1 - targets) * negative_loss)).sum()


@register("loss", "asymmetric")
class Asymmetric(nn.Module):
    """Asymmetric loss (Ridnik et al., 2021), for multi-label classification with few positives per image.

    Args:
        gamma_positive: The focusing exponent (focal loss's gamma) for positive labels.
        gamma_negative: The focusing exponent for negative labels.
        margin: Subtracted from the probability of negative labels, so that easy negatives have zero loss.
    """

    def __init__(
        self, gamma_positive: float = 0.0, gamma_negative: float = 4.0, margin: float = 0.05
    ) -> None:
        super().__init__()
        if min(gamma_positive, gamma_negative) < 0 or not 0 <= margin < 1:
            raise OptionError(
                "`gamma_positive` and `gamma_negative` must be >= 0 and `margin` in [0, 1); "
                f"got {gamma_positive}, {gamma_negative} and {margin}."
            )
        self.gamma_positive = gamma_positive
        self.gamma_negative = gamma_negative
        self.margin = margin

    def for_several_labels(self) -> Self:
        return self

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        targets, mean_weights = _mask_unknown_targets(logits, targets)
        log_p_negative = functional.logsigmoid(-logits)
        if self.margin:
            log_p_negative = torch.log(log_p_negative.exp() + self.margin).clamp_max(0)
        positive_loss = targets * compute_focal_loss(functional.logsigmoid(logits), self.gamma_positive)
        negative_loss = (1 - targets) * compute_focal_loss(log_p_negative, self.gamma_negative)
        return (mean_weights * (positive_loss + negative_loss)).sum()
