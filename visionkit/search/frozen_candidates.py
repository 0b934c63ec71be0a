"""The built-in candidates whose backbone stays frozen."""

import math
from collections.abc import Sequence
from dataclasses import replace

from visionkit.datasets.duplicate_index import FEATURE_MODEL
from visionkit.models.architectures.covariance import MAX_CHANNELS, compute_feature_width
from visionkit.models.architectures.patch_classifier import PATCH_WIDTH
from visionkit.pipeline.crossfit.augmented_views import VIEWS
from visionkit.recipes.schema import Recipe, create_config
from visionkit.registry import register
from visionkit.search.candidate import (
    DEFAULT_IMAGE_SIZE,
    SearchCandidate,
    compute_median_size,
    configure_crossfit,
    set_input_size,
)
from visionkit.search.finetuning_candidates import COVARIANCE_MODEL, SHALLOW_MODEL, can_finetune_quickly
from visionkit.search.recipe_builder import RecipeBuilder
from visionkit.search.trial import Trial

_FEW_IMAGES_COUNT = 200
_FEW_IMAGES_PER_CLASS = 20
# Bounds the memory of the covariance or layout features of all images, at 400 MB.
_MAX_FEATURE_VALUE_COUNT = 1e8
_REDUCED_CHANNEL_COUNTS = (112, 80, 56, 40, 24)
_LAYOUT_SIZE = 4
_MAX_IMAGE_SIZE = 2048
# A trial is resolution-limited if it scores below `_LOW_SCORE_THRESHOLD` on images that are
# downscaled by at least `_MIN_DOWNSCALE_FACTOR`.
_LOW_SCORE_THRESHOLD = 0.9
_MIN_DOWNSCALE_FACTOR = 2.5
_HIGH_RESOLUTION_BUDGET = 2e13
# Further pretrained features rarely hurt. They help most with few labels or shifted data, where
# cross-validation cannot show it, so they are blended in unless that is clearly worse.
_PRETRAINED_MARGIN = -2


@register("candidate", "mobilenet_probe")
def create_mobilenet_probe() -> SearchCandidate:
    """Fit a linear head on the MobileNetV3 features that the audit has computed."""
    return SearchCandidate(FEATURE_MODEL, title="MobileNetV3", operation_count=0.22e9)


@register("candidate", "covariance_probe")
def create_covariance_probe() -> SearchCandidate:
    """Fit linear heads on the channel covariances of MobileNetV3's stages."""
    return _CovarianceProbe(
        COVARIANCE_MODEL,
        title="MobileNetV3 covariances",
        operation_count=0.29e9,
        margin=_PRETRAINED_MARGIN,
        replaces=[FEATURE_MODEL],
    )


@register("candidate", "augmented_probe")
def create_augmented_probe() -> SearchCandidate:
    """Fit the covariance heads on crops of the images too, if there are few images of each class."""
    # A crop or a flip can change the class, so the views must lower the loss.
    return _AugmentedProbe(
        COVARIANCE_MODEL,
        title="Augmented MobileNetV3 covariances",
        operation_count=0.29e9,
        margin=0,
        replaces=[FEATURE_MODEL, COVARIANCE_MODEL],
    )


@register("candidate", "shallow_probe")
def create_shallow_probe() -> SearchCandidate:
    """Fit a patch head on MobileNetV3's early stages."""
    return _ShallowProbe(
        SHALLOW_MODEL, title="Shallow MobileNetV3", operation_count=0.16e9, margin=_PRETRAINED_MARGIN
    )


@register("candidate", "dinov2_small_probe")
def create_dinov2_small_probe() -> SearchCandidate:
    """Fit a patch head and linear heads on DINOv2-Small."""
    return _TransformerProbe(
        "dinov2_patches", title="DINOv2-Small", operation_count=3.4e9, margin=_PRETRAINED_MARGIN
    )


@register("candidate", "convnext_probe")
def create_convnext_probe() -> SearchCandidate:
    """Fit a linear head on ConvNeXt-Tiny, pretrained on ImageNet-22k."""
    return SearchCandidate(
        "timm/convnext_tiny.fb_in22k", title="ConvNeXt-Tiny", operation_count=4.5e9, margin=0
    )


@register("candidate", "dinov2_base_probe")
def create_dinov2_base_probe() -> SearchCandidate:
    """Fit a patch head and linear heads on DINOv2-Base."""
    options = {"size": "base", "scale": 1.0, "units": 640}
    return _TransformerProbe(
        "dinov2_patches", options, title="DINOv2-Base", operation_count=23.4e9, margin=_PRETRAINED_MARGIN
    )


