"""Overwrite protection: a command replaces only its unmodified previous output of the same type."""

import os
import shutil
import sys

import pytest
from PIL import Image

from visionkit.annotation.manifest import ReviewManifest
from visionkit.annotation.rows import Annotation, ManifestRow
from visionkit.datasets.formats.manifests import list_manifest
from visionkit.datasets.options import DatasetOptions
from visionkit.utils.csv_files import read_csv, write_csv


@pytest.fixture
def commands(trained_run, photos, make_photos, tmp_path):
    """Return a mapping from an output file name to the CLI arguments that precede the output path."""
    masked_data = make_photos(tmp_path / "masked", count_per_class=1)
    image_path = photos / "red" / "0.png"
    Image.new("1", (32, 32), 1).save(masked_data / "red" / "0_mask.png")
    return {
        "predictions.csv": ["predict", trained_run.folder, image_path, "--csv"],
        "grid.png": ["predict", trained_run.folder, image_path, "--grid"],
        "audit.html": ["audit", photos, "--out"],
        "preview.png": ["preview", photos, "--out"],
        "mask_grid.png": ["masks", masked_data, "--sheet"],
        "comparison.csv": ["compare", trained_run.folder, "--csv"],
        "comparison.tex": ["compare", trained_run.folder, "--latex"],
    }


def test_commands_overwrite_only_previous_output_of_same_type(cli, commands, trained_run, photos, tmp_path):
    output_directory = tmp_path / "new" / "directory"
    for name, command in [*commands.items()] * 2:
        assert cli(*command, output_directory / name)[0] == 0, name
    unrelated_paths = [
        photos / "red" / "1.png",
        *(trained_run.folder / name for name in ("split.csv", "predictions.csv", "report.html")),
    ]
    for path in unrelated_paths:
        shutil.copy(path, output_directory / f"other {path.name}")
    original_contents = {path: path.read_bytes() for path in output_directory.iterdir()}
    for name, command in commands.items():
        for path in original_contents.keys() - {output_directory / name}:
            status, _, stderr = cli(*command, path)
            assert (status, "is not a previous" in stderr) == (1, True), (name, path)
    assert {path: path.read_bytes() for path in output_directory.iterdir()} == original_contents


@pytest.mark.parametrize("suffix", [".jpg", ".pdf", ".svg", ".tif", ".webp"])
def test_predict_overwrites_previous_grid_in_non_png_formats(cli, commands, tmp_path, suffix):
    assert [cli(*commands["grid.png"], tmp_path / f"a{suffix}")[0] for _ in range(2)] == [0, 0]


def test_predict_preserves_csv_with_edited_label(cli, commands, tmp_path):
    cli(*commands["predictions.csv"], table_path := tmp_path / "a.csv")
    [row] = read_csv(table_path)
    write_csv(table_path, row, [(row | {"label": "blue"}).values()])
    assert cli(*commands["predictions.csv"], table_path)[0] == 1
    assert read_csv(table_path)[0]["label"] == "blue"


@pytest.mark.parametrize("name", ["metrics.json", "predictions.csv", "report.html", "images.json"])
def test_evaluate_overwrites_only_previous_evaluation(cli, trained_run, photos, tmp_path, name):
    assert [cli("evaluate", trained_run.folder, photos, "--out", tmp_path)[0] for _ in range(2)] == [0, 0]
    (tmp_path / name).write_text("mine")
    assert cli("evaluate", trained_run.folder, photos, "--out", tmp_path)[0] == 1
    assert (tmp_path / name).read_text() == "mine"


def test_evaluate_rejects_file_as_output_directory_before_scoring(cli, trained_run, photos, tmp_path):
    (user_file := tmp_path / "user.csv").write_text("mine")
    status, _, stderr = cli("evaluate", trained_run.folder, photos, "--out", user_file)
    assert (status, "is not a directory" in stderr, "excluded" in stderr) == (1, True, False)


def test_recipe_command_preserves_edited_file(cli, tmp_path):
    recipe_path = tmp_path / "custom.toml"
    command = ("recipe", "fashion_convnet", "--out", recipe_path)
    assert cli(*command)[0] == cli(*command)[0] == 0
    assert recipe_path.read_text("utf-8") == cli(*command[:2])[1]
    recipe_path.write_text("epochs = 3")
    assert (cli(*command)[0], recipe_path.read_text()) == (1, "epochs = 3")


def test_commands_preserve_edited_output(cli, commands, tmp_path):
    for name, command in commands.items():
        output_path = tmp_path / name
        assert cli(*command, output_path)[0] == 0
        output_path.write_bytes(edited_content := output_path.read_bytes() + b"\n")
        status, _, stderr = cli(*command, output_path)
        assert (status, "delete the file" in stderr, output_path.read_bytes()) == (1, True, edited_content), (
            name
        )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux accepts non-UTF-8 file names")
def test_non_utf8_paths_round_trip_through_manifests(cli, make_photos, tmp_path):
    data = make_photos(tmp_path / os.fsdecode(b"M\xe4rz"), count_per_class=6)
    for index, name in enumerate([os.fsdecode(b"Pr\xfcfung"), "a\rb", "a\nb", r"\udcfc"]):
        (data / f"red/{index}.png").rename(data / f"red/{name}.png")
    assert cli("audit", data, "--clean", tmp_path / "clean.csv")[0] == 0
    options = ("--model", "compact_convnet", "--epochs", 1, "--image-size", 32, "--out", tmp_path / "run")
    assert cli("train", tmp_path / "clean.csv", *options)[0] == 0
    assert cli("predict", tmp_path / "run", data, "--csv", tmp_path / "predicted.csv")[0] == 0
    ReviewManifest(tmp_path / "review.csv").save(
        ManifestRow(path, Annotation((path.parent.name,), "labelled"), {}, 0) for path in data.glob("*/*")
    )
    expected_paths = set(data.glob("*/*"))
    assert {row.path for row in ReviewManifest(tmp_path / "review.csv").rows.values()} == expected_paths
    for table_name in ("clean.csv", "run/split.csv", "predicted.csv", "review.csv"):
        assert set(list_manifest(tmp_path / table_name, DatasetOptions()).paths) == expected_paths, table_name


def test_evaluate_preserves_edited_results_and_results_of_other_data(cli, trained_run, make_photos, tmp_path):
    first_data, other_data = (
        make_photos(tmp_path / str(seed), count_per_class=2, seed=seed) for seed in (1, 2)
    )
    output_directory = tmp_path / "results"
    assert cli("evaluate", trained_run.folder, first_data, "--out", output_directory)[0] == 0
    expected = {path: path.read_bytes() for path in output_directory.iterdir()}
    status, _, stderr = cli("evaluate", trained_run.folder, other_data, "--out", output_directory)
    assert (status, "other data" in stderr) == (1, True)
    assert {path: path.read_bytes() for path in output_directory.iterdir()} == expected
    for path in output_directory.glob("[!.]*"):
        path.write_bytes(expected[path] + b"\n")
        assert cli("evaluate", trained_run.folder, first_data, "--out", output_directory)[0] == 1
        assert path.read_bytes() == expected[path] + b"\n"
        path.write_bytes(expected[path])
