"""Tracking of the layers that stay in eval mode during training."""

from collections.abc import Iterator

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from visionkit.models import Classifier


class FrozenLayerTracker:
    """A tracker of frozen norm layers, and of layers that the user set to `eval()` in a training-mode model.

    The user's eval-mode layers are recorded because the Engine sets the model to eval mode after each call.
    """

    def __init__(self) -> None:
        self._was_trainable: dict[nn.Module, bool] = {}

    def record_eval_layers(self, model: nn.Module) -> None:
        # A Classifier manages the eval mode of its `frozen_stages`, which must end when they are unfrozen.
        if model.training and not (isinstance(model, Classifier) and model.frozen_stages):
            self._was_trainable = {layer: _is_trainable(layer) for layer in _find_eval_layers(model)}

    def list_eval_layers(self, model: nn.Module) -> list[nn.Module]:
        norm_layers = (layer for layer in model.modules() if isinstance(layer, _NormBase) and layer.affine)
        recorded_layers = (
            layer
            for layer, was_trainable in self._was_trainable.items()
            if was_trainable or not _is_trainable(layer)
        )
        return [*(layer for layer in norm_layers if not _is_trainable(layer)), *recorded_layers]


def _find_eval_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield eval-mode norm or frozen layers. Trainable blocks may be in eval mode by a library's default."""
    for child in module.children():
        if child.training:
            yield from _find_eval_layers(child)
        elif isinstance(child, _NormBase) or not _is_trainable(child):
            yield child


def _is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
