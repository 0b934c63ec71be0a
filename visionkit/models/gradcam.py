"""Grad-CAM heatmaps, which show the image regions that contribute to a class logit."""

import math
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from visionkit.errors import ModelError, OptionError
from visionkit.models.layers import attach_forward_hooks, cast_like_weights, use_eval_mode
from visionkit.models.runtime.batching import compute_inference_batch_size
from visionkit.models.runtime.micro_batching import MicroBatcher

_MAX_BATCH_SIZE = 16
# The number of final spatial layers that `_find_target_layer` checks for a nonzero gradient.
_MAX_CANDIDATE_LAYERS = 8


@dataclass(frozen=True)
class _TargetLayer:
    """The Grad-CAM target layer, and the 1-based number of its call within a forward pass."""

    layer: nn.Module
    call_number: int


@dataclass(frozen=True)
class _SpatialLayout:
    """The image geometry used to detect activations that have spatial dimensions."""

    aspect_ratio: float
    prefix_token_count: int

    def to_feature_maps(self, layer: nn.Module, output: Any) -> Tensor | None:
        """Return `output` as (batch_size, channels, height, width), or None if it is not spatial."""
        if not isinstance(output, Tensor) or isinstance(layer, nn.Dropout | nn.Softmax):
            return None  # these layers also output attention matrices, which resemble feature maps
        if output.ndim == 3 and "Norm" in type(layer).__name__:
            patch_count = output.shape[1] - self.prefix_token_count
            height = round(math.sqrt(max(patch_count, 0) * self.aspect_ratio))
            if height < 2 or patch_count % height:
                return None
            return output[:, self.prefix_token_count :].unflatten(1, (height, -1)).permute(0, 3, 1, 2)
        if output.ndim != 4:
            return None
        nchw_error = self._compute_aspect_error(*output.shape[2:])
        nhwc_error = self._compute_aspect_error(*output.shape[1:3])
        if isinstance(layer, nn.Conv2d) or nchw_error <= min(nhwc_error, 0.5):
            return output if math.prod(output.shape[2:]) > 1 else None
        return output.permute(0, 3, 1, 2) if nhwc_error <= 0.5 and math.prod(output.shape[1:3]) > 1 else None

    def _compute_aspect_error(self, height: int, width: int) -> float:
        return abs(math.log(height / width / self.aspect_ratio))


def grad_cam(
    model: nn.Module, inputs: Tensor, classes: Tensor | None = None, *, rivals: bool = True
) -> NDArray[np.float32]:
    """Compute Grad-CAM heatmaps for a class at the last layer that has spatial dimensions.

    The model may be frozen, and is not modified.

    Args:
        model: Any module that returns logits of shape (batch_size, num_classes).
        inputs: Normalized images of shape (batch_size, channels, height, width).
        classes: The target class index of each image, shape (batch_size,). Defaults to the predicted class.
        rivals: Whether the classes are mutually exclusive. Pass False for multi-label classification.

    Returns:
        Shape (batch_size, height, width). Each heatmap has a maximum of 1, or is all 0 if no region
        contributes positively to the class.

    Raises:
        ModelError: The model has neither feature maps nor patch tokens.
    """
    if inputs.ndim != 4 or (classes is not None and classes.shape != inputs.shape[:1]):
        raise OptionError(
            "`inputs` must have shape (batch_size, channels, height, width) and `classes` (batch_size,); "
            f"got {tuple(inputs.shape)} and {None if classes is None else tuple(classes.shape)}."
        )
    image_count, _, height, width = inputs.shape
    heatmaps = np.zeros((image_count, height, width), np.float32)
    if image_count == 0:
        return heatmaps
    layout = _SpatialLayout(height / width, _count_prefix_tokens(model))
    with torch.inference_mode(False), use_eval_mode(model):
        # Inference-mode tensors cannot be used by autograd, but their clones can.
        inputs = cast_like_weights(inputs.detach(), model).clone()
        # A model with `compute_patch_attribution` needs no `target_layer`.
        attribute_patches: Any = getattr(model, "compute_patch_attribution", None)
        target_layer = None if attribute_patches else _find_target_layer(model, inputs[:1], layout)

        def compute_heatmaps(indices: Tensor) -> None:
            batch = slice(int(indices[0]), int(indices[-1]) + 1)
            class_indices = None if classes is None else classes[batch].to(inputs.device, torch.long).clone()
            attribution = (
                _compute_activation_maps(model, inputs[batch], class_indices, target_layer, layout, rivals)
                if target_layer
                else attribute_patches(inputs[batch], class_indices, rivals)
            )
            cams = functional.interpolate(attribution, (height, width), mode="bilinear")[:, 0]
            heatmaps[batch] = (cams / cams.amax((1, 2), keepdim=True).clamp_min(1e-30)).cpu().numpy()

        max_batch_size = min(_MAX_BATCH_SIZE, compute_inference_batch_size(max(height, width), inputs.device))
        MicroBatcher(max_batch_size).map_batch(compute_heatmaps, torch.arange(image_count))
    return heatmaps