@register("candidate", "high_resolution_probe")
def create_high_resolution_probe() -> SearchCandidate:
    """Fit a patch head on MobileNetV3 at up to 2,048 px, if downscaling may hide small details."""
    return _HighResolutionCandidate(
        "mobilenet_patches", title="High-resolution MobileNetV3", operation_count=0.25e9
    )


def select_covariance_options(image_count: int, max_width: float = math.inf) -> dict[str, int]:
    """Return the options of `mobilenet_covariance` that bound its memory for `image_count` images.

    If possible, the model has at most `max_width` features.
    """
    for max_channels in (MAX_CHANNELS, *_REDUCED_CHANNEL_COUNTS):
        if compute_feature_width(max_channels) <= min(_MAX_FEATURE_VALUE_COUNT / image_count, max_width):
            break
    return {} if max_channels == MAX_CHANNELS else {"max_channels": max_channels}


def select_transformer_options(image_count: int) -> dict[str, int]:
    """Return the options of `dinov2_patches` in a blend, which bound its memory for `image_count` images."""
    max_layout_size = math.isqrt(int(_MAX_FEATURE_VALUE_COUNT / (image_count * PATCH_WIDTH)))
    return {
        "auxiliary": False,
        "layout_size": min(max_layout_size, _LAYOUT_SIZE) if max_layout_size > 1 else 0,
    }


class _CovarianceProbe(SearchCandidate):
    def create_recipe(self, builder: RecipeBuilder, trials: Sequence[Trial]) -> Recipe | None:
        candidate = replace(self, options=select_covariance_options(len(builder.data)))
        return SearchCandidate.create_recipe(candidate, builder, trials)


class _AugmentedProbe(SearchCandidate):
    def create_recipe(self, builder: RecipeBuilder, trials: Sequence[Trial]) -> Recipe | None:
        dataset = builder.data
        image_count = builder.train_count + len(dataset.splits["val"])
        has_few_images = image_count <= max(_FEW_IMAGES_COUNT, _FEW_IMAGES_PER_CLASS * dataset.num_classes)
        if not (has_few_images or builder.is_best_plan or self.is_requested):
            return None
        options = select_covariance_options(len(dataset) + len(VIEWS) * image_count)
        candidate = replace(self, options={**options, "augmented_views": True})
        return SearchCandidate.create_recipe(candidate, builder, trials)


class _TransformerProbe(SearchCandidate):
    def create_recipe(self, builder: RecipeBuilder, trials: Sequence[Trial]) -> Recipe | None:
        candidate = replace(self, options={**self.options, **select_transformer_options(len(builder.data))})
        return SearchCandidate.create_recipe(candidate, builder, trials)


class _ShallowProbe(SearchCandidate):
    """A probe that a quick run tries only as `auto`'s test of whether fine-tuning pays.

    As a member of the blend, it adds too little to justify its time.
    """

    def create_recipe(self, builder: RecipeBuilder, trials: Sequence[Trial]) -> Recipe | None:
        is_optional = bool(trials) and builder.is_quick and not self.is_requested
        if is_optional and not (builder.user_recipe.plan == "auto" and can_finetune_quickly(builder, trials)):
            return None
        return super().create_recipe(builder, trials)


class _HighResolutionCandidate(SearchCandidate):
    def create_recipe(self, builder: RecipeBuilder, trials: Sequence[Trial]) -> Recipe | None:
        if builder.is_user_specified("preprocessing.size") or not is_resolution_limited(builder, trials):
            return None
        budget = builder.device_speedup * _HIGH_RESOLUTION_BUDGET
        max_size = DEFAULT_IMAGE_SIZE * math.sqrt(budget / (len(builder.data) * self.operation_count))
        image_size = int(min(_compute_native_size(builder), max_size, _MAX_IMAGE_SIZE))
        if image_size <= 1.5 * DEFAULT_IMAGE_SIZE:
            return None
        set_input_size(builder, image_size)
        builder.set_defaults(model=create_config(self.model))
        return configure_crossfit(builder)


def is_resolution_limited(builder: RecipeBuilder, trials: Sequence[Trial]) -> bool:
    native_size = _compute_native_size(builder)
    return all(
        native_size / trial.job.preprocessing.side >= _MIN_DOWNSCALE_FACTOR
        and len(trial.indices) > 0
        and trial.estimate.value < _LOW_SCORE_THRESHOLD
        for trial in trials
    )


def _compute_native_size(builder: RecipeBuilder) -> float:
    return math.sqrt(math.prod(compute_median_size(builder)))
