"""Test transfer learning from a parent run's backbone (`train --model RUN`)."""

import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

import visionkit
from visionkit.errors import ModelError, OptionError, UnknownNameError
from visionkit.runs import RunDirectory, RunFile

FAST_SETTINGS = {"split.duplicates": "exact"}


def load_weights(run, prefix):
    state_dict = safetensors.torch.load(RunDirectory(run.folder).read_weights())
    return {name: tensor for name, tensor in state_dict.items() if name.startswith(prefix)}


def read_content_hashes(run, *splits):
    return {
        image.content_hash for image in RunDirectory(run.folder).read_index().images if image.split in splits
    }


def test_new_task_reuses_parent_backbone_and_verifies_checksum(trained_run, make_multilabel_table, tmp_path):
    parent_directory = shutil.copytree(trained_run, tmp_path / "parent")
    table = make_multilabel_table(tmp_path / "findings", 40)
    run = visionkit.train(
        table, tmp_path / "run", model=parent_directory, settings=FAST_SETTINGS | {"model.freeze": True}
    )

    torch.testing.assert_close(
        load_weights(run, "backbone"), load_weights(trained_run, "backbone"), rtol=0, atol=0
    )
    assert visionkit.load(run).preprocessing == visionkit.load(trained_run).preprocessing
    assert run.metrics["test"]["mean_average_precision"] > 0.8

    shutil.copytree(run, parent_directory, dirs_exist_ok=True)
    with pytest.raises(ModelError, match=r"do not match the recipe's backbone\.checksum"):
        visionkit.train(table, tmp_path / "rerun", recipe=run.folder / RunFile.RECIPE)
    shutil.rmtree(parent_directory)
    assert visionkit.load(run).predict(table.parent / "0.png")[0].labels is not None


def test_parent_training_images_are_excluded_from_test_split(trained_run, photos, tmp_path, cli):
    arguments = ("train", photos, "--model", trained_run.folder, "--epochs", 1, "--set", "split.test=0.6")
    for extra_arguments in ((), ("--resume",)):
        exit_code, _, stderr = cli(*arguments, "--out", tmp_path / "run", *extra_arguments)
        assert exit_code == 0, stderr
    test_hashes = {
        image.content_hash
        for image in RunDirectory(tmp_path / "run").read_index().images
        if image.split == "test"
    }
    assert test_hashes
    assert not test_hashes & read_content_hashes(trained_run, "train", "val")
    assert "folds cannot score" in cli(*arguments, "--out", tmp_path / "folds", "--folds", 2)[2]


def test_parent_intensity_window_is_inherited_unless_saturated(tmp_path):
    def generate_scans(seed, min_intensity):
        values = np.random.default_rng(seed).integers(
            min_intensity, min_intensity + 900, (16, 8, 8), np.uint16
        )
        return values, np.arange(16) % 2

    options = {"epochs": 1, "settings": FAST_SETTINGS}
    parent = visionkit.train(generate_scans(0, 100), tmp_path / "first", model="compact_convnet", **options)
    child = visionkit.train(generate_scans(1, 150), tmp_path / "second", model=parent, **options)
    assert visionkit.load(child).preprocessing == visionkit.load(parent).preprocessing
    with pytest.raises(OptionError, match="window=auto"):
        visionkit.train(generate_scans(2, 30_000), tmp_path / "third", model=parent, **options)


def test_train_rejects_nonexistent_parent_run(photos, tmp_path):
    with pytest.raises(UnknownNameError, match=r"neither a model name.*nor an existing run"):
        visionkit.train(photos, tmp_path / "run", model="runs/nothing")
