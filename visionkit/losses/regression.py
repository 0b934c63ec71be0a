"""The loss and the training objective of regression."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from visionkit.errors import OptionError
from visionkit.losses import Asymmetric, BinaryCrossEntropy, CrossEntropy
from visionkit.losses.objective import Objective
from visionkit.losses.weights import PerClassLoss
from visionkit.registry import register

# With a single output, these losses are constant or meaningless, and raise no error themselves.
_CLASSIFICATION_LOSSES = (
    CrossEntropy, PerClassLoss, BinaryCrossEntropy, Asymmetric, nn.CrossEntropyLoss, nn.BCEWithLogitsLoss
)  # fmt: skip


@register("loss", "huber")
class Huber(nn.Module):
    """Huber loss, the default for regression: quadratic for errors below `delta`, and linear above it.

    Args:
        delta: In standard deviations of the training labels. The linear part has slope 1.
    """

    def __init__(self, delta: float = 0.5) -> None:
        super().__init__()
        if delta < 0:
            raise OptionError(f"`delta` must be >= 0; got {delta}.")
        self.delta = delta

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        if logits.shape != targets.shape or logits.shape[1] != 1:
            raise OptionError(
                "The loss 'huber' requires the task 'regression' and 1 output; got outputs of shape "
                f"{tuple(logits.shape)} and targets of shape {tuple(targets.shape)}."
            )
        return functional.smooth_l1_loss(logits, targets, beta=self.delta)


class RegressionObjective(Objective):
    """The objective for standardized targets of shape (batch_size, 1)."""

    default_loss = "huber"

    def adapt_loss(self, loss: Any, has_unknown_targets: Callable[[], bool]) -> Any:
        if isinstance(loss, _CLASSIFICATION_LOSSES):
            raise OptionError(f"Regression requires a `loss` such as 'huber'; got {type(loss).__name__}.")
        return loss

    def compute_sample_scores(self, logits: Tensor, targets: Tensor) -> Tensor:
        return (logits - targets).abs()[:, 0]

    def to_history_metric(self, mean_score: float, task: Any) -> float:
        return mean_score * task.scale
