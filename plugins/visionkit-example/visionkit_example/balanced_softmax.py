"""An example loss that depends on the class counts of the training split."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from visionkit.errors import OptionError


class BalancedSoftmax(nn.Module):
    """Cross-entropy with each logit offset by its log class count, to correct for class imbalance.

    Args:
        strength: The scale of the offsets: 1 targets a uniform class prior; 0 is standard cross-entropy.
    """

    def __init__(self, strength: float = 1.0) -> None:
        super().__init__()
        if strength < 0:
            raise OptionError(f"`strength` must be >= 0; got {strength}.")
        self.strength = strength
        self.offsets = nn.Buffer(torch.zeros(()))

    def prepare(self, classes: Sequence[str], counts: np.ndarray) -> None:
        """Set the offsets from `counts`, of shape (num_classes,). The Engine calls this before training."""
        self.offsets = self.strength * torch.tensor(counts).clamp_min(1).float().log()

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the mean loss for `logits` of shape (num_samples, num_classes).

        `targets` are class indices of shape (num_samples,), or probabilities with the shape of `logits`.
        """
        return functional.cross_entropy(logits + self.offsets, targets)
