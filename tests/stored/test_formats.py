"""Test backward compatibility of stored formats. Never regenerate a `version_N` directory: add a new one."""

import base64
import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import visionkit
from visionkit.datasets import open_data
from visionkit.errors import ModelError
from visionkit.model_card import FORMAT_VERSION
from visionkit.runs.training_hashes import TrainingHashes
from visionkit.utils.csv_files import read_csv

VERSION_DIRECTORIES = sorted(Path(__file__).parent.glob("version_*"))


def generate_dataset():
    """Return the stored runs' training data: (80, 8, 8) images, labelled by their brighter half."""
    labels = np.arange(80) % 2
    images = (np.arange(80 * 64, dtype=np.int64) ** 3 % 9973 % 150).reshape(80, 8, 8).astype(np.uint8)
    images[labels == 0, :4] += 60
    images[labels == 1, 4:] += 60
    return images, np.array(["above", "below"])[labels]


def test_all_format_versions_have_fixtures():
    assert [directory.name for directory in VERSION_DIRECTORIES] == [
        f"version_{n + 1}" for n in range(FORMAT_VERSION)
    ]


@pytest.mark.parametrize("name", ["run", "pruned", "model.onnx"])
@pytest.mark.parametrize("version", VERSION_DIRECTORIES, ids=lambda path: path.name)
def test_stored_model_reproduces_stored_predictions(version, name):
    stored_predictions = json.loads((version / "answers.json").read_text())[name]
    images = [*generate_dataset()[0][:4], np.eye(8, dtype=np.uint8) * 255]
    for actual, expected in zip(
        visionkit.load(version / name).predict(images), stored_predictions, strict=True
    ):
        assert (actual.label, actual.unfamiliar) == (expected["label"], expected["unfamiliar"])
        assert actual.probabilities == pytest.approx(expected["probabilities"], abs=1e-4)


@pytest.mark.parametrize("version", VERSION_DIRECTORIES, ids=lambda path: path.name)
def test_stored_run_supports_compare_evaluate_resume_and_retrain(version, tmp_path):
    run = shutil.copytree(version / "run", tmp_path / "run")
    assert visionkit.compare(run, version / "pruned").n == 12
    metrics = visionkit.evaluate(run, generate_dataset()).metrics
    assert (metrics["test"]["n"], len(metrics["notes"])) == (12, 1)
    assert len(visionkit.train(generate_dataset(), run, resume=True).history) == 3
    assert (run / "model.safetensors").read_bytes() == (version / "run/model.safetensors").read_bytes()
    assert (
        len(visionkit.train(generate_dataset(), tmp_path / "rerun", recipe=run / "recipe.toml").history) == 3
    )


@pytest.mark.parametrize("version", VERSION_DIRECTORIES, ids=lambda path: path.name)
def test_stored_feedback_loads_as_dataset(version):
    assert open_data(version / "feedback").classes == ["above", "left/right"]


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("version", VERSION_DIRECTORIES, ids=lambda path: path.name)
def test_stored_run_keeps_test_split_after_update_and_export(version, shuffled, tmp_path):
    order = np.random.default_rng(0).permutation(80) if shuffled else np.arange(80)
    data = tuple(array[order] for array in generate_dataset())
    child = visionkit.update(
        version / "run", version / "feedback", tmp_path / "child", old_data=data, epochs=2
    )
    assert child.metrics["update"]["old_test"]["n"] == 12
    stored_accuracy = json.loads((version / "run/metrics.json").read_text())["test"]["accuracy"]
    assert child.metrics["update"]["old_test"]["before"]["accuracy"] == stored_accuracy
    test_paths = [row["path"] for row in read_csv(version / "run/predictions.csv")]
    for index, model in enumerate([child, visionkit.export(version / "run", tmp_path / "a.onnx", data=data)]):
        result = visionkit.evaluate(model, generate_dataset(), out=tmp_path / f"{index}")
        assert [row["path"] for row in read_csv(result.folder / "predictions.csv")] == test_paths


@pytest.mark.parametrize("version", VERSION_DIRECTORIES, ids=lambda path: path.name)
def test_evaluate_accepts_stored_export(version, tmp_path):
    metrics = visionkit.evaluate(version / "model.onnx", generate_dataset(), out=tmp_path).metrics
    has_training_hashes = version.name != "version_1"
    assert metrics["test"]["n"] == (12 if has_training_hashes else 80)
    assert ("no record" in metrics["notes"][0]) == (not has_training_hashes)


@pytest.mark.parametrize("version", VERSION_DIRECTORIES, ids=lambda path: path.name)
def test_export_of_stored_run_has_perceptual_hashes_only(version, tmp_path):
    export = visionkit.export(version / "run", tmp_path / "model.onnx", data=generate_dataset())
    assert visionkit.load(export).card.seen == visionkit.load(VERSION_DIRECTORIES[2] / "model.onnx").card.seen


def test_format_2_export_still_matches_group_ids():
    table = visionkit.load(VERSION_DIRECTORIES[1] / "model.onnx").card.seen
    digest = hashlib.sha256(f"{table['salt']}1234567".encode()).digest()[:8]
    training_hashes = TrainingHashes.from_table(table | {"groups": base64.b64encode(digest).decode()})
    assert training_hashes.match_groups(["1234567", "7654321"]) == [True, False]


def test_load_rejects_newer_format_version(tmp_path):
    run = shutil.copytree(VERSION_DIRECTORIES[-1] / "run", tmp_path / "run")
    model_card = json.loads((run / "model.json").read_text())
    (run / "model.json").write_text(
        json.dumps(model_card | {"format_version": FORMAT_VERSION + 1, "novel": 1})
    )
    with pytest.raises(ModelError, match="newer release"):
        visionkit.load(run)
