"""Tests for `candidates`: registered models, torch modules and invalid values."""

import pytest
import torch
from torch import nn

import visionkit
from visionkit.errors import ModelError, OptionError, UnknownNameError
from visionkit.images import Preprocessing
from visionkit.models.linear_view import attach_output_layer, create_linear_view
from visionkit.registry import get_registry
from visionkit.search import plans
from visionkit.search.ranking import Ranking
from visionkit.utils.csv_files import read_csv

PREPROCESSING = Preprocessing(16)


def create_module(*final_layers):
    module = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), *final_layers
    )
    module.preprocessing = PREPROCESSING
    return module


@pytest.fixture(autouse=True)
def _isolate_model_registry(monkeypatch):
    monkeypatch.setattr(get_registry("model"), "_user_factories", {})


@pytest.mark.parametrize("output_count", [2, 1000, None])
def test_output_layer_is_kept_replaced_or_appended(output_count):
    module = create_module(*([nn.Linear(8, output_count)] if output_count else []))
    original_layer = module[-1]
    view = create_linear_view(attach_output_layer(module, 2), PREPROCESSING)
    assert view.head[-1].weight.shape == (2, 8)
    assert (view.head[-1] is original_layer) == (output_count == 2)


@pytest.mark.parametrize("final_layers", [[], [nn.Linear(8, 2), nn.LogSoftmax(1)], [nn.Linear(8, 2, False)]])
def test_linear_view_requires_logits_from_last_linear_layer(final_layers):
    assert create_linear_view(create_module(*final_layers), PREPROCESSING) is None


def test_run_of_module_loads_into_module_instance(search_photos, tmp_path, monkeypatch):
    module = create_module(nn.Linear(8, 1000))
    initial_weight = module[-1].weight.clone()
    run = visionkit.train(search_photos, tmp_path, candidates=[module])
    assert torch.equal(module[-1].weight, initial_weight)
    assert "trained is skipped" in run.report.read_text(encoding="utf-8")
    monkeypatch.setattr(get_registry("model"), "_user_factories", {})  # as in a new process
    with pytest.raises(ModelError, match=r"load\(run, model=...\)"):
        visionkit.load(run)
    rows = read_csv(run.folder / "predictions.csv")
    predictions = visionkit.load(run, model=create_module(nn.Linear(8, 1000))).predict(
        [r["path"] for r in rows]
    )
    expected = [float(row["p_red"]) for row in rows]
    assert [item.probabilities["red"] for item in predictions] == pytest.approx(expected, abs=1e-3)


@pytest.mark.usefixtures("short_patch_training")
def test_variant_of_member_does_not_displace_other_members(search_photos, tmp_path, monkeypatch):
    def prefer_augmented_trial(ranking, trial, baseline, margin):
        return not baseline.title.startswith("Augmented")

    monkeypatch.setattr(Ranking, "_is_better", prefer_augmented_trial)
    candidates = "covariance_probe,shallow_probe,augmented_probe"
    run = visionkit.train(search_photos, tmp_path / "run", candidates=candidates, image_size=32)
    is_selected = {entry["candidate"]: entry["selected"] for entry in run.metrics["leaderboard"]}
    assert not is_selected["Augmented MobileNetV3 covariances"]
    assert is_selected["Shallow MobileNetV3 + Augmented MobileNetV3 covariances"]


def test_modules_with_equal_architecture_are_separate_candidates():
    modules = [create_module(nn.Linear(8, 2)) for _ in range(2)]
    plans.register_modules(modules[::-1])  # as by an earlier run in this process
    for name, module in zip(plans.register_modules(modules), modules, strict=True):
        assert torch.equal(visionkit.build("model", name, num_classes=2)[0].weight, module[0].weight)


def test_ensemble_initializes_each_member_as_if_built_alone():
    """A replay builds the ensemble directly, whereas the search copies the members' weights into it."""
    options = {"num_classes": 2, "image_size": 32, "pretrained": False}
    members = [{"name": "mobilenet_shallow"}, {"name": "resnet18"}]
    torch.manual_seed(0)
    actual = visionkit.build("model", "ensemble", members=members, **options).list_members()[-1]
    torch.manual_seed(0)
    expected = visionkit.build("model", "resnet18", **options)
    torch.testing.assert_close(actual.backbone.state_dict(), expected.backbone.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"candidates": "auto,shalow_probe"}, UnknownNameError, "'shalow_probe' is not .*shallow_probe"),
        ({"candidates": "auto", "epochs": 3}, OptionError, "excludes epochs"),
        ({"candidates": "auto", "model": "resnet18"}, OptionError, "excludes model"),
        ({"candidates": "auto", "finetune": True}, OptionError, "excludes finetune"),
        ({"candidates": []}, OptionError, "at least one name"),
        ({"candidates": [3]}, OptionError, "names or torch modules; got int"),
    ],
)
def test_invalid_candidates_are_rejected_before_data_is_read(options, error_type, message, tmp_path):
    with pytest.raises(error_type, match=message):
        visionkit.train(tmp_path / "missing", tmp_path / "run", **options)
