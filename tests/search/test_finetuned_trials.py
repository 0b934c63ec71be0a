"""Tests for runs in which the search selects a fine-tuned model, as an ensemble member or alone."""

import numpy as np
import pytest
import torch

import visionkit
from visionkit.datasets import ImageDataset
from visionkit.pipeline import execution, stages
from visionkit.recipes.loader import read_recipe
from visionkit.search.cost import CostModel
from visionkit.search.planner import plan_job
from visionkit.utils.csv_files import read_csv

OPTIONS = {"candidates": "mobilenet_probe,shallow_finetune", "image_size": 32}


def read_weights(run):
    return (run.folder / "model.safetensors").read_bytes()


def list_files(run):
    return sorted(str(path.relative_to(run.folder)) for path in run.folder.rglob("*"))


def assert_stored_predictions_match(run, model):
    rows = read_csv(run.folder / "predictions.csv")
    predictions = visionkit.load(model).predict([row["path"] for row in rows])
    expected = [float(row["p_red"]) for row in rows]
    assert [item.probabilities["red"] for item in predictions] == pytest.approx(expected, abs=1e-3)


def interrupt_second_epoch(_, state):
    if state.epoch == 1:
        raise KeyboardInterrupt


def raise_interrupt(*_, **__):
    raise KeyboardInterrupt


@pytest.fixture(scope="module")
def ensemble_run(search_photos, force_last_trial, tmp_path_factory):
    """A run that was interrupted while the search fine-tuned its last member, and then resumed."""
    run_path = tmp_path_factory.mktemp("ensemble")
    with force_last_trial():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(stages._JobMetadataCallback, "on_step_end", interrupt_second_epoch)
            with pytest.raises(KeyboardInterrupt):
                visionkit.train(search_photos, run_path, **OPTIONS)
        run = visionkit.train(search_photos, run_path, resume=True, **OPTIONS)
    assert len(read_recipe(run.folder / "recipe.toml").finetuned_members) == 1
    return run


@pytest.fixture(scope="module")
def staged_run(search_photos, force_last_trial, tmp_path_factory):
    with force_last_trial():
        options = OPTIONS | {"candidates": "shallow_finetune"}
        return visionkit.train(search_photos, tmp_path_factory.mktemp("staged"), **options)


def test_ensemble_predicts_explains_and_exports(ensemble_run, search_photos, tmp_path):
    assert_stored_predictions_match(ensemble_run, ensemble_run)
    assert_stored_predictions_match(ensemble_run, visionkit.export(ensemble_run, tmp_path / "model.onnx"))
    _, heatmap = visionkit.load(ensemble_run).explain(search_photos / "red/0.png")
    assert heatmap.max() > heatmap.min()


def test_report_notes_that_cross_validation_omits_finetuned_member(ensemble_run):
    summary = ensemble_run.report.read_text(encoding="utf-8").partition("<nav>")[0]
    assert "which were not cross-validated" in summary


def test_replay_equals_resumed_search(ensemble_run, search_photos, tmp_path):
    run = visionkit.train(search_photos, tmp_path, recipe=ensemble_run.folder / "recipe.toml")
    assert read_weights(run) == read_weights(ensemble_run)
    # Equal directory names mean that a run resumed after the search reuses the member's checkpoint.
    assert {*list_files(ensemble_run)} ^ {*list_files(run)} == {"leaderboard.json"}


def test_replay_applies_image_size_to_finetuned_member(ensemble_run, search_photos, tmp_path):
    run = visionkit.train(search_photos, tmp_path, recipe=ensemble_run.folder / "recipe.toml", image_size=16)
    assert_stored_predictions_match(run, run)


def test_model_selected_alone_is_staged_run_with_exact_replay(staged_run, search_photos, tmp_path):
    assert_stored_predictions_match(staged_run, staged_run)
    run = visionkit.train(search_photos, tmp_path, recipe=staged_run.folder / "recipe.toml")
    assert read_weights(run) == read_weights(staged_run)
    assert {*list_files(staged_run)} - {*list_files(run)} == {"leaderboard.json"}


def test_transfer_does_not_crossfit_on_images_that_trained_backbone(
    staged_run, search_photos, tmp_path, monkeypatch
):
    monkeypatch.setattr(execution, "fit_model", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        visionkit.train(search_photos, tmp_path, model=staged_run.folder)
    assert not read_recipe(tmp_path / "recipe.toml").crossfit


def test_blend_with_finetuned_member_scores_at_chance_on_random_labels(force_last_trial, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (120, 32, 32, 3), np.uint8)
    dataset = ImageDataset(images, np.arange(120) % 2).resplit(val=0.5, test=0.0, duplicates="exact")
    recipe = read_recipe("auto", {"candidates": OPTIONS["candidates"], "preprocessing.size": 32})
    with force_last_trial():
        job = plan_job(recipe, dataset, CostModel(torch.device("cpu")), tmp_path)
    validation = job.fit_result.validation
    assert np.array_equal(validation.indices, dataset.splits["val"])
    assert np.mean(validation.logits.argmax(1) == dataset.labels[validation.indices]) < 0.7
