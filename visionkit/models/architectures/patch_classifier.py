"""Classifiers that max-pool a frozen network's patch features, for sensitivity to small image regions."""

import math
from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from visionkit.images import Preprocessing
from visionkit.models.architectures.patch_units import PatchUnits, compute_region_weights
from visionkit.models.backbones.feature_extractors import ConvFeatureExtractor, TransformerFeatureExtractor
from visionkit.models.classifier import Classifier
from visionkit.models.gradcam import sum_class_logits
from visionkit.models.layers import cast_like_weights, use_eval_mode
from visionkit.models.runtime.inference import ReducedPrecisionModule
from visionkit.utils.schema import declare_stored_name

PATCH_WIDTH = 384


class PatchBranch(ReducedPrecisionModule):
    """A branch that outputs each patch's deviation from the mean patch, followed by the global features.

    The output has shape (batch_size, num_patches * PATCH_WIDTH + global_width). Patches are reduced by a
    fixed random projection, which is data-independent and therefore valid for every split.
    """

    projection: Tensor

    def __init__(self, extractor: TransformerFeatureExtractor | ConvFeatureExtractor) -> None:
        super().__init__()
        self.taps = extractor  # do not rename: `taps` is part of the stored state dict keys
        width = extractor.patch_width
        signs = torch.randint(2, (width, PATCH_WIDTH), generator=torch.Generator().manual_seed(0))
        self.register_buffer("projection", (2.0 * signs - 1) / math.sqrt(width / 2))

    def forward(self, images: Tensor) -> Tensor:
        return self.pack_features(*self.taps(images))

    def pack_features(self, global_features: Tensor, patches: Tensor) -> Tensor:
        mean_patch = patches.mean(dim=1, keepdim=True)
        projected_patches = (patches - mean_patch) @ self.projection
        return torch.cat([projected_patches.flatten(1), global_features, mean_patch[:, 0]], dim=1).to(
            self._output_dtype
        )

    def optimize_for_inference(self, reduced_precision: bool) -> None:
        super().optimize_for_inference(reduced_precision)
        self.projection = cast_like_weights(self.projection, self.taps)


class ParallelBranches(nn.ModuleList):
    """Subnetworks that receive the same images and whose outputs are concatenated."""

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([branch(images).float() for branch in self], dim=1)


@declare_stored_name("PatchClassifier")
class PatchClassifier(Classifier):
    """A linear head on pretrained global features and learned patch units, which `freeze` leaves trainable.

    Args:
        auxiliary: A second backbone and the width of its features, which extend the global features.
        layout_size: The number of regions along each axis for the layout features; 0 for none.
    """

    def __init__(
        self,
        extractor: TransformerFeatureExtractor | ConvFeatureExtractor,
        auxiliary: tuple[nn.Module, int] | None,
        units: int,
        num_classes: int,
        preprocessing: Preprocessing,
        pretrained: bool,
        layout_size: int = 0,
    ) -> None:
        branches = ParallelBranches([PatchBranch(extractor), *(auxiliary or ())[:1]])
        grid_shape = extractor.grid_shape
        region_weights = compute_region_weights(grid_shape, layout_size) if layout_size else None
        patch_units = PatchUnits(math.prod(grid_shape), PATCH_WIDTH, units, region_weights=region_weights)
        global_width = extractor.global_width + (auxiliary[1] if auxiliary else 0)
        embedding_width = global_width + patch_units.output_width
        super().__init__(
            nn.Sequential(OrderedDict(branches=branches, units=patch_units)),
            nn.Sequential(nn.Linear(embedding_width + patch_units.layout_width, num_classes)),
            stages=[[branches], [patch_units]],
            preprocessing=preprocessing,
            pretrained=pretrained,
            new_stages=1,
        )
        auxiliary_slices = [slice(extractor.global_width, global_width)] if auxiliary else []
        self._feature_slices = [*extractor.feature_slices, *auxiliary_slices]
        self._embedding_width = embedding_width

    @property
    def branches(self) -> list[nn.Module]:
        return [*self.backbone.get_submodule("branches").children()]

    @property
    def units(self) -> PatchUnits:
        return self.backbone.get_submodule("units")  # type: ignore[return-value]

    @property
    def feature_slices(self) -> list[slice]:
        return self._feature_slices

    @property
    def prunable_modules(self) -> list[nn.Module]:
        """The blocks that are pruned independently, since torch-pruning cannot trace patch concatenation."""
        branch, *auxiliary_branches = self.branches
        assert isinstance(branch, PatchBranch)
        return [*branch.taps.prunable_modules, *auxiliary_branches]

    def compute_pooled_features(self, branch_outputs: Sequence[Tensor]) -> Tensor:
        return self.units(torch.cat([*branch_outputs], dim=1))

    def select_embedding(self, features: Tensor) -> Tensor:
        return features[:, : self._embedding_width]

    def compute_patch_attribution(
        self, images: Tensor, classes: Tensor | None, is_multiclass: bool = True
    ) -> Tensor:
        """Return each patch's contribution to a class logit, shape (batch_size, 1, *grid_shape).

        `images` has shape (batch_size, channels, height, width), and `classes` (batch_size,).
        """
        branch, *auxiliary_branches = self.branches
        assert isinstance(branch, PatchBranch)
        with use_eval_mode(self):
            global_features, patches = branch.taps(cast_like_weights(images, self))
            auxiliary_outputs = [module(images) for module in auxiliary_branches]
            with torch.enable_grad():
                branch_output = branch.pack_features(global_features, patches.requires_grad_())
                logits = self.head(self.units(torch.cat([branch_output, *auxiliary_outputs], dim=1)))
                (gradient,) = torch.autograd.grad(sum_class_logits(logits, classes, is_multiclass), patches)
        attribution = (gradient * (patches - patches.mean(1, keepdim=True))).sum(2).detach()
        attribution = attribution.unflatten(1, (1, *branch.taps.grid_shape))
        # Smooth `attribution`, because max pooling routes each unit's gradient to a single patch.
        return (attribution + 4 * functional.avg_pool2d(attribution, 3, 1, 1)).relu()
