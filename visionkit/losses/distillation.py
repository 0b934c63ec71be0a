"""Losses for knowledge distillation (Hinton et al., 2015)."""

from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from visionkit.errors import OptionError
from visionkit.losses.objective import compute_loss
from visionkit.losses.weights import to_probabilities
from visionkit.registry import register


@register("loss", "distillation")
class Distillation(nn.Module):
    """Kullback-Leibler divergence from a teacher's probabilities, with both distributions softened.

    Args:
        temperature: The divisor of both models' logits. A higher value gives unlikely classes more weight.
    """

    def __init__(self, temperature: float = 2.0) -> None:
        super().__init__()
        if not temperature > 0:
            raise OptionError(f"`temperature` must be > 0; got {temperature}.")
        self.temperature = temperature

    def for_several_labels(self) -> BinaryDistillation:
        return BinaryDistillation(self.temperature)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        if logits.shape[1] == 1:
            raise OptionError(
                "The loss 'distillation' requires 2 or more classes; got 1 output. Use 'huber'."
            )
        soft_targets = (to_probabilities(targets, logits).log() / self.temperature).softmax(dim=1)
        log_probabilities = (logits / self.temperature).log_softmax(dim=1)
        # The factor keeps the gradient's magnitude independent of `temperature`.
        return self.temperature**2 * functional.kl_div(log_probabilities, soft_targets, reduction="batchmean")


class BinaryDistillation(nn.Module):
    """The multi-label form of `distillation`, in which each label is a distribution over two outcomes."""

    def __init__(self, temperature: float) -> None:
        super().__init__()
        self.two_class_loss = Distillation(temperature)

    def for_several_labels(self) -> Self:
        return self

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        # An unknown target equals the student's own prediction, so it has no loss and no gradient.
        targets = torch.where(targets.isnan(), logits.detach().sigmoid(), targets).flatten()
        logit_pairs = functional.pad(logits.reshape(-1, 1), (0, 1))
        return self.two_class_loss(logit_pairs, torch.stack([targets, 1 - targets], dim=1))


class StudentLoss(nn.Module):
    """The weighted sum of a student's losses on the labels and on its teacher's targets and features.

    In training, the student's outputs are its logits, optionally followed by its pooled features. A learned
    linear layer maps those features to the teacher's. Evaluation computes only `label_loss`.

    Args:
        teacher_targets: The teacher's (num_images, num_classes) outputs, by dataset index.
        features: The teacher's (num_images, num_components) features, by dataset index.
        student_width: The number of the student's features, or 0 to match only `teacher_targets`.
    """

    uses_indices = True

    def __init__(
        self,
        label_loss: Callable[..., Tensor],
        teacher_loss: Callable[..., Tensor],
        teacher_targets: np.ndarray,
        features: np.ndarray,
        student_width: int,
        teacher_weight: float,
        feature_weight: float,
    ) -> None:
        super().__init__()
        self.label_loss = label_loss
        self.teacher_loss = teacher_loss
        self.teacher_targets = nn.Buffer(torch.tensor(teacher_targets, dtype=torch.float32))
        self.features = nn.Buffer(torch.tensor(features, dtype=torch.float32))
        # A zero projection passes no gradient to the student until it has been fitted.
        self.projection = nn.Parameter(torch.zeros(student_width, features.shape[1]))
        self.teacher_weight = teacher_weight
        self.feature_weight = feature_weight

    def for_several_labels(self) -> Self:
        return self

    def forward(self, outputs: Tensor, targets: Tensor, indices: Tensor | None = None) -> Tensor:
        logits, features = outputs.tensor_split([self.teacher_targets.shape[1]], dim=1)
        loss = compute_loss(self.label_loss, logits, targets, indices)
        if indices is None:
            return loss
        teacher_loss = compute_loss(self.teacher_loss, logits, self.teacher_targets[indices], indices)
        loss = (1 - self.teacher_weight) * loss + self.teacher_weight * teacher_loss
        if not features.shape[1]:
            return loss
        # Standardizing over the batch lets the projection converge within the first steps of a short run.
        std = features.detach().std(dim=0, correction=0)
        predictions = (features - features.mean(dim=0)) / (std + std.mean() + 1e-6) @ self.projection
        expected = self.features[indices]
        return loss + self.feature_weight * functional.mse_loss(predictions, expected - expected.mean(dim=0))
