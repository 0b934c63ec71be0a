"""Class weights, target conversion and validation shared by the losses."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from visionkit.errors import OptionError, format_suggestion

ClassWeights = Literal["balanced", "square_root"] | Mapping[str, float] | Sequence[float]
WEIGHT_EXPONENTS = {"balanced": 1.0, "square_root": 0.5}


class PerClassLoss(nn.Module):
    """A loss with a weight for each class, which may depend on the training data."""

    weights: Tensor | None

    def __init__(self, weights: ClassWeights | None, option_name: str = "weights") -> None:
        super().__init__()
        self._option_name = option_name
        if isinstance(weights, str) and weights not in WEIGHT_EXPONENTS:
            raise OptionError(
                f"`{option_name}` must be 'balanced', 'square_root', a list or a mapping; got {weights!r}."
            )
        self._weight_spec = weights
        self.register_buffer("weights", None)
        if weights is not None and not isinstance(weights, str | Mapping):
            self._set_weights(weights)

    def prepare(self, classes: Sequence[str], counts: np.ndarray) -> None:
        """Set the weights from the training class `counts`, of shape (num_classes,). The Engine calls it."""
        if isinstance(self._weight_spec, str):
            inverse_frequencies = counts.sum() / (len(counts) * np.maximum(counts, 1))
            self._set_weights(inverse_frequencies ** WEIGHT_EXPONENTS[self._weight_spec])
        elif isinstance(self._weight_spec, Mapping):
            for name in self._weight_spec:
                if name not in classes:
                    hint = format_suggestion(name, classes)
                    raise OptionError(f"`{self._option_name}` contains the unknown class {name!r}.{hint}")
            self._set_weights([self._weight_spec.get(name, 1.0) for name in classes])

    def _set_weights(self, weights: Sequence[float] | np.ndarray) -> None:
        self.weights = torch.as_tensor(weights, dtype=torch.float32)
        if not (self.weights.isfinite().all() and (self.weights >= 0).all() and self.weights.any()):
            raise OptionError(
                f"`{self._option_name}` must be >= 0 and not all 0; got {self.weights.tolist()}."
            )

    def _get_weights(self, logits: Tensor) -> Tensor:
        if self.weights is None:
            if self._weight_spec is None or isinstance(self._weight_spec, str):  # `prepare` was not called
                return logits.new_ones(logits.shape[1])
            raise OptionError(
                f"`{self._option_name}` keyed by class name require calling loss.prepare(classes, counts); "
                f"got {self._weight_spec}."
            )
        if len(self.weights) != logits.shape[1]:
            raise OptionError(
                f"`{self._option_name}` must have {logits.shape[1]} class weights; got {len(self.weights)}."
            )
        return self.weights.to(logits)


def compute_focal_loss(log_p: Tensor, gamma: float) -> Tensor:
    # The clamp keeps the gradient finite at p = 1 when `gamma` < 1.
    return -((-log_p.expm1()).clamp_min(1e-12) ** gamma) * log_p


def validate_alpha(alpha: Tensor, logits: Tensor) -> Tensor:
    if alpha.numel() not in (1, logits.shape[1]):
        raise OptionError(f"`alpha` must have 1 or {logits.shape[1]} values; got {alpha.numel()}.")
    return alpha.to(logits)


def to_probabilities(targets: Tensor, logits: Tensor) -> Tensor:
    return (targets if targets.ndim == 2 else functional.one_hot(targets, logits.shape[1])).to(logits.dtype)


def validate_label_smoothing(smoothing: float) -> float:
    if not 0 <= smoothing < 1:
        raise OptionError(f"`label_smoothing` must be in [0, 1); got {smoothing}.")
    return smoothing
