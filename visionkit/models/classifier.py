"""The base class of the built-in models: a staged backbone and a classification head."""

import dataclasses
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from visionkit.errors import OptionError
from visionkit.images import Preprocessing
from visionkit.models.heads import FeatureStandardizer
from visionkit.models.layers import flatten_sequential
from visionkit.models.lora import freeze_base_weights, get_lora_rank
from visionkit.registry import get_spec


class Classifier(nn.Module):
    """A backbone that computes pooled features, and a head that maps them to logits.

    Args:
        backbone: Maps (batch_size, channels, height, width) to (batch_size, num_features).
        head: Maps (batch_size, num_features) to (batch_size, num_classes), ending in `nn.Linear`.
        stages: The backbone's modules in forward order, grouped into stages that are frozen together.
            Parameters outside every stage, such as a transformer's tokens, belong to the first.
        preprocessing: The input size and normalization that the weights expect.
        pretrained: Whether the backbone is initialized with pretrained weights.
        new_stages: The number of final stages added with the head. `freeze` leaves them trainable.

    Attributes:
        uses_augmented_views: Whether cross-fitting also fits the linear heads on crops of each image.
        frozen_stages: The number of leading stages that are frozen.
        licences: The license of each set of pretrained backbone weights, keyed by model name.
        timm_arguments: The arguments of `timm.create_model` for the backbone, if it is a whole timm model.
    """

    def __init__(
        self,
        backbone: nn.Module,
        head: nn.Sequential,
        *,
        stages: Sequence[Sequence[nn.Module]],
        preprocessing: Preprocessing,
        pretrained: bool = False,
        new_stages: int = 0,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        self.preprocessing = preprocessing
        self.pretrained = pretrained
        self.new_stages = new_stages
        self.uses_augmented_views = False
        self.frozen_stages = 0
        self.licences: dict[str, str] = {}
        self.timm_arguments: dict[str, Any] = {}
        # Store module names instead of references, so that `stages` stays valid when a layer is replaced.
        module_names = {module: name for name, module in backbone.named_modules()}
        self._stage_names = [[module_names[module] for module in stage] for stage in stages]

    def features(self, images: Tensor) -> Tensor:
        """Map normalized images (batch_size, channels, height, width) to (batch_size, num_features)."""
        return self.backbone(images)

    def forward(self, images: Tensor) -> Tensor:
        """Map normalized images (batch_size, channels, height, width) to (batch_size, num_classes)."""
        return self.head(self.features(images))

    @property
    def branches(self) -> list[nn.Module]:
        """The pretrained subnetworks, whose outputs can be cached independently."""
        return [self.backbone]

    @property
    def feature_slices(self) -> list[slice]:
        """The slices of the feature vector that each get a separate linear probe."""
        return [slice(0, self.feature_width)]

    def compute_pooled_features(self, branch_outputs: Sequence[Tensor]) -> Tensor:
        """Map each branch's (batch_size, width) outputs to features (batch_size, num_features)."""
        return branch_outputs[0]

    def select_embedding(self, features: Tensor) -> Tensor:
        """Return the columns of `features` (batch_size, num_features) for embeddings and OOD detection."""
        return features

    def list_members(self) -> list[Classifier]:
        """Return the classifiers whose features, concatenated, are this model's features."""
        return [self]

    @property
    def feature_width(self) -> int:
        return next(layer.in_features for layer in self.head.modules() if isinstance(layer, nn.Linear))

    @property
    def stages(self) -> list[list[nn.Module]]:
        return [[self.backbone.get_submodule(name) for name in stage] for stage in self._stage_names]

    @property
    def backbone_frozen(self) -> bool:
        """Whether all stages are frozen, so that training does not change `features`."""
        return self.frozen_stages == len(self._stage_names)

    def freeze(self, stages: int | bool = True) -> Self:
        """Freeze the leading stages, including their batch norm statistics, and unfreeze the others.

        In a branch with LoRA, only the LoRA matrices and the normalization layers are unfrozen.

        Args:
            stages: True for all, False for none, n for the first n, -n for all but the last n.
        """
        stage_count = len(self._stage_names) - self.new_stages
        if abs(stages) > stage_count:
            raise OptionError(
                f"Cannot freeze {stages} stages: this model has {stage_count}. "
                f"Set `freeze` to true, false or an integer from {-stage_count} to {stage_count}."
            )
        if stages is True:
            self.frozen_stages = stage_count
        else:
            self.frozen_stages = stage_count + stages if stages < 0 else int(stages)
        self.backbone.requires_grad_(self.frozen_stages == 0)
        for stage in self.stages[self.frozen_stages :]:
            for module in stage:
                module.requires_grad_(True)
        for branch in filter(get_lora_rank, self.branches):
            freeze_base_weights(branch)
        return self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for stage in [[self.backbone]] if self.backbone_frozen else self.stages[: self.frozen_stages]:
            for module in stage:
                module.eval()
        return self

    def split_at(self, stage: int) -> tuple[nn.Module, nn.Module] | None:
        """Split the model into `(prefix, suffix)` after `stage` stages: `suffix(prefix(x))` is `self(x)`.

        Both modules share this model's layers. Return None if the backbone cannot be split there safely.
        """
        stages = self.stages
        if not 0 <= stage <= len(stages):
            raise OptionError(f"`stage` must be from 0 to {len(stages)}; got {stage}.")
        if stage == len(stages):
            return self.backbone, self.head
        if stage == 0:
            return nn.Identity(), self
        layers = flatten_sequential(self.backbone)
        boundary_layer = flatten_sequential(stages[stage][0])[0]
        if boundary_layer not in layers:
            return None
        split_index = layers.index(boundary_layer)
        prefix, suffix = layers[:split_index], layers[split_index:]
        suffix_weights = _collect_parameters(module for group in stages[stage:] for module in group)
        if _collect_parameters(suffix) != suffix_weights or _collect_parameters(prefix) & suffix_weights:
            return None
        return nn.Sequential(*prefix), nn.Sequential(*suffix, self.head)

    def replace_head(self, num_classes: int) -> Self:
        """Replace only the head's output layer with a new one that has `num_classes` outputs."""
        if num_classes < 1:
            raise OptionError(f"`num_classes` must be >= 1; got {num_classes}.")
        layer = cast(nn.Linear, self.head[-1])
        self.head[-1] = nn.Linear(layer.in_features, num_classes, layer.bias is not None).to(layer.weight)
        if spec := get_spec(self):
            self.spec = dataclasses.replace(spec, options={**spec.options, "num_classes": num_classes})
        return self

    def standardize_features(self, mean: Tensor, std: Tensor) -> None:
        """Set the feature `mean` and `std`, each of shape (num_features,), for `head="standardized"`."""
        layer = self.head[0]
        if not isinstance(layer, FeatureStandardizer):
            raise OptionError(
                '`standardize_features` requires a model built with head="standardized"; '
                f"got a head that starts with {type(layer).__name__}."
            )
        with torch.no_grad():
            layer.mean.copy_(mean)
            # Avoid dividing a constant feature by a near-zero `std`.
            layer.std.copy_(torch.where(std > 1e-6, std, 1.0))

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        if not hasattr(state_dict, "_metadata"):
            state_dict = add_version_metadata(state_dict, "backbone", self.backbone)
        return super().load_state_dict(state_dict, strict, assign)


def add_version_metadata(state_dict: Mapping[str, Tensor], name: str, module: nn.Module) -> dict[str, Tensor]:
    """Return `state_dict` with the version of `module`, which safetensors drops and MNASNet requires."""
    versioned_state = OrderedDict(state_dict)
    vars(versioned_state)["_metadata"] = {name: {"version": module._version}}
    return versioned_state


def _collect_parameters(modules: Iterable[nn.Module]) -> set[nn.Parameter]:
    return {parameter for module in modules for parameter in module.parameters()}
