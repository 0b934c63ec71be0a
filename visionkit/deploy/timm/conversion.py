"""Conversion of a run's network and preprocessing to their equivalents in timm."""

from typing import Any

import timm
import torch
from timm.models import get_model_args
from torch import Tensor, nn

from visionkit.errors import ModelError
from visionkit.images.windows import FIRST_PAGE_SCALING
from visionkit.model_card import ModelCard
from visionkit.models import Classifier
from visionkit.models.backbones.timm_source import restore_timm_keys
from visionkit.models.heads import FeatureStandardizer
from visionkit.models.runtime.inference import copy_without_training_layers
from visionkit.tasks import ClassificationTask

_ONNX_HINT = "Export it to an .onnx file, which has no such limit."
_DISTILL_HINT = (
    "Train a timm model to imitate it with `visionkit distill RUN --model mobilenet_v3 --out STUDENT`, and "
    "export that run. If this run is a student, RUN is its teacher. Or export this one to an .onnx file."
)


def convert_preprocessing(model_card: ModelCard) -> dict[str, Any]:
    """Return the arguments for which `timm.data.create_transform` equals the run's preprocessing."""
    if (preprocessing := model_card.preprocessing) is None:
        raise _create_error("it was trained on tensors, so its preprocessing is unknown", _ONNX_HINT)
    height, width, channels = preprocessing.shape
    unsupported_steps = {
        "clahe": preprocessing.clahe,
        "mask_blend": preprocessing.mask_blend,
        "scaling of high-bit-depth images": preprocessing.window not in ("auto", FIRST_PAGE_SCALING),
        f"{channels} channels": channels not in (1, 3),
        "crop_from with a non-square input": preprocessing.crop_from and height != width,
    }
    if steps := [step for step, is_used in unsupported_steps.items() if is_used]:
        raise _create_error(f"its preprocessing has {' and '.join(steps)}", _ONNX_HINT)
    mean, std = ([round(float(value), 7) for value in values] for values in preprocessing.statistics())
    config = {"input_size": (channels, height, width), "interpolation": "bilinear", "mean": mean, "std": std}
    if preprocessing.crop_from is None:
        return config | {"crop_mode": "squash", "crop_pct": 1.0}
    # timm resizes to floor(size / crop_pct), which a rounding error could otherwise reduce by one.
    return config | {"crop_mode": "center", "crop_pct": min(1.0, height / (preprocessing.crop_from + 1e-3))}


@torch.no_grad()
def convert_model(module: nn.Module, model_card: ModelCard) -> nn.Module:
    """Return a timm model whose logits are the calibrated logits of `module`."""
    if not isinstance(model_card.task, ClassificationTask):
        raise _create_error(f"its task, {model_card.task.name}, has no class probabilities", _ONNX_HINT)
    if model_card.mirror_average:
        raise _create_error("it averages each image with its horizontal flip (mirror_average)")
    source: Any = copy_without_training_layers(module)
    if isinstance(source, Classifier) and source.timm_arguments:
        network = _create_network(source.timm_arguments, model_card)
        state_dict = restore_timm_keys(source.backbone.state_dict())
        weight, bias = _merge_head_layers(source.head)
        for name, layer in _find_output_layers(network).items():
            if layer.weight.numel() != weight.numel():
                raise _create_error(f"its head has {weight.shape[1]} inputs, unlike timm's layer `{name}`")
            state_dict |= {f"{name}.weight": weight.view_as(layer.weight), f"{name}.bias": bias}
        for name, norm in network.named_modules():  # a batch norm in the classifier becomes the identity
            if isinstance(norm, nn.BatchNorm1d) and f"{name}.weight" not in state_dict:
                norm.get_buffer("running_var").fill_(1 - norm.eps)
                state_dict |= norm.state_dict(prefix=f"{name}.")
    elif type(source).__module__.startswith("timm.") and hasattr(source, "pretrained_cfg"):
        arguments = {"model_name": source.pretrained_cfg["architecture"], **get_model_args(source)}
        network = _create_network(arguments, model_card)
        state_dict = source.state_dict()
    else:
        name = model_card.architecture.name if model_card.architecture else type(module).__name__
        raise _create_error(f"its model, {name}, is not a timm architecture with a linear head")
    try:
        network.load_state_dict(state_dict)
    except RuntimeError as error:
        detail = str(error).partition("\n")[2].strip()[:120]
        raise _create_error(f"its layers were pruned or differ from timm's ({detail}...)") from error
    scale, shift = map(torch.tensor, model_card.task.get_logit_transform(model_card.calibration))
    for layer in _find_output_layers(network).values():
        layer.weight.view(len(layer.weight), -1).mul_(scale.reshape(-1, 1))
        layer.bias.mul_(scale).add_(shift)
    return network.eval()


def _create_network(arguments: dict[str, Any], model_card: ModelCard) -> nn.Module:
    arguments = {**arguments, "num_classes": len(model_card.classes)}
    with torch.random.fork_rng(devices=[]):
        return timm.create_model(**arguments)


def _find_output_layers(network: Any) -> dict[str, Any]:
    """Return the layers that compute logits, by name. A distilled DeiT or LeViT averages two of them."""
    heads = network.get_classifier()
    layers = [[*head.modules()][-1] for head in (heads if isinstance(heads, tuple) else [heads])]
    if not all(isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None for layer in layers):
        raise _create_error(f"the classifier of timm's {type(network).__name__} is not an affine layer")
    return {name: layer for name, layer in network.named_modules() if layer in layers}


def _merge_head_layers(head: nn.Sequential) -> tuple[Tensor, Tensor]:
    """Return the weight (num_classes, num_features) and bias (num_classes,) of `head` in eval mode."""
    match [layer for layer in head if not isinstance(layer, nn.Dropout)]:
        case [nn.Linear() as layer]:
            return layer.weight, layer.bias
        case [FeatureStandardizer() as standardizer, nn.Linear() as layer]:
            weight = layer.weight / standardizer.std
            return weight, layer.bias - weight @ standardizer.mean
    raise _create_error("its head has hidden layers")


def _create_error(reason: str, hint: str = _DISTILL_HINT) -> ModelError:
    return ModelError(f"timm cannot express this run: {reason}. {hint}")
