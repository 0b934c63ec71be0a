"""Tests for the file outputs of `predict`: long names, closed pipes and `--sort` validation."""

import os
import shutil
import sys

import pytest
from PIL import Image

from visionkit.cli import app
from visionkit.utils.csv_files import read_csv


def test_sort_rejects_directory_with_unrelated_images(cli, trained_run, photos, tmp_path):
    training_directory = shutil.copytree(photos, tmp_path / "photos")
    expected_files = set(training_directory.rglob("*"))
    status, _, error = cli("predict", trained_run.folder, photos / "red", "--sort", training_directory)
    assert (status, "--sort did not write" in error) == (1, True)
    assert set(training_directory.rglob("*")) == expected_files


def test_sort_reuses_output_directory_unless_modified(cli, trained_run, photos, tmp_path):
    for name in ("red", "green", "red"):
        assert cli("predict", trained_run.folder, photos / name / "0.png", "--sort", tmp_path)[0] == 0
    assert len([*tmp_path.glob("*/*")]) == 2
    shutil.copy(photos / "blue/1.png", next(tmp_path.glob("*/")))
    assert cli("predict", trained_run.folder, photos / "red/0.png", "--sort", tmp_path)[0] == 1


@pytest.mark.skipif(sys.platform == "win32", reason="exceeds MAX_PATH")
def test_predict_outputs_support_maximum_file_name_length(cli, trained_run, photos, tmp_path):
    for index in range(4):
        (directory := tmp_path / f"input/{index}").mkdir(parents=True)
        shutil.copy(photos / f"red/{index}.png", directory / f"{'é' * 125}x.png")
    table = tmp_path / f"{'t' * 251}.csv"
    options = ("--csv", table, "--sort", tmp_path / "sorted", "--grad-cam", tmp_path / "heatmaps")
    assert cli("predict", trained_run.folder, tmp_path / "input", *options)[0] == 0
    assert (
        len(read_csv(table))
        == len([*tmp_path.glob("sorted/*/*")])
        == len([*tmp_path.glob("heatmaps/*")])
        == 4
    )


def test_predict_writes_csv_when_sort_fails(cli, trained_run, photos, tmp_path):
    for name in ("red", "green", "blue", "_review"):
        (tmp_path / name).write_text("blocks the class directory")
    status, _, error = cli(
        "predict", trained_run.folder, photos / "red", "--sort", tmp_path, "--csv", tmp_path / "a.csv"
    )
    assert (status, "failed for 20" in error, len(read_csv(tmp_path / "a.csv"))) == (1, True, 20)


@pytest.mark.skipif(sys.platform == "win32", reason="a closed pipe raises a different exception on Windows")
def test_predict_writes_files_when_stdout_pipe_is_closed(trained_run, photos, tmp_path, monkeypatch):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    arguments = [
        "predict",
        trained_run.folder,
        photos,
        "--csv",
        tmp_path / "a.csv",
        "--sort",
        tmp_path / "sorted",
    ]
    with open(write_descriptor, "w", buffering=1, encoding="utf-8") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        app([*map(str, arguments)], standalone_mode=False)
    assert len(read_csv(tmp_path / "a.csv")) == len([*tmp_path.glob("sorted/*/*")]) == 60


def test_predict_reports_skipped_hidden_image_count(cli, trained_run, photos, tmp_path):
    (tmp_path / ".old").mkdir()
    for name in ("a.png", ".b.png", ".old/c.png", "._a.png", ".DS_Store"):
        shutil.copy(photos / "red/0.png", tmp_path / name)
    status, output, error = cli("predict", trained_run.folder, tmp_path)
    assert (status, len(output.splitlines()), "skipped 2 hidden images" in error) == (0, 1, True)


def test_multi_frame_file_is_flagged_in_every_output(cli, trained_run, photos, tmp_path):
    with Image.open(photos / "red/0.png") as image:
        image.save(tiff_path := tmp_path / "stack.tif", save_all=True, append_images=[image.rotate(90)])
    status, output, _ = cli(
        "predict", trained_run.folder, tiff_path, "--csv", tmp_path / "a.csv", "--sort", tmp_path / "sorted"
    )
    assert (status, "needs review: only the first frame" in output) == (0, True)
    [row] = read_csv(tmp_path / "a.csv")
    assert (row["needs_review"], row["review_reasons"].split("|")[0]) == ("True", "multi_frame")
    assert (tmp_path / "sorted/_review/stack.tif").is_file()
    assert '"review_reasons": ["multi_frame"' in cli("predict", trained_run.folder, tiff_path, "--json")[1]


@pytest.mark.parametrize("destination", ["sorted", "red/new"])
def test_sort_rejects_new_directory_inside_training_data(trained_run, photos, tmp_path, cli, destination):
    output_directory = shutil.copytree(photos, tmp_path / "photos") / destination
    status, _, error = cli("predict", trained_run.folder, photos / "red/0.png", "--sort", output_directory)
    assert status == 1
    assert "contains labelled images" in error
    assert not output_directory.exists()
