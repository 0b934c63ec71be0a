"""Test fine-tuning from a parent run's head (`train --model RUN --finetune`)."""

import numpy as np
import pytest
import safetensors.torch
import torch

import visionkit
from visionkit.errors import OptionError
from visionkit.recipes import components
from visionkit.recipes.loader import read_recipe
from visionkit.runs import RunDirectory, RunFile

FAST_SETTINGS = {"split.duplicates": "exact", "augmentations": []}


def read_weights(run):
    return safetensors.torch.load(RunDirectory(run.folder).read_weights())


def list_stages(run):
    return [row["stage"] for row in RunDirectory(run.folder).read_rows(RunFile.HISTORY)]


@pytest.fixture(scope="module")
def crossfit_run(photos, tmp_path_factory):
    settings = {"split.duplicates": "exact", "crossfit": True, "model.pretrained": False}
    output_directory = tmp_path_factory.mktemp("runs") / "parent"
    return visionkit.train(photos, output_directory, model="timm/test_vit", image_size=32, settings=settings)


def test_harmful_finetuning_returns_the_starting_model(trained_run, photos, tmp_path):
    run = visionkit.train(
        photos,
        tmp_path / "run",
        model=trained_run.folder,
        finetune=True,
        epochs=1,
        lr=1.0,
        settings=FAST_SETTINGS,
    )

    assert list_stages(run) == ["start", "fine-tune"]
    torch.testing.assert_close(read_weights(run), read_weights(trained_run), rtol=0, atol=0)


def test_crossfitted_head_is_refitted_and_recipe_replays(crossfit_run, photos, tmp_path, capsys):
    options = {"model": crossfit_run.folder, "finetune": True, "epochs": 1, "settings": FAST_SETTINGS}
    run = visionkit.train(photos, tmp_path / "run", **options)
    stderr = capsys.readouterr().err
    recipe = read_recipe(run.folder / RunFile.RECIPE)
    replayed_run = visionkit.train(photos, tmp_path / "replay", recipe=run.folder / RunFile.RECIPE)
    resumed_run = visionkit.train(photos, run.folder, resume=True, **options)

    assert "refitting it without them" in stderr
    assert "were used to fit" not in stderr
    assert (recipe.model.lora_rank, recipe.model.drop_path_rate, recipe.optimizer.lr) == (8, 0.1, 2e-4)
    assert not np.allclose(read_weights(run)["head.0.weight"], read_weights(crossfit_run)["head.0.weight"])
    torch.testing.assert_close(read_weights(replayed_run), read_weights(resumed_run), rtol=0, atol=0)

    reversed_backbone = recipe.backbone.replace_fields(classes=recipe.backbone.classes[::-1])
    model, _ = components.build_model(recipe.replace_fields(backbone=reversed_backbone), 3)
    assert torch.equal(model.head[0].weight.flip(0), read_weights(crossfit_run)["head.0.weight"])


def test_other_classes_get_a_new_head(crossfit_run, make_photos, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("visionkit.search.transfer._HEAD_STEPS", 1)
    data = make_photos(tmp_path / "data", ("warm", "cold"), seed=1)
    run = visionkit.train(
        data, tmp_path / "run", model=crossfit_run.folder, finetune=True, epochs=2, settings=FAST_SETTINGS
    )

    assert "A new head is fitted" in capsys.readouterr().err
    assert list_stages(run) == ["head", "fine-tune"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"crossfit": True}, "crossfit=True"),
        ({"model.freeze": True}, "freeze=True"),
        ({"model": "compact_convnet", "split.duplicates": "exact"}, "requires pretrained weights"),
    ],
)
def test_conflicting_settings_are_rejected(photos, tmp_path, settings, message):
    with pytest.raises(OptionError, match=message):
        visionkit.train(photos, tmp_path / "run", finetune=True, settings=settings)
