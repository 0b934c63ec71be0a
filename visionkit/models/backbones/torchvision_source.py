"""Backbones and weights from torchvision."""

import re
from collections import OrderedDict
from typing import Any

from timm.models import adapt_input_conv
from torch import nn
from torchvision import models
from torchvision.models.vision_transformer import interpolate_embeddings

from visionkit.errors import UnknownNameError, format_suggestion
from visionkit.models.backbones.downloads import load_url_weights
from visionkit.models.backbones.weights import StateDict, drop_prefixed_keys, load_module_state

_INCEPTION_MODELS = ("googlenet", "inception_v3")
_AUXILIARY_HEAD_PREFIXES = ("aux1.", "aux2.", "AuxLogits.")
# The published DenseNet checkpoints use the key "norm.1" where the model uses "norm1".
_LEGACY_KEY_PATTERN = re.compile(r"(denselayer\d+\.(?:norm|conv))\.")


class TorchvisionSource:
    """One of torchvision's classification models, with its default weights."""

    def __init__(self, name: str) -> None:
        model_names = models.list_models(module=models)
        if name not in model_names:
            raise UnknownNameError(
                f"torchvision has no classifier named {name!r}.{format_suggestion(name, model_names)} "
                "torchvision.models.list_models(torchvision.models) lists the available models."
            )
        self.name = name
        self._weights = models.get_model_weights(name)["DEFAULT"]
        transform = self._weights.transforms()
        self.image_size: int = transform.crop_size[0]
        # torchvision rescales inputs inside the Inception models, but only if it loads the weights itself.
        # Rescale through `mean` and `std` instead, so that a model rebuilt without weights is equivalent.
        is_inception = name in _INCEPTION_MODELS
        self.mean: tuple[float, ...] = (0.5, 0.5, 0.5) if is_inception else tuple(transform.mean)
        self.std: tuple[float, ...] = (0.5, 0.5, 0.5) if is_inception else tuple(transform.std)
        self.licence = "not stated; torchvision refers to the terms of the training data"

    def list_option_names(self) -> list[str]:
        """Return no options, because some torchvision builders silently ignore unknown keywords."""
        return []

    def download_weights(self) -> StateDict:
        return load_url_weights(self._weights.url, check_hash=True)

    def create_backbone(self, in_channels: int, image_size: Any, state_dict: StateDict | None) -> nn.Module:
        options: dict[str, Any] = {}
        if self.name in _INCEPTION_MODELS:
            options = {"aux_logits": False, "init_weights": True}
        elif self.name.startswith("vit_"):
            options = {"image_size": image_size}
        model = models.get_model(self.name, **options)

        layers = [item for item in model.named_modules() if isinstance(item[1], nn.Conv2d | nn.Linear)]
        first_name, first_layer = layers[0]
        last_name, _ = layers[-1]
        model.set_submodule(last_name, nn.Identity())
        assert isinstance(first_layer, nn.Conv2d)
        first_layer.in_channels = in_channels
        first_layer.weight = nn.Parameter(adapt_input_conv(in_channels, first_layer.weight.detach()))

        if state_dict is not None:
            state_dict = drop_prefixed_keys(state_dict, f"{last_name}.", *_AUXILIARY_HEAD_PREFIXES)
            state_dict = {_LEGACY_KEY_PATTERN.sub(r"\1", name): tensor for name, tensor in state_dict.items()}
            first_weight_key = f"{first_name}.weight"
            if first_weight_key in state_dict and state_dict[first_weight_key].shape[1] != in_channels:
                state_dict[first_weight_key] = adapt_input_conv(in_channels, state_dict[first_weight_key])
            if "image_size" in options:
                state_dict = interpolate_embeddings(image_size, model.patch_size, OrderedDict(state_dict))
            load_module_state(model, state_dict)
        return model
