"""Tests for the default plan: candidate selection, cross-fitted heads, export, update and pruning."""

import dataclasses
import json
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import visionkit
from visionkit.datasets import ImageDataset
from visionkit.errors import DataError, ModelError, OptionError, TrainingError
from visionkit.images import Preprocessing
from visionkit.models.backbones import timm_source
from visionkit.models.backbones.weights import NanInitMode
from visionkit.models.pruning import count_operations
from visionkit.pipeline.crossfit.fitting import crossfit_head, extract_features
from visionkit.pipeline.crossfit.fold_assignment import FoldAssignment
from visionkit.pipeline.job import TrainingJob
from visionkit.provenance.parent_run import ParentRun
from visionkit.recipes.loader import read_recipe
from visionkit.runs import RunDirectory
from visionkit.search import plans, selection
from visionkit.search.continuation.recipes import should_crossfit
from visionkit.search.cost import CostModel
from visionkit.search.planner import plan_job
from visionkit.utils.csv_files import read_csv

CPU = torch.device("cpu")
use_short_training = pytest.mark.usefixtures("short_patch_training")


def make_spot_images(image_count, size=(96, 96), spot_size=12, seed=0):
    """Return smooth random images (N, H, W), labels (N,) and top-left spot coordinates (N, 2).

    Images with label 1 contain a white square of `spot_size` pixels.
    """
    rng = np.random.default_rng(seed)
    labels = np.arange(image_count) % 2
    coarse = rng.integers(60, 140, (image_count, 6, 6), np.uint8)
    images = np.stack([Image.fromarray(c).resize(size[::-1], Image.Resampling.BICUBIC) for c in coarse])
    corners = rng.integers(0, np.array(size) - spot_size, (image_count, 2))
    for image, (top, left) in zip(images[1::2], corners[1::2], strict=True):
        image[top : top + spot_size, left : left + spot_size] = 255
    return images, labels, corners


def create_job(data, recipe_name="auto", **settings):
    with tempfile.TemporaryDirectory() as run_path:
        return plan_job(read_recipe(recipe_name, settings), data, CostModel(CPU), Path(run_path))


