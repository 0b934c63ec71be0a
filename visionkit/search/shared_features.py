"""Sharing of one MobileNetV3 forward pass between the audit, `mobilenet_probe` and `covariance_probe`.

The covariance model's outputs begin with the features of the other two. Sharing affects only the time.
"""

import contextlib
from typing import Any

import torch
from torch import nn

from visionkit.datasets import ImageDataset
from visionkit.datasets.cache.features import get_frozen_features
from visionkit.datasets.duplicate_index import FEATURE_MODEL
from visionkit.engine.distributed import DistributedContext
from visionkit.errors import ModelError
from visionkit.images import Preprocessing
from visionkit.pipeline.crossfit.fitting import require_linear_view
from visionkit.pipeline.job import TrainingJob
from visionkit.registry import build
from visionkit.search.cost import CostModel
from visionkit.search.finetuning_candidates import COVARIANCE_MODEL
from visionkit.search.frozen_candidates import select_covariance_options
from visionkit.search.recipe_builder import RecipeBuilder


def cache_audit_features(dataset: ImageDataset, cost_model: CostModel, *, is_default_search: bool) -> None:
    """Compute the audit's features, with those of `covariance_probe` if the search may need them."""
    method = dataset.settings.duplicates
    superset = None
    if is_default_search and dataset.duplicate_index.uses_features(method):
        with contextlib.suppress(ModelError):  # without weights, the audit falls back to pixels
            superset = _build_superset(dataset, dataset.store.audit_preprocessing, cost_model)
    dataset.duplicate_index.cache_features(method, DistributedContext(cost_model.device), superset)


def cache_probe_features(builder: RecipeBuilder, job: TrainingJob) -> None:
    """Compute the features of both probes, if `job` is `mobilenet_probe` and the audit's do not apply.

    That is the case for small and elongated images.
    """
    dataset = job.data
    has_audit_features = (
        dataset.duplicate_index.uses_features(dataset.settings.duplicates)
        and job.preprocessing == dataset.store.audit_preprocessing
    )
    is_customized = builder.user_recipe.candidates or builder.user_recipe.model.dump_specified()
    if job.recipe.model.name != FEATURE_MODEL or has_audit_features or is_customized:
        return
    if superset := _build_superset(dataset, job.preprocessing, builder.cost_model):
        [branch] = require_linear_view(job).branches
        get_frozen_features(dataset.store, branch, job.preprocessing, job.device, superset=superset)


def _build_superset(
    dataset: ImageDataset, preprocessing: Preprocessing, cost_model: CostModel
) -> nn.Module | None:
    """Return the covariance backbone, or None if the run cannot share its pass."""
    # A time limit reserves only the time of the plain network.
    if (
        cost_model.device.type != "cpu"
        or DistributedContext(cost_model.device).count > 1
        or cost_model.time_limit
    ):
        return None
    options = select_covariance_options(len(dataset))
    with torch.random.fork_rng(devices=[]):
        model: Any = build(
            "model", COVARIANCE_MODEL, num_classes=2, in_channels=preprocessing.channels, **options
        )
    return model.backbone
