"""Conformance checks for models."""

import json
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from visionkit.images import Preprocessing
from visionkit.models import Classifier, for_inference
from visionkit.models.serialization import copy_weights
from visionkit.registry import get_spec, resolve_preprocessing
from visionkit.testing.contract import (
    ComponentUnderTest,
    assert_tensors_close,
    describe_value,
    require_condition,
    use_fixed_seed,
)

_BATCH_SIZE = 4


@use_fixed_seed()
def check_model(model: Any, /, **options: Any) -> None:
    """Check that a model can be trained, saved, reloaded and used for inference.

    The factory is tested with two values of `num_classes`, on color and grayscale images. Nothing is
    downloaded: `pretrained` defaults to false.

    Args:
        model: A registered name, a factory or a module.
        **options: The factory's options. A small `image_size` speeds up the check.
    """
    subject = ComponentUnderTest("model", model, options)
    if subject.has_option("pretrained"):
        subject.options.setdefault("pretrained", False)
    shape_options: dict[str, Any] = {}
    if subject.factory is not None:
        with subject.check_clause("accept the options `num_classes` and `in_channels`"):
            for option in ("num_classes", "in_channels"):
                require_condition(subject.has_option(option), f"Its signature has no `{option}`.")
        shape_options = {option: options.get(option, 3) for option in ("num_classes", "in_channels")}
    network, images = _check_logits(subject, shape_options)
    _check_training(subject, network, images)
    _check_prediction(subject, network, images, shape_options)
    if isinstance(network, Classifier):
        _check_classifier(subject, network, images)
    if shape_options:
        _check_logits(subject, {"num_classes": 5, "in_channels": 1} | options)


def _check_logits(subject: ComponentUnderTest, options: dict[str, Any]) -> tuple[nn.Module, Tensor]:
    network = subject.create_typed_instance(nn.Module, "a torch.nn.Module", **options).cpu().eval()
    height, width, channels = _get_preprocessing(subject, network, options).shape
    with subject.check_clause("have a preprocessing with `in_channels` channels"):
        expected_channels = options.get("in_channels", channels)
        require_condition(
            channels == expected_channels, f"Got {channels} for in_channels={expected_channels}."
        )
    images = torch.randn(_BATCH_SIZE, channels, height, width)
    num_classes = options.get("num_classes", "num_classes")
    clause = f"map (batch_size, {channels}, {height}, {width}) images to (batch_size, {num_classes}) logits"
    with subject.check_clause(clause), torch.no_grad():
        for batch_size in (1, _BATCH_SIZE):
            logits = network(images[:batch_size])
            is_valid = isinstance(logits, Tensor) and logits.ndim == 2 and len(logits) == batch_size
            is_valid = is_valid and ("num_classes" not in options or logits.shape[1] == num_classes)
            require_condition(is_valid, f"Got {describe_value(logits)} for batch_size={batch_size}.")
            require_condition(logits.isfinite().all(), "Some logits are NaN or infinite.")
    with subject.check_clause("return logits, not probabilities"):
        is_softmax = torch.allclose(logits.sum(1), torch.ones(_BATCH_SIZE), atol=1e-4) and (logits >= 0).all()
        require_condition(not is_softmax, "Remove the softmax: the loss applies it.")
    return network, images


def _get_preprocessing(
    subject: ComponentUnderTest, network: nn.Module, options: dict[str, Any]
) -> Preprocessing:
    if (spec := get_spec(network)) is not None and spec.preprocessing is not None:
        return spec.preprocessing
    return resolve_preprocessing(network, subject.factory or (lambda: network), subject.options | options)


def _check_training(subject: ComponentUnderTest, network: nn.Module, images: Tensor) -> None:
    with subject.check_clause("return logits in training mode that backpropagate to its parameters"):
        logits = network.train()(images)
        require_condition(isinstance(logits, Tensor), f"Got {describe_value(logits)}.")
        functional.cross_entropy(logits, torch.arange(_BATCH_SIZE) % logits.shape[1]).backward()
        gradients = [parameter.grad for parameter in network.parameters() if parameter.grad is not None]
        require_condition(any(gradient.any() for gradient in gradients), "No parameter received a gradient.")
        is_finite = all(gradient.isfinite().all() for gradient in gradients)
        require_condition(is_finite, "Some gradients are NaN or infinite.")
    network.zero_grad()


@torch.no_grad()
def _check_prediction(
    subject: ComponentUnderTest, network: nn.Module, images: Tensor, options: dict[str, Any]
) -> None:
    logits = network.eval()(images)
    with subject.check_clause("be deterministic in eval mode"):
        assert_tensors_close(logits, network(images))
    with subject.check_clause("return logits that do not depend on the other images in the batch"):
        assert_tensors_close(logits[:1], network(images[:1]))
    with subject.check_clause("return the same logits from the copy that is used for inference"):
        assert_tensors_close(logits, for_inference(network)(images))
    with subject.check_clause("have JSON-serializable options, so that a run can rebuild it"):
        stored_options = json.loads(json.dumps(subject.options | options))
    clause = "store all of its state in `state_dict`, so that a reloaded model is identical"
    with subject.check_clause(clause):
        reloaded_network = subject.create_instance(**stored_options).cpu().eval()
        reloaded_network.load_state_dict(
            safetensors.torch.load(safetensors.torch.save(copy_weights(network)))
        )
        assert_tensors_close(logits, reloaded_network(images))


@torch.no_grad()
def _check_classifier(subject: ComponentUnderTest, network: Classifier, images: Tensor) -> None:
    with subject.check_clause("return (batch_size, feature_width) features that `head` maps to its logits"):
        features = network.features(images)
        expected_shape = (_BATCH_SIZE, network.feature_width)
        require_condition(features.shape == expected_shape, f"Got {describe_value(features)}.")
        assert_tensors_close(network(images), network.head(features))
    with subject.check_clause("list stages that cover its backbone"):
        require_condition(network.stages, "`stages` is empty.")
        stage_layers = {layer for stage in network.stages for module in stage for layer in module.modules()}
        for name, layer in network.backbone.named_modules():
            if isinstance(layer, nn.Conv2d):
                require_condition(layer in stage_layers, f"{name} is in no stage.")
    with subject.check_clause("have a head that ends in nn.Linear, so that it can be replaced"):
        num_classes = network(images[:1]).shape[1] + 1
        require_condition(network.replace_head(num_classes)(images[:1]).shape == (1, num_classes))
