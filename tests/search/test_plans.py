import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from visionkit.datasets import ImageDataset, open_data
from visionkit.datasets.cache.feature_computation import FeatureComputation
from visionkit.models.architectures.covariance import compute_feature_width
from visionkit.recipes.loader import read_recipe
from visionkit.search import from_scratch
from visionkit.search.cost import CostModel
from visionkit.search.planner import plan_job
from visionkit.search.plans import CANDIDATES_BY_PLAN
from visionkit.search.prefetch import fetch_weights

CPU = torch.device("cpu")


def make_dataset(image_size, image_count=60, *, separable, labels=None):
    rng = np.random.default_rng(0)
    labels = np.arange(image_count) % 2 if labels is None else labels
    coarse = rng.integers(0, 100, (image_count, 8, 8, 3), np.uint8)
    if separable:
        coarse[labels == 1, ..., 0] += 150
    return ImageDataset(
        np.stack([Image.fromarray(c).resize((image_size, image_size)) for c in coarse]), labels
    )


def plan_recipe(data, **settings):
    recipe = read_recipe({"plan": "auto", **settings})
    with tempfile.TemporaryDirectory() as run_path:
        return plan_job(recipe, data, CostModel(CPU), Path(run_path)).recipe


@pytest.fixture(scope="module")
def separable_data():
    return make_dataset(80, separable=True)


@pytest.fixture(scope="module")
def noise_data():
    return make_dataset(80, separable=False)


def test_settings_unsupported_by_crossfit_select_staged_training(separable_data, noise_data):
    settings = {"loss": {"name": "focal"}}
    assert [stage.name for stage in plan_recipe(separable_data, **settings).stages] == ["head"]
    assert [stage.name for stage in plan_recipe(noise_data, **settings).stages] == ["head", "fine-tune"]
    assert not plan_recipe(noise_data, **settings).crossfit


def test_best_plan_selects_muon_only_with_bfloat16_and_default_optimizer(monkeypatch):
    rng = np.random.default_rng(0)
    data = ImageDataset(rng.integers(0, 256, (10_200, 8, 8), np.uint8), np.arange(10_200) % 2)
    data = data.resplit(np.repeat(["train", "val", "test"], [10_000, 100, 100]), duplicates="exact")
    monkeypatch.setattr(from_scratch, "has_cpu_bfloat16", lambda: True)
    assert plan_recipe(data, plan="best").optimizer.name == "muon"
    assert plan_recipe(data).optimizer.name == "adamw"
    assert plan_recipe(data, plan="best", optimizer={"lr": 0.02}).optimizer.name == "adamw"
    monkeypatch.setattr(from_scratch, "has_cpu_bfloat16", lambda: False)
    assert plan_recipe(data, plan="best").optimizer.name == "adamw"


def test_probes_share_one_forward_pass_on_small_images(tmp_path, monkeypatch):
    computed_widths = []
    compute_rows = FeatureComputation.compute_rows

    def record_rows(computation, rows, *arguments):
        computed_widths.extend([computation.shape[1]] if rows else [])
        return compute_rows(computation, rows, *arguments)

    monkeypatch.setenv("VISIONKIT_CACHE", str(tmp_path))
    monkeypatch.setattr(FeatureComputation, "compute_rows", record_rows)
    monkeypatch.setitem(CANDIDATES_BY_PLAN, "auto", ["mobilenet_probe", "covariance_probe"])
    recipe = plan_recipe(make_dataset(40, separable=False), preprocessing={"size": 32})
    assert "MobileNetV3 covariances" in recipe.reasons[0]
    assert computed_widths == [compute_feature_width(160)]


def test_small_images_use_pretrained_weights_only_when_needed():
    assert plan_recipe(open_data("digits")).model.name == "compact_convnet"
    assert plan_recipe(make_dataset(32, separable=True)).model.name == "compact_convnet"
    assert plan_recipe(make_dataset(32, separable=False), plan="small").crossfit


@pytest.mark.parametrize("epochs", [1, 2, 5])
def test_plan_preserves_user_settings(epochs, separable_data):
    settings = {"model": {"name": "resnet18"}, "loss": {"name": "focal"}, "optimizer": {"lr": 0.02}}
    recipe = plan_recipe(separable_data, epochs=epochs, preprocessing={"size": 64}, batch_size=4, **settings)
    stages, epoch_counts = zip(*recipe.allocate_epochs(), strict=True)
    assert (recipe.model.name, recipe.loss.model_dump(), sum(epoch_counts)) == (
        "resnet18",
        {"name": "focal"},
        epochs,
    )
    assert all(stage.loss is None and stage.batch_size in (None, 4) for stage in stages)
    assert (stages[-1].optimizer, recipe.optimizer.options["lr"], recipe.preprocessing.size) == (
        None,
        0.02,
        64,
    )


def test_plan_keeps_backbone_frozen(noise_data):
    recipe = plan_recipe(noise_data, model={"freeze": True}, epochs=3)
    assert [(stage.freeze, epochs) for stage, epochs in recipe.allocate_epochs()] == [(True, 3)]


def test_class_imbalance_selects_weighted_loss_and_macro_f1():
    recipe = plan_recipe(make_dataset(16, separable=True, labels=(np.arange(60) < 10).astype(int)))
    assert (recipe.loss.name, recipe.checkpoint["monitor"]) == ("class_weighted", "val_macro_f1")


@pytest.mark.parametrize("flip_changes_class", [True, False])
def test_horizontal_flip_is_disabled_when_it_changes_class(flip_changes_class):
    rng = np.random.default_rng(0)
    labels = np.arange(40) % 2
    images = rng.integers(0, 100, (40, 16, 16), np.uint8)
    images[labels == 0, :8] += 100
    images[labels == 1, 8:] += 100
    data = ImageDataset(images.transpose(0, 2, 1).copy() if flip_changes_class else images, labels)
    recipe = plan_recipe(data, plan="best")
    assert (
        ("flip" in [augmentation.name for augmentation in recipe.augmentations])
        == recipe.mirror_average
        == (not flip_changes_class)
    )


def test_fetch_weights_resolves_recipes_to_pretrained_models():
    assert fetch_weights(["auto", "busi_resnet", "simple_convnet"]) == [
        "mobilenet_v3",
        "mobilenet_covariance",
        "mobilenet_shallow",
        "dinov2_patches",
        "resnet18",
    ]
