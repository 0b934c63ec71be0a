"""A view of any model as a backbone and a linear output layer, so that the layer can be cross-fitted."""

import copy
import hashlib
import re

import torch
from torch import nn

from visionkit.errors import OptionError
from visionkit.images import Preprocessing
from visionkit.models.classifier import Classifier
from visionkit.models.heads import FeatureStandardizer
from visionkit.models.layers import cast_like_weights, run_dummy_input, use_eval_mode
from visionkit.registry import get_spec, resolve_preprocessing


def create_linear_view(model: nn.Module, preprocessing: Preprocessing) -> Classifier | None:
    """Return a `Classifier` with a linear head that shares the weights of `model` and equals its logits.

    Return None if the logits are not the output of the last `nn.Linear`, or a `Classifier` has hidden layers.
    """
    if isinstance(model, Classifier):
        is_linear = all(isinstance(layer, FeatureStandardizer | nn.Dropout) for layer in model.head[:-1])
        return model if is_linear else None
    layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    if not layers or layers[-1][1].bias is None:
        return None
    name, output_layer = layers[-1]
    shared_tensors = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    backbone = copy.deepcopy(model, shared_tensors)
    backbone.set_submodule(name, nn.Identity())
    view = Classifier(backbone, nn.Sequential(output_layer), stages=[[backbone]], preprocessing=preprocessing)
    view.licences = getattr(model, "licences", {})
    height, width, channels = preprocessing.shape
    noise = torch.randn(2, channels, height, width, generator=torch.Generator().manual_seed(0))
    images = cast_like_weights(noise, model)
    with use_eval_mode(model), use_eval_mode(view):
        expected_logits = model(images)
        try:
            logits = view(images)
        except (
            RuntimeError
        ):  # a later layer rejects the features, or they are not the input of `output_layer`
            return None
    is_equal = logits.shape == expected_logits.shape and torch.allclose(
        logits, expected_logits, atol=1e-4, equal_nan=True
    )
    return view if is_equal else None


def format_module_name(module: nn.Module) -> str:
    """Return the model name under which the search registers a user's `module`."""
    # The digest keeps a run from loading into another architecture of the same class, such as a Sequential.
    architecture = re.sub(r" at 0x\w+", "", repr(module))
    return f"{type(module).__name__}_{hashlib.sha256(architecture.encode()).hexdigest()[:6]}"


def attach_output_layer(module: nn.Module, num_classes: int) -> nn.Module:
    """Return `module` with `num_classes` outputs, by replacing its output layer or else appending one."""
    spec = get_spec(module)
    preprocessing = (spec and spec.preprocessing) or resolve_preprocessing(module, type(module), {})
    try:
        outputs = run_dummy_input(module, preprocessing.channels, preprocessing.size, preprocessing.width)
    except (RuntimeError, AssertionError, TypeError, ValueError) as error:
        raise OptionError(
            f"{type(module).__name__} fails on images of shape {preprocessing.shape}: {str(error)[:200]}. "
            "Set its attribute `preprocessing` to a visionkit.images.Preprocessing."
        ) from error
    if not isinstance(outputs, torch.Tensor) or outputs.ndim != 2:
        raise OptionError(
            f"{type(module).__name__} must return logits or features of shape (batch_size, width); got "
            f"{getattr(outputs, 'shape', type(outputs).__name__)}."
        )
    if outputs.shape[1] != num_classes:
        if view := create_linear_view(module, preprocessing):
            name = next(name for name, layer in module.named_modules() if layer is view.head[-1])
            module.set_submodule(name, nn.Linear(view.feature_width, num_classes))
        else:
            module = nn.Sequential(module, nn.Linear(outputs.shape[1], num_classes))
    vars(module)["preprocessing"] = preprocessing
    return module