def sum_class_logits(logits: Tensor, classes: Tensor | None, is_multiclass: bool) -> Tensor:
    """Return the sum of the (batch_size, num_classes) `logits` at `classes`, or at the predicted classes."""
    class_indices = logits.argmax(1) if classes is None else classes
    if class_indices.min() < 0 or class_indices.max() >= logits.shape[1]:
        raise OptionError(f"`classes` must be in [0, {logits.shape[1]}); got {class_indices.tolist()}.")
    if is_multiclass and logits.shape[1] > 1:  # center `logits`, because softmax is shift-invariant
        logits = logits - logits.mean(1, keepdim=True)
    return logits.gather(1, class_indices[:, None]).sum()


def _count_prefix_tokens(model: nn.Module) -> int:
    for layer in model.modules():
        if hasattr(layer, "num_prefix_tokens"):
            return int(vars(layer)["num_prefix_tokens"])
    return int(any(hasattr(layer, "class_token") or hasattr(layer, "cls_token") for layer in model.modules()))


def _find_target_layer(model: nn.Module, image: Tensor, layout: _SpatialLayout) -> _TargetLayer:
    """Return the last spatial layer that the logits of `image` (1, channels, height, width) depend on.

    In a transformer, the patch tokens may have no effect on the logits after the last attention layer.
    """
    candidates: deque[tuple[_TargetLayer, Tensor]] = deque(maxlen=_MAX_CANDIDATE_LAYERS)
    call_counts: Counter[nn.Module] = Counter()

    def record_candidate(layer: nn.Module, inputs: Any, output: Any) -> None:
        call_counts[layer] += 1
        if layout.to_feature_maps(layer, output) is not None and output.requires_grad:
            candidates.append((_TargetLayer(layer, call_counts[layer]), output))

    with torch.enable_grad(), attach_forward_hooks(model, record_candidate):
        logits = model(image.clone().requires_grad_().clone())
        if not candidates or not logits.requires_grad:
            raise ModelError(
                f"Grad-CAM requires a convolution or patch tokens in `model`; got {type(model).__name__}."
            )
        gradients = torch.autograd.grad(logits.max(), [output for _, output in candidates], allow_unused=True)
    for (target, _), gradient in zip(reversed(candidates), reversed(gradients), strict=True):
        gradient_maps = layout.to_feature_maps(target.layer, gradient)
        if gradient_maps is not None and gradient_maps.any():
            return target
    return candidates[-1][0]


def _compute_activation_maps(
    model: nn.Module,
    images: Tensor,
    classes: Tensor | None,
    target: _TargetLayer,
    layout: _SpatialLayout,
    is_multiclass: bool,
) -> Tensor:
    """Return positive attributions (batch_size, 1, map_height, map_width). Autograd starts at `target`.

    `images` has shape (batch_size, channels, height, width), and `classes` (batch_size,).
    """
    outputs: list[Tensor] = []

    def start_graph(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor | None:
        outputs.append(output.detach())
        if len(outputs) != target.call_number:
            return None
        torch.set_grad_enabled(True)
        return outputs[-1].requires_grad_().clone()  # cloned because the next layer may be in-place

    with torch.no_grad(), target.layer.register_forward_hook(start_graph):
        target_sum = sum_class_logits(model(images).float(), classes, is_multiclass)
        activation = outputs[target.call_number - 1]
        (gradient,) = torch.autograd.grad(target_sum, activation, materialize_grads=True)
    # `gradient * activation` equals standard Grad-CAM if average pooling follows `target`. If flattening or
    # attention follows, standard Grad-CAM's gradient averaging would discard the spatial information.
    contributions = layout.to_feature_maps(target.layer, gradient.float() * activation.float())
    assert contributions is not None
    return contributions.sum(1, keepdim=True).relu()