@pytest.fixture(scope="module")
def patch_run(tmp_path_factory):
    """A run and its data directory."""
    root = tmp_path_factory.mktemp("patches")
    images, labels, _ = make_spot_images(48)
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (directory := root / "data" / ("plain", "spot")[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / f"{index}.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("visionkit.search.candidate._MIN_STEPS", 20)  # as in `short_patch_training`
        run = visionkit.train(root / "data", root / "run", model="dinov2_patches", image_size=112)
    return run, root / "data"


def test_crossfit_trains_on_and_predicts_each_non_test_image_once(patch_run):
    run, _ = patch_run
    rows = read_csv(run.folder / "split.csv")
    assert {row["split"] for row in rows} == {"train", "test"}
    train_paths = sorted(row["path"] for row in rows if row["split"] == "train")
    assert sorted(row["path"] for row in read_csv(run.folder / "out_of_fold.csv")) == train_paths
    assert len(read_csv(run.folder / "suspect_labels.csv")) == 48
    assert run.metrics["test"]["accuracy"] == 1
    assert "apache-2.0" in run.report.read_text(encoding="utf-8")


def test_crossfit_reports_train_accuracy_of_final_model(patch_run):
    run, _ = patch_run
    assert float(read_csv(run.folder / "history.csv")[-1]["train_accuracy"]) == 1
    assert "<b>100.0%</b> on training images" in run.report.read_text(encoding="utf-8")


def test_run_and_export_reproduce_stored_predictions(patch_run, tmp_path):
    run, _ = patch_run
    rows = read_csv(run.folder / "predictions.csv")
    export = visionkit.export(run, tmp_path / "a.onnx")
    assert export.checked_on == "out-of-fold"
    for model in (run, export):
        predictions = visionkit.load(model).predict([row["path"] for row in rows])
        assert [p.probabilities["spot"] for p in predictions] == pytest.approx(
            [float(r["p_spot"]) for r in rows], abs=1e-3
        )


def test_prediction_is_independent_of_image_count(patch_run, monkeypatch):
    monkeypatch.setattr("visionkit.models.backbones.feature_extractors.has_cpu_bfloat16", lambda: True)
    images = make_spot_images(256, seed=1)[0]
    predictor = visionkit.load(patch_run[0])
    expected = [predictor.embed([image])[0] for image in images[:3]]
    np.testing.assert_allclose(predictor.embed(images)[:3], expected, atol=1e-3, rtol=1e-4)


@pytest.mark.usefixtures("short_patch_training")
def test_reported_test_predictions_do_not_use_bfloat16_features(patch_run, tmp_path, monkeypatch):
    monkeypatch.setattr("visionkit.models.backbones.feature_extractors.has_cpu_bfloat16", lambda: True)
    run = visionkit.train(patch_run[1], tmp_path / "run", model="dinov2_patches", image_size=28, epochs=1)
    rows = read_csv(run.folder / "predictions.csv")
    predictions = visionkit.load(run).predict([row["path"] for row in rows])
    expected = [prediction.probabilities["spot"] for prediction in predictions]
    assert [float(row["p_spot"]) for row in rows] == pytest.approx(expected, abs=1e-4)


def test_heatmap_peak_is_near_spot(patch_run):
    predictor = visionkit.load(patch_run[0])
    images, _, corners = make_spot_images(12, seed=2)
    for image, corner in zip(images[1::2], corners[1::2], strict=True):
        heatmap = predictor.explain(image, "spot")[1]
        peak = np.array(np.unravel_index(heatmap.argmax(), heatmap.shape)) * 96 / 112
        assert np.abs(peak - corner - 6).max() < 24


@use_short_training
def test_crossfit_is_reproducible_and_resume_rejects_changed_data(patch_run, make_photos, tmp_path):
    run, data = patch_run
    incomplete_run = shutil.copytree(run, tmp_path / "broken")
    for name in (
        "model.safetensors",
        "metrics.json",
        "split.csv",
        "images.json",
        "history.csv",
        "report.html",
    ):
        (incomplete_run / name).unlink()
    for name in ("predictions.csv", "out_of_fold.csv", "suspect_labels.csv", "findings.csv"):
        (incomplete_run / name).unlink()
    repeated_run = visionkit.train(
        run.folder / "split.csv", tmp_path / "again", recipe=run.folder / "recipe.toml"
    )
    resumed_run = visionkit.train(data, incomplete_run, resume=True)
    assert resumed_run.leaderboard == run.leaderboard
    (entry,) = repeated_run.leaderboard
    assert (entry.candidate, entry.loss) == ("dinov2_patches", None)
    assert (entry.score, entry.held_out) == (run.leaderboard[0].score, run.metrics["data"]["train"])
    for other_run in (repeated_run, resumed_run):
        assert (other_run.folder / "model.safetensors").read_bytes() == (
            run.folder / "model.safetensors"
        ).read_bytes()
    with pytest.raises(TrainingError, match="the data"):
        visionkit.train(make_photos(tmp_path / "other", size=72), incomplete_run, resume=True)


@use_short_training
def test_update_learns_correction_and_new_class(patch_run, make_photos, tmp_path):
    run, _ = patch_run
    new_data = make_photos(tmp_path / "new", ["red"], count_per_class=3, size=96)
    relabelled_path = next(
        r["path"]
        for r in read_csv(run.folder / "split.csv")
        if (r["label"], r["split"]) == ("plain", "train")
    )
    (new_data / "spot").mkdir()
    shutil.copy(relabelled_path, new_data / "spot")
    child = visionkit.update(run, new_data, tmp_path / "child")
    unseen_data = make_photos(tmp_path / "fresh", ["red"], count_per_class=2, size=96, seed=1)
    assert [
        prediction.label for prediction in visionkit.load(child).predict([relabelled_path, unseen_data])
    ] == [
        "spot",
        "red",
        "red",
    ]
    assert child.metrics["update"]["old_test"]["n"] == run.metrics["test"]["n"]


@use_short_training
@pytest.mark.parametrize(
    ("model", "epochs"), [("mobilenet_v3", 1), ("mobilenet_patches", None), ("dinov2_patches", None)]
)
def test_prune_refits_head_or_fine_tunes_when_epochs_is_set(model, epochs, patch_run, tmp_path):
    run = visionkit.train(
        patch_run[1], tmp_path / "run", model=model, image_size=64, settings={"crossfit": True}
    )
    settings = {"stages.0.passes": 1} if epochs else {}
    child = visionkit.prune(run, tmp_path / "child", keep=0.7, epochs=epochs, settings=settings)
    operations = child.metrics["prune"]["operations"]
    assert operations["after"] <= 0.7 * operations["before"]
    assert bool(child.metrics["data"]["val"]) == bool(epochs)
    assert epochs or child.metrics["val"]["accuracy"] >= 0.9
    rows = read_csv(child.folder / "predictions.csv")
    predictions = visionkit.load(child).predict([row["path"] for row in rows])
    assert [prediction.label for prediction in predictions] == [row["predicted"] for row in rows]


@use_short_training
def test_layout_head_learns_a_position_and_matches_the_model():
    images = make_spot_images(80)[0][::2]
    labels = np.arange(len(images)) % 2
    images[::2, 28:44, 28:44] = 255
    images[1::2, 52:68, 52:68] = 255
    data = ImageDataset(images, labels)
    job = create_job(data, candidates=["dinov2_small_probe"], **{"preprocessing.size": 80})
    [member_fit] = job.fit_result.member_fits
    layout_head = member_fit.heads[-1]
    train_indices = job.data.splits["train"]
    assert (layout_head.logits.argmax(1) == job.data.labels[train_indices]).mean() > 0.95
    features = extract_features(job)
    logits = features[:, layout_head.columns] @ layout_head.weight.T + layout_head.bias
    assert (logits.argmax(1) == job.data.labels[train_indices]).mean() > 0.95
    assert job.model.select_embedding(torch.from_numpy(features)).shape[1] == layout_head.columns.start


@use_short_training
def test_out_of_fold_predictions_have_no_label_leakage():
    images, labels, _ = make_spot_images(40)
    job = create_job(
        ImageDataset(images, labels).resplit(test=0.0),
        **{"model": "mobilenet_patches", "preprocessing.size": 64},
    )
    predictions = job.fit_result.out_of_fold
    shuffled_labels = np.random.default_rng(0).permutation(labels)
    shuffled_data = ImageDataset(images, shuffled_labels).resplit(test=0.0).merge_train_and_val()
    shuffled_predictions = crossfit_head(dataclasses.replace(job, data=shuffled_data)).out_of_fold
    assert np.mean(predictions.logits.argmax(1) == labels[predictions.indices]) > 0.9
    assert (
        np.mean(shuffled_predictions.logits.argmax(1) == shuffled_labels[shuffled_predictions.indices]) < 0.7
    )


@use_short_training
def test_tiny_dataset_trains_on_all_images_and_reports_cross_validated_score(make_photos, tmp_path):
    run = visionkit.train(
        make_photos(tmp_path / "data", count_per_class=5, size=72), tmp_path / "run", recipe="small"
    )
    assert (run.metrics["data"]["train"], run.metrics["test"]["n"]) == (10, 10)
    assert all("cross-validated" in line for line in run.summary().splitlines() if "interval" in line)
    one_shot_run = visionkit.train(
        make_photos(tmp_path / "two", count_per_class=1, size=72), tmp_path / "one", recipe="small"
    )
    assert one_shot_run.metrics["test"] is None
    assert [prediction.label for prediction in visionkit.load(one_shot_run).predict(tmp_path / "two")] == [
        "green",
        "red",
    ]


def test_search_stops_when_first_candidate_meets_target(make_photos, tmp_path):
    data = visionkit.datasets.open_data(make_photos(tmp_path, count_per_class=90, size=72)).resplit(test=0.0)
    recipe = create_job(data).recipe
    assert recipe.model.name == "mobilenet_v3"
    assert "DINOv2" not in " ".join(recipe.reasons)


@use_short_training
def test_search_keeps_lower_cost_model_without_significant_improvement():
    data = ImageDataset(make_spot_images(80)[0][::2], np.arange(40) % 2)
    job = create_job(data, "small", **{"preprocessing.size": 64})
    assert job.recipe.model.name == "mobilenet_v3"
    baseline, *other_entries = job.leaderboard
    comparisons = re.findall(
        r"does not replace .* is (\w+) by (\d+\.\d+).* standard error of (\d+\.\d+)",
        "\n".join(job.recipe.reasons),
    )
    assert len(comparisons) == 2  # without and with augmented views
    for entry, (direction, difference, standard_error) in zip(other_entries, comparisons, strict=True):
        reduction = float(difference) if direction == "lower" else -float(difference)
        assert reduction == pytest.approx(baseline.loss - entry.loss, abs=2e-4)
        assert reduction <= float(standard_error)


def test_search_reports_skipped_offline_or_over_budget_candidate(monkeypatch):
    data = ImageDataset(*make_spot_images(20)[:2])
    monkeypatch.setitem(plans.CANDIDATES_BY_PLAN, "auto", ["mobilenet_probe", "dinov2_small_probe"])
    original_load = timm_source.load_hub_weights

    def load_except_dinov2(repository, name):
        if "dinov2" in repository:
            raise ModelError("Cannot download the weights. Check the connection.")
        return original_load(repository, name)

    monkeypatch.setattr(timm_source, "load_hub_weights", load_except_dinov2)
    assert "Cannot download" in " ".join(create_job(data).recipe.reasons)
    monkeypatch.setattr(selection, "_CPU_OPERATION_BUDGET", 1e9)
    assert "exceed its compute budget" in " ".join(create_job(data).recipe.reasons)


@pytest.mark.usefixtures("short_patch_training", "full_transformer")
def test_plans_preserve_aspect_ratio_and_bound_operation_count():
    job = create_job(ImageDataset(*make_spot_images(20, size=(80, 320))[:2]), candidates=["mobilenet_probe"])
    height, width, _ = job.preprocessing.shape
    assert width / height == pytest.approx(4, rel=0.1)
    for name in plans.CANDIDATES_BY_PLAN["best"]:
        candidate = visionkit.build("candidate", name)
        with NanInitMode():
            model = visionkit.build(
                "model", candidate.model, num_classes=100, pretrained=False, **candidate.options
            )
        assert count_operations(model, torch.zeros(1, 3, 224, 224)) <= 1.05 * candidate.operation_count
        assert name not in plans.CANDIDATES_BY_PLAN["small"] or candidate.operation_count < 0.5e9


@use_short_training
def test_best_plan_increases_resolution_for_small_objects_and_auto_suggests_it(monkeypatch):
    rng = np.random.default_rng(0)
    labels = np.arange(30) % 2
    images = rng.integers(90, 150, (30, 448, 448), np.uint8)
    for image, (top, left) in zip(images[1::2], rng.integers(0, 440, (15, 2)), strict=True):
        image[top : top + 2, left : left + 2] = 255
    data = ImageDataset(images, labels).resplit(test=0.0, duplicates="exact")
    monkeypatch.setattr("visionkit.search.frozen_candidates._MIN_DOWNSCALE_FACTOR", 2)
    monkeypatch.setitem(plans.CANDIDATES_BY_PLAN, "auto", ["mobilenet_probe"])
    monkeypatch.setitem(plans.CANDIDATES_BY_PLAN, "best", ["mobilenet_probe", "high_resolution_probe"])
    assert "try --recipe best" in create_job(data).recipe.reasons[-1]
    job = create_job(data, "best")
    assert job.preprocessing == dataclasses.replace(Preprocessing(), size=448)
    assert job.fit_result.history[-1]["val_accuracy"] >= 0.9


@use_short_training
def test_operating_point_warning_reports_required_positive_count(patch_run, tmp_path, capsys):
    settings = {"operating_point": {"positive": "spot", "sensitivity": 0.95}, "preprocessing.size": 64}
    run = visionkit.train(patch_run[1], tmp_path / "run", recipe="small", settings=settings)
    assert "It requires 45 independent positive images" in capsys.readouterr().err
    threshold = json.loads((run.folder / "model.json").read_text())["operating_point"]["threshold"]
    assert all(
        float(r["p_spot"]) >= threshold
        for r in read_csv(run.folder / "out_of_fold.csv")
        if r["label"] == "spot"
    )


def test_crossfit_rejects_unsupported_settings(photos, tmp_path):
    with pytest.raises(OptionError, match="excludes `augmentations`"):
        read_recipe({"crossfit": True, "augmentations": [{"name": "flip"}]})
    with pytest.raises(OptionError, match="linear head"):
        visionkit.train(
            photos, tmp_path / "run", recipe={"crossfit": True, "model": {"name": "simple_convnet"}}
        )
    stored_recipe = {
        "plan": "auto",
        "crossfit": True,
        "model": {"name": "mobilenet_v3"},
        "stages": [{"name": "head"}],
    }
    assert read_recipe(stored_recipe, {"epochs": 5}).is_unplanned


@use_short_training
def test_empty_class_does_not_affect_calibration(tmp_path):
    images, labels, _ = make_spot_images(60)
    confidences = []
    for classes in (["plain", "spot"], ["plain", "spot", "unused"]):
        data = ImageDataset(images, labels, classes=classes)
        run = visionkit.train(data, tmp_path / classes[-1], model="mobilenet_patches", image_size=64)
        confidences.append(
            np.mean([prediction.confidence for prediction in visionkit.load(run).predict(images)])
        )
    assert confidences[1] == pytest.approx(confidences[0], abs=0.03)


@pytest.mark.parametrize("setting", [{"crossfit": False}, {"mirror_average": True}])
def test_patch_model_trains_in_stages_when_settings_require_it(setting):
    data = ImageDataset(*make_spot_images(40)[:2])
    job = create_job(data, **{"model": "mobilenet_patches", "preprocessing.size": 64, "epochs": 2, **setting})
    assert (job.recipe.crossfit, len(job.data.splits["val"]) > 0) == (False, True)


@use_short_training
def test_crossfit_applies_epochs_to_patch_head_and_rejects_it_for_linear_head():
    data = ImageDataset(*make_spot_images(40)[:2])
    settings = {"crossfit": True, "epochs": 2, "preprocessing.size": 64}
    job = create_job(data, "small", **settings)
    assert [row["stage"] for row in job.fit_result.history] == ["patch head", "patch head", "head"]
    with pytest.raises(OptionError, match="epochs has no effect"):
        create_job(data, model="resnet18", **settings)


def test_near_duplicates_across_folds_are_not_scored(monkeypatch):
    data = ImageDataset(*make_spot_images(40)[:2]).resplit(test=0.0, duplicates="exact").merge_train_and_val()
    job = TrainingJob(read_recipe({}), data, None, None, CPU)
    folds = FoldAssignment.from_job(job).folds
    pair = [0, int(np.argmax(folds != folds[0]))]
    cross_fold_duplicates = dataclasses.replace(
        data.duplicate_index.find_duplicates("exact"), pairs=np.array([pair])
    )
    monkeypatch.setattr(data.duplicate_index, "find_duplicates", lambda _: cross_fold_duplicates)
    assert np.flatnonzero(~FoldAssignment.from_job(job).holdout_mask).tolist() == pair


@use_short_training
def test_operating_point_requires_held_out_images(tmp_path):
    images, labels, _ = make_spot_images(12)
    settings = {"operating_point.positive": "1", "operating_point.sensitivity": 0.9}
    with pytest.raises(DataError, match="both positive and negative"):
        visionkit.train(
            ImageDataset(images, labels, groups=labels),
            tmp_path,
            recipe="small",
            image_size=64,
            settings=settings,
        )


def test_update_supports_parent_without_test_split(make_photos, tmp_path):
    old_data = make_photos(tmp_path / "old", ["red", "green"], count_per_class=8, size=72)
    run = visionkit.train(
        old_data, tmp_path / "run", model="mobilenet_v3", image_size=64, settings={"crossfit": True}
    )
    new_data = make_photos(tmp_path / "new", ["blue"], count_per_class=24, size=72, seed=1)
    make_photos(new_data, ["red"], count_per_class=6, size=72, seed=2)
    tracked_parent = ParentRun(
        run.folder, RunDirectory(tmp_path / "tracked"), {"callbacks": [{"name": "mlflow"}]}
    )
    assert should_crossfit(tracked_parent, ignore_overrides=False)
    assert visionkit.update(run, new_data, tmp_path / "refitted").metrics["test"]["n"] == 46
    fine_tuned_run = visionkit.update(run, new_data, tmp_path / "tuned", epochs=2)
    rows = [row for row in read_csv(fine_tuned_run.folder / "split.csv") if row["split"] == "val"]
    assert {row["label"] for row in rows} == {"red", "green", "blue"}
    assert not any(str(new_data / "red") in row["path"] for row in rows)
