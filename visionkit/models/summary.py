"""A tabular summary of a model's layers, output shapes and parameter counts."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from visionkit import shapes
from visionkit.errors import OptionError
from visionkit.images import Preprocessing
from visionkit.models import layers
from visionkit.models.classifier import Classifier


@dataclass(frozen=True)
class LayerSummary:
    """A layer's summary. `output_shape` omits the batch axis; shared parameters are counted only once."""

    name: str
    type: str
    output_shape: tuple[int, ...]
    parameters: int


@dataclass(frozen=True)
class Summary:
    """A model's layers, in the order in which their forward calls return. `str` formats them as a table.

    Attributes:
        receptive_field: The receptive field of the last feature map in pixels, or None if the model is not
            purely sequential.
    """

    input_shape: tuple[int, int, int]
    rows: tuple[LayerSummary, ...]
    parameters: int
    trainable: int
    receptive_field: int | None

    def __str__(self) -> str:
        table = [("Layer", "Type", "Output", "Parameters")]
        table.append(("input", "", _format_shape(self.input_shape), ""))
        for row in self.rows:
            table.append((row.name, row.type, _format_shape(row.output_shape), f"{row.parameters:,}"))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join([*map(str.ljust, line[:-1], widths[:-1], strict=True), line[-1].rjust(widths[-1])])
            for line in table
        ]
        lines += ["", f"Parameters: {self.parameters:,} ({self.trainable:,} trainable)"]
        if self.receptive_field is not None:
            lines.append(f"Receptive field: {self.receptive_field} px")
        return "\n".join(line.rstrip() for line in lines)


def summarize(model: nn.Module, preprocessing: Preprocessing) -> Summary:
    """Run `model` on a zero input, and return each layer's output shape and parameter count."""
    names = {module: name or "model" for name, module in model.named_modules()}
    counted_parameters: set[Tensor] = set()
    rows: list[LayerSummary] = []
    input_shape = (preprocessing.channels, preprocessing.size, preprocessing.size)

    def record_layer(module: nn.Module, inputs: Any, output: Any) -> None:
        # Exclude `counted_parameters`, so that each parameter is counted in exactly one row.
        new_parameters = set(module.parameters()) - counted_parameters
        counted_parameters.update(new_parameters)
        is_leaf = next(module.children(), None) is None and not isinstance(module, nn.Identity)
        if new_parameters or is_leaf:
            output_shape = tuple(output.shape[1:]) if isinstance(output, Tensor) else ()
            parameter_count = sum(weight.numel() for weight in new_parameters)
            rows.append(LayerSummary(names[module], type(module).__name__, output_shape, parameter_count))

    try:
        with layers.attach_forward_hooks(model, record_layer):
            layers.run_dummy_input(model, preprocessing.channels, preprocessing.size)
    except (AssertionError, RuntimeError) as error:
        raise OptionError(
            f"The model rejects an input of shape {input_shape}: {error}. Change `size` or `channels`."
        ) from error
    total_count = sum(weight.numel() for weight in model.parameters())
    trainable_count = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    return Summary(input_shape, tuple(rows), total_count, trainable_count, _compute_receptive_field(model))


def _compute_receptive_field(model: nn.Module) -> int | None:
    windows: list[shapes.Window] = []
    for layer in layers.flatten_sequential(model.backbone if isinstance(model, Classifier) else model):
        if isinstance(layer, nn.Flatten | nn.AdaptiveAvgPool2d | nn.AdaptiveMaxPool2d):
            break
        layer_windows = layers.list_sliding_windows(layer)
        if not (layer_windows or _is_pointwise(layer)):
            return None
        windows += layer_windows
    return shapes.receptive_field(windows) if windows else None


def _is_pointwise(layer: nn.Module) -> bool:
    pointwise_modules = (nn.ReLU.__module__, nn.Dropout.__module__)
    return isinstance(layer, nn.BatchNorm2d | nn.Identity) or type(layer).__module__ in pointwise_modules


def _format_shape(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))
