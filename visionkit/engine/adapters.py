"""Conversion of registered names and third-party objects to Engine components."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from visionkit.augmentations import Augmentation
from visionkit.engine.callbacks.base import Callback
from visionkit.engine.callbacks.torch_scheduler import TorchScheduler, is_scheduler
from visionkit.engine.transforms import TorchvisionTransforms, is_transform
from visionkit.errors import OptionError
from visionkit.registry import build, get_registry

LossFunction = Callable[[Tensor, Tensor], Tensor]
OptimizerLike = Optimizer | str | Callable[..., Optimizer] | None


def resolve_loss(loss: LossFunction | str) -> LossFunction:
    if isinstance(loss, str):
        return build("loss", loss)
    if isinstance(loss, type) or not callable(loss):
        raise OptionError(f"`loss` must be a registered name or an instance such as Focal(); got {loss!r}.")
    return loss


def resolve_callbacks(callbacks: Any) -> list[Callback]:
    return [*map(_resolve_callback, _to_iterable(callbacks))]


def _resolve_callback(callback: Any) -> Callback:
    if isinstance(callback, str):
        return build("callback", callback)
    if is_scheduler(callback):
        return TorchScheduler(callback)
    if isinstance(callback, Mapping) and "scheduler" in callback:
        if unknown_keys := callback.keys() - {"scheduler", "interval", "monitor"}:
            raise OptionError(f"Unknown scheduler key {min(unknown_keys)!r}; use `interval` or `monitor`.")
        return TorchScheduler(**callback)
    if not isinstance(callback, Callback):
        raise OptionError(
            "`callbacks` must contain visionkit.engine.Callback instances, registered names or schedulers; "
            f"got {callback!r}. Wrap a scheduler factory in TorchScheduler."
        )
    return callback


def resolve_augmentations(augmentations: Any) -> list[Augmentation]:
    """Resolve `augmentations`, grouping adjacent torchvision transforms because they may pass tensors."""
    instances: list[Augmentation] = []
    for is_torchvision, group in itertools.groupby(_to_iterable(augmentations), is_transform):
        items = [*group]
        instances += [TorchvisionTransforms(items)] if is_torchvision else map(_resolve_augmentation, items)
    return instances


def _resolve_augmentation(augmentation: Any) -> Augmentation:
    if isinstance(augmentation, str):
        return build("augmentation", augmentation)
    if not isinstance(augmentation, Augmentation):
        raise OptionError(
            "`augmentations` must contain ImageAugmentation or BatchAugmentation instances, registered names "
            f"or torchvision transforms; got {augmentation!r}. Wrap a function in torchvision's Lambda. For "
            "albumentations, use build('augmentation', 'albumentations/NAME')."
        )
    return augmentation


def _to_iterable(value: Any) -> Iterable[Any]:
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping | nn.Module):
        return value
    return [] if value is None else [value]


def resolve_optimizer(optimizer: OptimizerLike, lr: float | None, callbacks: list[Callback]) -> OptimizerLike:
    """Validate `optimizer` and `lr`. Return `optimizer` or, if None, that of a scheduler in `callbacks`."""
    for callback in callbacks:
        if isinstance(callback, TorchScheduler) and callback.optimizer is not None:
            optimizer = optimizer or callback.optimizer
            if optimizer is not callback.optimizer:
                raise OptionError(
                    f"The scheduler {type(callback.scheduler).__name__} in `callbacks` is bound to an "
                    "optimizer other than the Engine's `optimizer`, so it has no effect. Pass its optimizer "
                    "as optimizer=, or use TorchScheduler(lambda optimizer: ...)."
                )
    if isinstance(optimizer, str):
        get_registry("optimizer").get_factory(optimizer)
    elif not (optimizer is None or isinstance(optimizer, Optimizer) or callable(optimizer)):
        raise OptionError(f"`optimizer` must be a registered name, instance or class; got {optimizer!r}.")
    if lr is not None and isinstance(optimizer, Optimizer):
        raise OptionError(
            f"`lr` ({lr}) cannot be combined with an optimizer instance, which has its own learning rate. "
            "Omit `lr`, or pass a name: optimizer='sgd', lr=0.01."
        )
    if lr is not None and not (isinstance(lr, int | float) and 0 < lr < float("inf")):
        raise OptionError(f"`lr` must be a finite number > 0; got {lr!r}.")
    return optimizer
