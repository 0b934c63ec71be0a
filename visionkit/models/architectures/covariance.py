"""A MobileNetV3 classifier on the covariance of each stage's channels, which is second-order pooling."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from visionkit.images import Preprocessing
from visionkit.models.backbones.pretrained import build_mobilenet
from visionkit.models.backbones.stages import find_stages
from visionkit.models.classifier import Classifier
from visionkit.models.gradcam import sum_class_logits
from visionkit.models.heads import require_positive_integers
from visionkit.models.layers import cast_like_weights, use_eval_mode
from visionkit.registry import register

MAX_CHANNELS = 160
_CHANNEL_COUNTS = (24, 40, 80, 112, 160)  # of the stages 1 to 5
_POOLED_WIDTH = 1280
_SQRT_ITERATIONS = 5


def compute_feature_width(max_channels: int) -> int:
    """Return the number of features of `mobilenet_covariance` with the option `max_channels`."""
    return _POOLED_WIDTH + sum(_list_stage_widths(max_channels))


def _list_stage_widths(max_channels: int) -> list[int]:
    return [count + math.comb(min(count, max_channels) + 1, 2) for count in _CHANNEL_COUNTS]


class _CovariancePooling(nn.Module):
    """A layer that outputs the channel means and the upper triangle of the covariance's square root.

    The square root keeps a few dominant directions from hiding the others (Li et al., 2018).
    """

    identity: Tensor
    triangle_indices: Tensor

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        rows, columns = torch.triu_indices(channel_count, channel_count)
        self.register_buffer("triangle_indices", rows * channel_count + columns, persistent=False)
        self.register_buffer("identity", torch.eye(channel_count), persistent=False)

    def forward(self, feature_maps: Tensor) -> Tensor:
        """Map (batch_size, channels, height, width) to (batch_size, num_features)."""
        values = feature_maps.flatten(2)
        means = values.mean(dim=2)
        deviations = (values - means[:, :, None])[:, : len(self.identity)] / math.sqrt(values.shape[2])
        # The Newton-Schulz iteration converges for a trace of 1, and needs only matrix products.
        scale = (deviations.square().sum(dim=(1, 2), keepdim=True) + 1e-6).sqrt()
        root = self._compute_covariance_root(deviations / scale)
        return torch.cat([means, root.flatten(1).index_select(1, self.triangle_indices) * scale[:, 0]], dim=1)

    def _compute_covariance_root(self, deviations: Tensor) -> Tensor:
        """Return the square root of `D @ D.mT`, for `deviations` D (batch_size, channels, positions)."""
        # For any polynomial p, C @ p(C) equals D @ p(D.mT @ D) @ D.mT, so the smaller matrix is iterated.
        is_dual = deviations.shape[2] < deviations.shape[1]
        gram_matrix = deviations.mT @ deviations if is_dual else deviations @ deviations.mT
        product = deviations if is_dual else gram_matrix
        size = gram_matrix.shape[1]
        for remaining_count in reversed(range(_SQRT_ITERATIONS)):
            step = 1.5 * self.identity[:size, :size] - 0.5 * gram_matrix
            product = product @ step
            if remaining_count:
                gram_matrix = step @ gram_matrix @ step
        return product @ deviations.mT if is_dual else product


class _CovarianceExtractor(nn.Module):
    """MobileNetV3's pooled features, followed by the covariance features of its stages 1 to 5."""

    def __init__(self, network: Any, max_channels: int) -> None:
        super().__init__()
        self.network = network
        self.poolings = nn.ModuleList(
            _CovariancePooling(min(count, max_channels)) for count in _CHANNEL_COUNTS
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.pool_feature_maps(self.compute_feature_maps(images))

    def compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        """Return the (batch_size, channels, height, width) outputs of the stages 1 to 6."""
        activations = self.network.bn1(self.network.conv_stem(images))
        return [activations := stage(activations) for stage in self.network.blocks][1:]

    def pool_feature_maps(self, feature_maps: Sequence[Tensor]) -> Tensor:
        *stage_maps, pooled_features = feature_maps
        for layer in [*self.network.children()][3:]:
            pooled_features = layer(pooled_features)
        covariances = [pooling(maps) for pooling, maps in zip(self.poolings, stage_maps, strict=True)]
        return torch.cat([pooled_features, *covariances], dim=1)


class CovarianceClassifier(Classifier):
    """A linear head on `_CovarianceExtractor`. Its embedding omits the many covariance features."""

    def __init__(
        self,
        network: Any,
        max_channels: int,
        num_classes: int,
        preprocessing: Preprocessing,
        pretrained: bool,
    ) -> None:
        extractor = _CovarianceExtractor(network, max_channels)
        super().__init__(
            extractor,
            nn.Sequential(nn.Linear(compute_feature_width(max_channels), num_classes)),
            stages=find_stages(network),
            preprocessing=preprocessing,
            pretrained=pretrained,
        )
        self._stage_offsets = [*itertools.accumulate(_list_stage_widths(max_channels), initial=_POOLED_WIDTH)]

    @property
    def feature_slices(self) -> list[slice]:
        """The pooled features, the stages 1 and 2, the stages 3 and 4, and the stage 5."""
        boundaries = [0, *self._stage_offsets[::2], self._stage_offsets[-1]]
        return [*itertools.starmap(slice, itertools.pairwise(boundaries))]

    @property
    def prunable_modules(self) -> list[nn.Module]:
        return [block for block in self.backbone.modules() if hasattr(block, "conv_pwl")]

    def select_embedding(self, features: Tensor) -> Tensor:
        return features[:, :_POOLED_WIDTH]

    def compute_patch_attribution(
        self, images: Tensor, classes: Tensor | None, is_multiclass: bool = True
    ) -> Tensor:
        """Return each position's contribution to a class logit, summed over the stages 4 to 6.

        `images` has shape (batch_size, channels, height, width), `classes` (batch_size,), and the result
        (batch_size, 1, height / 16, width / 16).
        """
        extractor: Any = self.backbone
        with use_eval_mode(self):
            # Detached, so that a stage's gradient omits the contributions of the later stages.
            feature_maps = [
                maps.detach().requires_grad_()
                for maps in extractor.compute_feature_maps(cast_like_weights(images, self))
            ]
            with torch.enable_grad():
                logits = self.head(extractor.pool_feature_maps(feature_maps))
                # In the earlier stages, a border that all images share outweighs the content.
                feature_maps = feature_maps[3:]
                gradients = torch.autograd.grad(
                    sum_class_logits(logits, classes, is_multiclass), feature_maps
                )
        grid_shape = feature_maps[0].shape[2:]
        densities = []
        for maps, gradient in zip(feature_maps, gradients, strict=True):
            deviations = (maps - maps.mean((2, 3), keepdim=True)).detach()
            contributions = (gradient * deviations).sum(1, keepdim=True)
            densities.append(functional.adaptive_avg_pool2d(contributions, grid_shape) * maps[0, 0].numel())
        return functional.avg_pool2d(torch.stack(densities).sum(0), 3, 1, 1).relu()


@register("model", "mobilenet_covariance")
def create_covariance_classifier(
    num_classes: int,
    in_channels: int = 3,
    image_size: int = 224,
    image_width: int | None = None,
    max_channels: int = MAX_CHANNELS,
    augmented_views: bool = False,
    pretrained: bool = True,
    freeze: bool | int = True,
) -> CovarianceClassifier:
    """Create a linear head on MobileNetV3's pooled features and the channel covariances of five stages.

    Args:
        image_width: The width of a non-square input; `image_size` is then its height.
        max_channels: The number of each stage's channels that enter its covariance. The number of features
            grows with its square.
        augmented_views: Whether cross-fitting also uses two crops of each image, of which one is flipped.
    """
    require_positive_integers(num_classes=[num_classes], max_channels=[max_channels])
    network, preprocessing, licences = build_mobilenet(in_channels, image_size, image_width, pretrained)
    model = CovarianceClassifier(network, max_channels, num_classes, preprocessing, pretrained)
    model.uses_augmented_views = augmented_views
    model.licences = licences
    return model.freeze(freeze)
