from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.linalg import sqrtm

from visionkit import build
from visionkit.datasets import ImageDataset
from visionkit.datasets.cache.features import get_frozen_features
from visionkit.models import grad_cam
from visionkit.models.architectures.covariance import _CovariancePooling, compute_feature_width
from visionkit.models.embedding import FeatureOutputWrapper
from visionkit.models.ridge import fit_ridge
from visionkit.pipeline.crossfit.augmented_views import fit_augmented_heads
from visionkit.pipeline.crossfit.fitting import extract_features
from visionkit.pipeline.crossfit.fold_assignment import FoldAssignment
from visionkit.pipeline.crossfit.linear_heads import fit_linear_head
from visionkit.pipeline.job import TrainingJob
from visionkit.recipes.loader import read_recipe
from visionkit.search.cost import CostModel
from visionkit.search.frozen_candidates import select_covariance_options
from visionkit.search.shared_features import cache_audit_features


@pytest.fixture(scope="module")
def model():
    return build("model", "mobilenet_covariance", num_classes=2, image_size=96, max_channels=40).eval()


def test_pooling_returns_means_and_covariance_square_root():
    feature_maps = 30 * torch.randn(1, 5, 12, 12, generator=torch.Generator().manual_seed(0)) + 7
    values = feature_maps[0].flatten(1).numpy()
    expected_root = sqrtm(np.cov(values[:4], bias=True))[np.triu_indices(4)]
    features = _CovariancePooling(4)(feature_maps)[0].numpy()
    np.testing.assert_allclose(features, [*values.mean(axis=1), *expected_root], atol=0.05)


def test_constant_feature_map_has_zero_covariance():
    assert _CovariancePooling(3)(torch.ones(1, 3, 1, 1))[0].tolist() == [1] * 3 + [0] * 6


def test_embedding_equals_pooled_features(model):
    images = torch.randn(2, 3, 96, 96)
    with torch.no_grad():
        logits, embedding = FeatureOutputWrapper(model)(images)
        torch.testing.assert_close(logits, model(images))
        torch.testing.assert_close(
            embedding, build("model", "mobilenet_v3", num_classes=2).eval().features(images)
        )


def test_heatmap_locates_the_texture_that_determines_the_class(model):
    images = 0.1 * torch.randn(16, 3, 96, 96, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(16) % 2
    images[labels == 1, :, 64:88:4, 8:32] += 2
    with torch.no_grad():
        head = fit_ridge(model.features(images).numpy(), np.eye(2)[labels], strength=0.3)
        model.head[0].weight.copy_(torch.from_numpy(head.weight))
    row, column = np.unravel_index(grad_cam(model, images[1:2], labels[1:2]).argmax(), (96, 96))
    assert row >= 56
    assert column < 40


def test_heatmap_omits_early_stages(model):
    images = torch.randn(1, 3, 96, 96, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        model.head[0].weight.normal_(generator=torch.Generator().manual_seed(0))
    expected = grad_cam(model, images, torch.tensor([0]))
    with torch.no_grad():
        model.head[0].weight[:, model.feature_slices[1]] *= -100
    assert expected.max() == 1
    np.testing.assert_allclose(grad_cam(model, images, torch.tensor([0])), expected, atol=1e-6)


@pytest.mark.parametrize("image_count", [100, 4000, 10_000, 30_000])
def test_candidate_bounds_its_feature_count(image_count):
    options = select_covariance_options(image_count)
    assert bool(options) == (image_count > 3900)
    assert (
        100 * compute_feature_width(24)
        < image_count * compute_feature_width(options.get("max_channels", 160))
        <= 1e8
    )


def test_audit_features_are_unchanged_by_the_shared_forward_pass(tmp_path, monkeypatch):
    images = np.random.default_rng(0).integers(0, 256, (3, 80, 80, 3), np.uint8)
    cpu = torch.device("cpu")
    backbone = build("model", "mobilenet_covariance", num_classes=3).backbone
    features = []
    for is_shared in (True, False):
        monkeypatch.setenv("VISIONKIT_CACHE", str(tmp_path / str(is_shared)))
        dataset = ImageDataset(images, [0, 1, 0])
        cache_audit_features(dataset, CostModel(cpu), is_default_search=is_shared)
        features.append(dataset.duplicate_index.get_features("near"))
        store = dataset.store
        covariances = get_frozen_features(store, backbone, store.audit_preprocessing, cpu, compute=False)
        assert (covariances is not None) == is_shared
    np.testing.assert_array_equal(*features)


def test_superset_with_other_weights_is_not_reused(tmp_path, monkeypatch):
    store = ImageDataset(np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8), [0, 1, 0]).store
    network = build("model", "mobilenet_v3", num_classes=2, image_size=32)
    untrained_superset = build("model", "mobilenet_covariance", num_classes=2, pretrained=False).backbone
    features = []
    for index, superset in enumerate([untrained_superset, None]):
        monkeypatch.setenv("VISIONKIT_CACHE", str(tmp_path / str(index)))
        arguments = (store, network.backbone, network.preprocessing, torch.device("cpu"))
        features.append(get_frozen_features(*arguments, superset=superset))
    np.testing.assert_array_equal(*features)


def test_ridge_with_inner_products_equals_ridge_without_them():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(12, 40)).astype(np.float32)
    options = {
        "targets": np.eye(3)[np.arange(12) % 3],
        "strength": 0.3,
        "sample_weights": rng.uniform(1, 3, 12),
    }
    expected = fit_ridge(features, **options)
    actual = fit_ridge(features, inner_products=features @ features.T, **options)
    np.testing.assert_allclose(actual.predict(features), expected.predict(features), atol=1e-5)


def test_augmented_views_train_only_the_folds_of_their_images(model):
    images = np.random.default_rng(0).integers(0, 256, (10, 96, 96, 3), np.uint8)
    dataset = (
        ImageDataset(images, np.arange(10) % 2).resplit(test=0.0, duplicates="exact").merge_train_and_val()
    )
    job = TrainingJob(read_recipe({}), dataset, model, model.preprocessing, torch.device("cpu"))
    assignment = FoldAssignment.from_job(job)
    features = extract_features(job)
    head = fit_augmented_heads(job, model, features, assignment)[0]
    assert not np.allclose(head.weight, fit_linear_head(features, head.columns, assignment).weight)

    fold_mask = assignment.folds == 0
    labels = assignment.labels
    relabelled_assignment = replace(assignment, labels=np.where(fold_mask, 1 - labels, labels))
    logits = fit_augmented_heads(job, model, features, relabelled_assignment)[0].logits
    np.testing.assert_allclose(logits[fold_mask], head.logits[fold_mask], atol=1e-5)
    assert not np.allclose(logits[~fold_mask], head.logits[~fold_mask], atol=1e-3)


def test_pooling_of_few_positions_equals_pooling_of_the_repeated_positions():
    feature_maps = torch.randn(2, 8, 2, 2, generator=torch.Generator().manual_seed(0))
    pooling = _CovariancePooling(8)
    torch.testing.assert_close(pooling(feature_maps), pooling(feature_maps.repeat(1, 1, 2, 2)))
