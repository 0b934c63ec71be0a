import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import visionkit
from visionkit.utils.csv_files import read_csv


def test_train_writes_results_to_stdout_and_progress_to_stderr(cli, photos, tmp_path):
    (tmp_path / "custom.toml").write_text(cli("recipe", "fashion_convnet")[1])
    options = ["--recipe", tmp_path / "custom.toml", "--epochs", 2, "--set", "optimizer.lr=0.02", "--resume"]
    status, stdout, stderr = cli("train", photos, "--out", tmp_path / "run", *options)
    assert status == 0
    assert stdout.splitlines()[-1] == f"Report: {tmp_path / 'run' / 'report.html'}"
    assert "2/2" in stderr
    assert "2/2" not in stdout
    assert read_csv(tmp_path / "run" / "history.csv")[0]["lr"] == "0.02"


def test_predict_continues_after_unreadable_file_and_exits_nonzero(cli, trained_run, photos, tmp_path):
    (tmp_path / "empty.jpg").touch()
    paths = [tmp_path / "empty.jpg", photos / "red" / "0.png", tmp_path / "missing.png"]
    options = ["--csv", tmp_path / "a.csv", "--grid", tmp_path / "grid.png", "--grad-cam", tmp_path / "maps"]
    status, stdout, _ = cli("predict", trained_run.folder, *paths, "--json", *options)
    empty_file_result, valid_result, missing_file_result = map(json.loads, stdout.splitlines())
    assert status == 1
    assert empty_file_result.keys() == missing_file_result.keys() == {"path", "error"}
    assert valid_result.keys() == {
        "path",
        "label",
        "confidence",
        "probabilities",
        "unfamiliar",
        "needs_review",
    }
    assert [row["label"] for row in read_csv(tmp_path / "a.csv")] == ["", "red", ""]
    assert Image.open(tmp_path / "maps" / "0-grad-cam.png").size == (32, 32)
    assert (tmp_path / "grid.png").stat().st_size


def test_predict_escapes_formula_and_unicode_labels_on_ascii_console(make_photos, tmp_path):
    data = make_photos(tmp_path / "data", ("=SUM(A1)", "猫 é"))
    run = visionkit.train(data, tmp_path / "run", epochs=1)
    command = [sys.executable, "-m", "visionkit", "predict", run.folder, data, "--csv", tmp_path / "a.csv"]
    process = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (process.returncode, len(process.stdout.splitlines())) == (0, 28)
    assert ",=SUM" not in (tmp_path / "a.csv").read_text(encoding="utf-8")
    assert {row["label"] for row in read_csv(tmp_path / "a.csv")} <= {"=SUM(A1)", "猫 é"}


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["train", "digitz", "--out", "run"], "Did you mean 'digits'"),
        (["train", "digits", "--out", "run", "--recipe", "bset"], "Did you mean 'best'"),
        (["train", "digits", "--out", "run", "--set", "epochs"], "KEY=VALUE"),
        (["train", "digits", "--out", "run", "--device", "gpu"], "cuda"),
        (["predict", "absent", "a.png"], "does not exist"),
        (["compare", "."], "not a finished run"),
        (["summary", "deep_convnet", "--image-size", "32"], "94"),
    ],
)
def test_invalid_arguments_print_error_and_write_no_files(
    arguments, expected_message, cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    status, stdout, stderr = cli(*arguments)
    assert (status, stdout) == (1, "")
    assert expected_message in stderr
    assert not list(tmp_path.iterdir())


def test_audit_prints_json_or_table(cli, photos):
    assert json.loads(cli("audit", photos, "--json")[1])["duplicates"] == []
    assert "60 readable images" in cli("audit", photos)[1]


@pytest.mark.parametrize(
    "options", [[], ["--recipe", "busi_resnet"], ["--set", "augmentations=[{name='warp'}]"]]
)
def test_preview_writes_nonuniform_image(options, cli, photos, tmp_path):
    assert cli("preview", photos, "--out", tmp_path / "p.png", *options)[0] == 0
    assert np.asarray(Image.open(tmp_path / "p.png")).std() > 20


def test_masks_command_validates_sorts_and_blends_masks(cli, make_photos, tmp_path):
    data = make_photos(tmp_path / "data", count_per_class=3)
    for image_path in sorted(data.glob("*/*.png"))[1:]:
        Image.new("1", (32, 32), 1).save(image_path.with_stem(f"{image_path.stem}_mask"))
    sort_directory = tmp_path / "sorted"
    blend_directory = tmp_path / "blended"
    options = ["--sort", sort_directory, "--blend", blend_directory, "--sheet", tmp_path / "mask_grid.png"]
    status, stdout, _ = cli("masks", data, *options)
    assert status == 0
    assert "5 of 6 images" in stdout
    assert "5 of 6 images" in cli("masks", sort_directory)[1]
    blended_image = visionkit.read_image(blend_directory / "red" / "0.png")
    original_image = visionkit.read_image(data / "red" / "0.png")
    assert np.abs(blended_image - (original_image / 2 + 127.5)).max() <= 1
    assert "not empty" in cli("masks", data, "--sort", sort_directory)[2]
