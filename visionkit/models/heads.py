"""Classification heads, which map backbone features to logits."""

from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from visionkit.errors import OptionError

HeadKind = Literal["linear", "mlp", "separable", "standardized"]
HiddenWidths = int | list[int] | None


class FeatureStandardizer(nn.Module):
    """A fixed standardization of features (batch_size, num_features), initialized to the identity."""

    mean: Tensor
    std: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.std


@dataclass(frozen=True)
class HeadConfig:
    """The head options, validated before the model is built or weights are downloaded.

    Attributes:
        hidden: The hidden layer widths, or None for `default_hidden`.
        dropout: The dropout probability before the output layer.
        negative_slope: The slope of the leaky ReLU activation; 0 selects ReLU.
    """

    num_classes: int
    kind: HeadKind = "linear"
    hidden: HiddenWidths = None
    dropout: float = 0.0
    default_hidden: tuple[int, ...] = (256,)
    negative_slope: float = 0.0

    def __post_init__(self) -> None:
        if self.kind not in get_args(HeadKind):
            raise OptionError(f"`head` must be one of {', '.join(get_args(HeadKind))}; got {self.kind!r}.")
        if self.hidden is not None and self.kind not in ("mlp", "separable"):
            raise OptionError(
                f"The {self.kind} head has no hidden layer; got `hidden`={self.hidden}. "
                'Use head="mlp", or omit `hidden`.'
            )
        require_positive_integers(num_classes=[self.num_classes], hidden=self.hidden_widths)
        if not 0 <= self.dropout < 1:
            raise OptionError(f"`dropout` must be >= 0 and < 1; got {self.dropout}.")

    @property
    def hidden_widths(self) -> list[int]:
        if self.hidden is None:
            return list(self.default_hidden) if self.kind in ("mlp", "separable") else []
        return [self.hidden] if isinstance(self.hidden, int) else list(self.hidden)

    def build_layers(self, width: int) -> nn.Sequential:
        """Build the head for input features of shape (batch_size, width)."""
        layers: list[nn.Module] = [FeatureStandardizer(width)] if self.kind == "standardized" else []
        for next_width in self.hidden_widths:
            activation = nn.LeakyReLU(self.negative_slope) if self.negative_slope else nn.ReLU()
            layers += [nn.Linear(width, next_width), activation]
            width = next_width
        if self.dropout:
            layers.append(nn.Dropout(self.dropout))
        return nn.Sequential(*layers, nn.Linear(width, self.num_classes))


def create_separable_convolution(channels: int) -> nn.Sequential:
    """Create a depthwise 3x3 and a pointwise convolution that preserve the feature map shape."""
    return nn.Sequential(
        nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False),
        nn.Conv2d(channels, channels, 1, bias=False),
        nn.BatchNorm2d(channels),
        nn.ReLU(),
    )


def require_positive_integers(**options: list[int]) -> None:
    """Raise `OptionError` unless all values of each option are integers >= 1."""
    for name, values in options.items():
        for value in values:
            if not hasattr(value, "__index__") or value < 1:
                raise OptionError(f"`{name}` must be an integer >= 1; got {value!r}.")
