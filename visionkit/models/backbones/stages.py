"""Division of a backbone into stages, based on the layer names that timm and torchvision share."""

from collections.abc import Iterator

from torch import nn

_CONTAINER_NAMES = {"features", "stages", "blocks", "layers", "levels", "encoder", "trunk_output", "body"}
_STAGE_END_PREFIXES = ("transition", "head", "classifier", "attn_pool")


def find_stages(backbone: nn.Module) -> list[list[nn.Module]]:
    """Group layers into stages, starting one at each block and at each convolution after max pooling."""
    stages: list[list[nn.Module]] = [[]]
    has_weights = is_after_pooling = False
    for name, module in _iterate_stage_modules(backbone):
        has_child_weights = any(map(_has_weights, module.children()))
        is_block = has_child_weights and not name.startswith(_STAGE_END_PREFIXES)
        if has_weights and (is_block or (is_after_pooling and isinstance(module, nn.Conv2d))):
            stages.append([])
        stages[-1].append(module)
        has_weights = has_weights or _has_weights(module)
        is_after_pooling = isinstance(module, nn.MaxPool2d)
    return stages


def _iterate_stage_modules(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if name in _CONTAINER_NAMES:
            yield from _iterate_stage_modules(child)
        else:
            yield name, child


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
