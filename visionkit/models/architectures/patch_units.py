"""Learned detectors that are applied to every patch of an image, and pooled over the patches."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class PatchUnits(nn.Module):
    """A layer that replaces the leading patch features of its input with each unit's pooled activations.

    Args:
        mean_pooling: Whether each unit also outputs its mean activation, which measures counts and areas.
        standardize: Whether to standardize each patch feature with batch norm.
        region_weights: The (num_regions, patch_count) result of `compute_region_weights`. The units ignore
            positions, so each region's mean patch follows their activations, as the layout features.
    """

    region_weights: Tensor | None

    def __init__(
        self,
        patch_count: int,
        patch_width: int,
        unit_count: int,
        *,
        mean_pooling: bool = False,
        standardize: bool = False,
        region_weights: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.patch_value_count = patch_count * patch_width
        self.mean_pooling = mean_pooling
        self.output_width = unit_count * (2 if mean_pooling else 1)
        self.layout_width = 0 if region_weights is None else len(region_weights) * patch_width
        self.register_buffer("region_weights", region_weights, persistent=False)
        self.norm = nn.BatchNorm1d(patch_width, affine=False) if standardize else None
        self.layer = nn.Linear(patch_width, unit_count)

    def forward(self, branch_outputs: Tensor) -> Tensor:
        """Map (batch_size, patch_value_count + global_width) to the global, unit and layout features."""
        branch_outputs = branch_outputs.to(self.layer.weight.dtype)
        patches = branch_outputs[:, : self.patch_value_count].unflatten(1, (-1, self.layer.in_features))
        layout_features = [self.compute_layout_features(patches)] if self.layout_width else []
        if self.norm is not None:
            patches = self.norm(patches.flatten(0, 1)).view_as(patches)
        activations = pool_responses(self.layer(patches), mean_pooling=self.mean_pooling)
        return torch.cat([branch_outputs[:, self.patch_value_count :], activations, *layout_features], dim=1)

    def compute_layout_features(self, patches: Tensor) -> Tensor:
        """Map (batch_size, patch_count, patch_width) `patches` to (batch_size, layout_width)."""
        assert self.region_weights is not None
        return (self.region_weights.to(patches) @ patches).flatten(1)


def compute_region_weights(grid_shape: tuple[int, int], layout_size: int) -> Tensor:
    """Return the (num_regions, num_patches) weights that average up to `layout_size` regions per axis."""
    row_weights, column_weights = (
        functional.adaptive_avg_pool1d(torch.eye(length), min(length, layout_size)) for length in grid_shape
    )
    return torch.kron(row_weights, column_weights).T.contiguous()


def pool_responses(responses: Tensor, *, mean_pooling: bool) -> Tensor:
    """Pool (batch_size, num_patches, num_units) `responses`. Each unit's maximum precedes its mean."""
    if (
        responses.requires_grad
    ):  # the backward pass of max pooling is several times faster than that of `amax`
        feature_maps = responses[:, :, None].permute(0, 3, 1, 2)
        maxima = functional.max_pool2d(feature_maps, (responses.shape[1], 1)).flatten(1)
    else:
        maxima = responses.amax(dim=1)
    activations = functional.gelu(maxima.float())
    if not mean_pooling:
        return activations
    # The square root resolves small areas. The constants bound its gradient and match the scale of `maxima`.
    means = 3 * (responses.relu().mean(dim=1).float() + 0.01).sqrt()
    return torch.stack([activations, means], dim=2).flatten(1)
