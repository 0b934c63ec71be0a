"""Several models under one linear head, which is how the search stores a blend of its candidates."""

import contextlib
import copy
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from visionkit.errors import ModelError, OptionError, UnknownNameError
from visionkit.models.architectures.patch_classifier import ParallelBranches
from visionkit.models.architectures.patch_units import PatchUnits
from visionkit.models.classifier import Classifier
from visionkit.models.gradcam import grad_cam
from visionkit.models.linear_view import create_linear_view
from visionkit.models.lora import add_lora, get_lora_rank, list_adaptable_layers
from visionkit.registry import build, get_registry, get_spec, register


class _ColumnBlocks(nn.Module):
    """Modules that each map a block of the input's columns, of the corresponding width in `widths`."""

    def __init__(self, modules: Sequence[nn.Module], widths: list[int]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(modules)
        self._widths = widths

    def forward(self, inputs: Tensor) -> Tensor:
        pairs = zip(self.blocks, inputs.split(self._widths, dim=1), strict=True)
        return torch.cat([module(columns) for module, columns in pairs], dim=1)


class Ensemble(Classifier):
    """A linear head on the concatenated features of `members`, whose own heads are discarded."""

    # A member may have layers that a training step does not use, which DDP must then detect.
    uses_all_parameters = False

    def __init__(self, members: Sequence[Classifier], num_classes: int, pretrained: bool) -> None:
        widths = [member.feature_width for member in members]
        pretrained_modules: list[nn.Module] = []
        new_modules: list[nn.Module] = []
        for member in members:
            member.freeze(False).head = nn.Sequential()
            for index, stage in enumerate(reversed(member.stages)):
                (new_modules if index < member.new_stages else pretrained_modules).extend(stage)
        super().__init__(
            ParallelBranches(members),
            nn.Sequential(nn.Linear(sum(widths), num_classes)),
            stages=[pretrained_modules, new_modules] if new_modules else [pretrained_modules],
            preprocessing=members[0].preprocessing,
            pretrained=pretrained,
            new_stages=int(bool(new_modules)),
        )
        self._widths = widths
        self.licences = {name: text for member in members for name, text in member.licences.items()}

    @property
    def _members(self) -> list[Any]:
        return [*self.backbone.children()]

    @property
    def branches(self) -> list[nn.Module]:
        return [branch for member in self._members for branch in member.branches]

    @property
    def prunable_modules(self) -> list[nn.Module]:
        module_lists = (getattr(member, "prunable_modules", member.branches) for member in self._members)
        return [*itertools.chain.from_iterable(module_lists)]

    def compute_pooled_features(self, branch_outputs: Sequence[Tensor]) -> Tensor:
        remaining_outputs = iter(branch_outputs)
        features = [
            member.compute_pooled_features([next(remaining_outputs) for _ in member.branches])
            for member in self._members
        ]
        return torch.cat(features, dim=1)

    def select_embedding(self, features: Tensor) -> Tensor:
        pairs = zip(self._members, features.split(self._widths, dim=1), strict=True)
        return torch.cat([member.select_embedding(columns) for member, columns in pairs], dim=1)

    def split_at(self, stage: int) -> tuple[nn.Module, nn.Module] | None:
        if not (stage == 1 and self.new_stages):
            return super().split_at(stage)
        splits = [member.split_at(len(member.stages) - member.new_stages) for member in self._members]
        if None in splits:
            return None
        prefixes, suffixes = zip(*splits, strict=True)
        widths = []
        for member, width in zip(self._members, self._widths, strict=True):
            units = getattr(member, "units", None)
            if member.new_stages and not isinstance(units, PatchUnits):
                return None
            width_change = units.patch_value_count - units.output_width - units.layout_width if units else 0
            widths.append(width + width_change)
        return ParallelBranches(prefixes), nn.Sequential(_ColumnBlocks(suffixes, widths), self.head)

    def list_members(self) -> list[Classifier]:
        """Return views of the members, each with a copy of its columns of the head, and no bias."""
        views = []
        weights = self.head[-1].get_parameter("weight").split(self._widths, dim=1)
        for member, weight in zip(self._members, weights, strict=True):
            layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
            layer.weight = nn.Parameter(weight.detach().clone())
            view = copy.copy(member)
            view._modules = member._modules | {"head": nn.Sequential(layer)}
            views.append(view)
        return views

    def compute_patch_attribution(
        self, images: Tensor, classes: Tensor | None, is_multiclass: bool = True
    ) -> Tensor:
        """Return the members' heatmaps (batch_size, 1, height, width), weighted by their class logit.

        `images` has shape (batch_size, channels, height, width), and `classes` (batch_size,).
        """
        members = self.list_members()
        member_logits = torch.stack([member(images) for member in members])
        if classes is None:
            classes = (member_logits.sum(dim=0) + self.head[-1].get_parameter("bias")).argmax(dim=1)
        if is_multiclass:
            member_logits = member_logits - member_logits.mean(dim=2, keepdim=True)
        weights = member_logits[:, torch.arange(len(images)), classes].clamp_min(1e-3)
        attribution = torch.zeros_like(images[:, 0])
        for member, weight in zip(members, weights, strict=True):
            with contextlib.suppress(ModelError):  # a member without spatial layers has no heatmap
                heatmaps = torch.from_numpy(grad_cam(member, images, classes, rivals=is_multiclass))
                attribution += weight[:, None, None] * heatmaps.to(images)
        return attribution[:, None]


@register("model", "ensemble")
def create_ensemble(
    num_classes: int,
    members: Sequence[dict[str, Any]] = ({"name": "mobilenet_shallow"}, {"name": "mobilenet_v3"}),
    in_channels: int = 3,
    image_size: int = 224,
    image_width: int | None = None,
    pretrained: bool = True,
    freeze: bool | int = True,
    lora_rank: int = 0,
) -> Ensemble:
    """Create a linear head on the features of several models that have the same preprocessing.

    Args:
        members: Each model's `name` and options. `in_channels`, `image_size`, `image_width` and `pretrained`
            are passed to the members that accept them.
        lora_rank: The rank of the LoRA updates to add to transformer members; 0 for none.
    """
    if not members or not all("name" in member for member in members):
        raise OptionError(f"`members` must be one or more tables with a `name`; got {members!r}.")
    shared_options = {"in_channels": in_channels, "image_size": image_size, "image_width": image_width}
    shared_options |= {} if pretrained else {"pretrained": False}
    models = [_build_member(member, num_classes, shared_options) for member in members]
    normalizations = {(model.preprocessing.mean, model.preprocessing.std) for model in models}
    if len(normalizations) > 1:
        raise OptionError(f"`members` must have the same mean and std; got {sorted(normalizations)}.")
    for model in models:
        if list_adaptable_layers(model.branches[0]) and not get_lora_rank(model):
            add_lora(model.branches[0], lora_rank)
    return Ensemble(models, num_classes, pretrained).freeze(freeze)


def _build_member(config: dict[str, Any], num_classes: int, shared_options: dict[str, Any]) -> Classifier:
    options = dict(config)
    name = options.pop("name")
    try:
        parameters = get_registry("model").get_parameters(name)
    except UnknownNameError as error:
        raise ModelError(
            f"{error} It is a member of an ensemble: install the package that provides it."
        ) from None
    options |= {option: value for option, value in shared_options.items() if option in parameters}
    # An untrained member must get the same weights as when the search built it alone.
    with torch.random.fork_rng(devices=[]):
        model = build("model", name, num_classes=num_classes, **options)
    spec = get_spec(model)
    assert spec is not None
    assert spec.preprocessing is not None
    if (view := create_linear_view(model, spec.preprocessing)) is None:
        raise OptionError(f"Each of `members` must end in a single linear layer; got {name}.")
    return view
