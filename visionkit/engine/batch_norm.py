"""Management of the running statistics of batch normalization."""

import contextlib
import sys
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from visionkit.models.layers import use_eval_mode


def estimate_running_statistics(network: nn.Module, batches: Iterable[Tensor]) -> None:
    """Replace the running statistics of each norm layer in training mode with their mean over `batches`.

    The statistics accumulated in training reflect outdated weights, which can reduce accuracy by tens of
    percentage points in a short run. Dropout is disabled during the estimate, as in inference.

    Args:
        network: The network, with each layer in the mode that it uses during training.
        batches: Inputs of shape (batch_size, ...). Not iterated if no layer tracks statistics.
    """
    norm_layers = [
        layer
        for layer in network.modules()
        if isinstance(layer, _NormBase) and layer.training and layer.track_running_stats
        if layer.momentum != 0
    ]
    if not norm_layers:
        return
    with use_eval_mode(network), contextlib.ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # a compiled network would recompile for each `momentum`
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for layer in norm_layers:
            stack.callback(setattr, layer, "momentum", layer.momentum)
            if (step_count := layer.num_batches_tracked) is not None:
                stack.callback(step_count.copy_, step_count.clone())
            layer.training = True
        sample_count = 0
        for inputs in batches:
            if len(inputs) == 1:  # as in training, a batch of size 1 does not update the statistics
                continue
            sample_count += len(inputs)
            for layer in norm_layers:
                layer.momentum = len(inputs) / sample_count
            network(inputs)


@contextlib.contextmanager
def use_running_statistics(network: nn.Module) -> Iterator[None]:
    """Normalize with the running statistics, because a single-image batch has no batch statistics."""
    norm_layers = [layer for layer in network.modules() if isinstance(layer, _BatchNorm) and layer.training]
    for layer in norm_layers:
        layer.training = False
    try:
        yield
    finally:
        for layer in norm_layers:
            layer.training = True
