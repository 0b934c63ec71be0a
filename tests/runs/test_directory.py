import json
import re
import shutil

import numpy as np
import pytest
import safetensors.numpy

import visionkit
from visionkit.engine import Checkpoint, Engine
from visionkit.errors import ModelError, TrainingError
from visionkit.runs import directory

OPERATING_POINT_OPTIONS = {
    "epochs": 2,
    "settings": {"operating_point": {"positive": "red", "sensitivity": 0.9}},
}


@pytest.fixture
def interrupt_after_checkpoint(monkeypatch):
    """Raise `KeyboardInterrupt` after the first epoch checkpoint, until `monkeypatch.undo` is called."""
    original_on_save = Checkpoint.on_save

    def save_and_interrupt(self, state, moment):
        original_on_save(self, state, moment)
        if moment == "epoch":
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "on_save", save_and_interrupt)


@pytest.mark.parametrize("version", [1, 2])
def test_commands_reject_interrupted_run_until_resumed(
    interrupt_after_checkpoint, monkeypatch, cli, photos, tmp_path, version
):
    run = tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        visionkit.train(photos, run, **OPERATING_POINT_OPTIONS)
    monkeypatch.undo()
    if version == 1:
        model_card = json.loads((run / "model.json").read_text()) | {"format_version": 1}
        (run / "model.json").write_text(
            json.dumps({key: model_card[key] for key in model_card.keys() - {"finished", "checksums"}})
        )
    for command in (
        ["predict", run, photos],
        ["evaluate", run, photos],
        ["compare", run],
        ["export", run, "--out", tmp_path / "a.onnx"],
        ["update", run, photos, "--out", tmp_path / "next"],
        ["prune", run, "--out", tmp_path / "next"],
    ):
        exit_code, stdout, stderr = cli(*command)
        assert (exit_code, stdout, "not finished" in stderr and "--resume" in stderr) == (1, "", True), (
            command
        )
    assert visionkit.load(visionkit.train(photos, run, resume=True)).card.operating_point


def test_interrupted_engine_run_loads(interrupt_after_checkpoint, photos, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        Engine(
            visionkit.build("model", "compact_convnet", num_classes=3), callbacks=[Checkpoint(tmp_path)]
        ).train(photos)
    assert visionkit.load(tmp_path).predict(photos / "red" / "0.png")[0].label


def test_diverged_run_keeps_calibrated_model(photos, tmp_path):
    stages = [
        {"name": "stable", "epochs": 1},
        {"name": "divergent", "optimizer": {"name": "sgd", "lr": 1e30}},
    ]
    recipe = {"model": {"name": "simple_convnet"}, "epochs": 3, "stages": stages}
    with pytest.raises(TrainingError, match="loss became"):
        visionkit.train(photos, tmp_path, recipe=recipe)
    assert visionkit.load(tmp_path).card.detector


def corrupt_bytes(content, corruption):
    middle = len(content) // 2
    return content[:middle] + {"ones": b"\xff", "zeros": b"\0"}[corruption] * 4096 + content[middle + 4096 :]


@pytest.mark.parametrize("corruption", ["ones", "zeros", "replaced"])
def test_predict_rejects_weights_with_checksum_mismatch(cli, trained_run, photos, tmp_path, corruption):
    file = shutil.copytree(trained_run, tmp_path / "run") / "model.safetensors"
    if corruption == "replaced":
        safetensors.numpy.save_file(
            {name: np.ones_like(array) for name, array in safetensors.numpy.load_file(file).items()}, file
        )
    else:
        file.write_bytes(corrupt_bytes(file.read_bytes(), corruption))
    exit_code, stdout, stderr = cli("predict", file.parent, photos, "--json")
    assert (exit_code, stdout) == (1, "")
    assert "model.safetensors fails its checksum: it is corrupt or belongs to another run" in stderr


def test_corrupt_export_is_rejected_and_can_be_overwritten(cli, trained_run, photos, tmp_path):
    file = visionkit.export(trained_run, tmp_path / "a.onnx").path
    original_bytes = file.read_bytes()
    for corruption in ("ones", "zeros"):
        file.write_bytes(corrupt_bytes(original_bytes, corruption))
        exit_code, stdout, stderr = cli("predict", file, photos)
        assert (exit_code, stdout) == (1, "")
        assert re.search(r"a\.onnx (fails its checksum: it )?is corrupt", stderr)
    assert visionkit.export(trained_run, file).path.read_bytes() == original_bytes


def test_predict_rejects_nan_output_from_weights_without_checksum(trained_run, photos, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    (run / "model.json").write_text(
        json.dumps(json.loads((run / "model.json").read_text()) | {"checksums": []})
    )
    (run / "model.safetensors").write_bytes(corrupt_bytes((run / "model.safetensors").read_bytes(), "ones"))
    with pytest.raises(ModelError, match=r"model\.safetensors outputs NaN or infinity"):
        visionkit.load(run).predict(photos)


@pytest.mark.parametrize("write_count", [1, 2])
def test_weights_remain_readable_after_interrupted_write(trained_run, tmp_path, monkeypatch, write_count):
    run = directory.RunDirectory(shutil.copytree(trained_run, tmp_path / "run"))
    write_atomically = directory.write_atomically
    completed_writes = []
    old_weights = run.read_weights()

    def write_or_interrupt(*arguments):
        if len(completed_writes) == write_count:
            raise KeyboardInterrupt
        completed_writes.append(write_atomically(*arguments))

    monkeypatch.setattr(directory, "write_atomically", write_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run.write_model(run.read_model_card(), b"new")
    assert run.read_weights() == (old_weights, b"new")[write_count - 1]


@pytest.mark.parametrize("name", ["split.csv", "history.csv", "metrics.json", "out_of_fold.csv"])
def test_resume_does_not_overwrite_user_files(photos, tmp_path, name):
    (tmp_path / name).write_text("user data")
    with pytest.raises(TrainingError, match=name):
        visionkit.train(photos, tmp_path, resume=True)
    assert (tmp_path / name).read_text() == "user data"


def test_load_does_not_change_malloc_thresholds(trained_run, monkeypatch):
    from visionkit.utils import allocator

    allocator.raise_malloc_thresholds.cache_clear()
    visionkit.load(trained_run).predict(np.zeros((32, 32, 3), np.uint8))
    assert allocator.raise_malloc_thresholds.cache_info().misses == 0
