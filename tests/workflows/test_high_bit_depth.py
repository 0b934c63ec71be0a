import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import visionkit
from visionkit.datasets import ImageDataset, open_data
from visionkit.deploy.server.service import PredictionService
from visionkit.errors import OptionError
from visionkit.runs import RunDirectory
from visionkit.utils.csv_files import read_csv
from visionkit.web.limits import Limits

TRAIN_OPTIONS = {"epochs": 5, "batch_size": 8}


def make_texture(rng, *shape):
    return rng.random((4, 4, *shape)).repeat(4, axis=0).repeat(4, axis=1)


def write_thermal_images(directory, count_per_class=30, seed=0, hot_level=31_500):
    rng = np.random.default_rng(seed)
    for name, level in (("cool", 29_500), ("hot", hot_level)):
        (directory / name).mkdir(parents=True)
        for index in range(count_per_class):
            Image.fromarray((level + 600 * make_texture(rng)).astype(np.uint16)).save(
                directory / name / f"{index}.png"
            )
    return directory


def read_window(run):
    return RunDirectory(run).read_model_card().preprocessing.window


def compute_accuracy(model, directory):
    predictions = visionkit.load(model).predict(directory)
    return np.mean([f"{prediction.label}" in Path(prediction.path).parent.name for prediction in predictions])


@pytest.fixture(scope="module")
def thermal_directory(tmp_path_factory):
    return write_thermal_images(tmp_path_factory.mktemp("thermal"))


@pytest.fixture(scope="module")
def run(thermal_directory, tmp_path_factory):
    return visionkit.train(
        thermal_directory, tmp_path_factory.mktemp("runs") / "run", folds=2, **TRAIN_OPTIONS
    ).folder


def test_window_applies_to_prediction_evaluation_and_folds(run, tmp_path):
    new_data = write_thermal_images(tmp_path / "new", count_per_class=5, seed=1)
    assert compute_accuracy(run, new_data) == 1
    assert visionkit.evaluate(run, new_data, out=tmp_path / "scores").metrics["test"]["accuracy"] == 1
    assert str(read_window(run)[0]) in (run / "recipe.toml").read_text().splitlines()[0]
    assert read_window(run / "folds/1") != read_window(run / "folds/2")


def test_intensity_outside_window_is_out_of_distribution(run, tmp_path, capsys):
    new_data = write_thermal_images(tmp_path / "new", count_per_class=3, seed=1, hot_level=40_000)
    predictions = visionkit.load(run).predict(new_data / "hot")
    assert {(prediction.label, prediction.unfamiliar) for prediction in predictions} == {("hot", True)}
    visionkit.evaluate(run, new_data, out=tmp_path / "scores")
    assert "3 of 6 images have values outside the model's intensity window" in capsys.readouterr().err


@pytest.fixture
def format_1_run(run, tmp_path):
    """Copy the run and remove `window` from its model card, as in format 1."""
    directory = shutil.copytree(run, tmp_path / "old")
    model_card = json.loads((directory / "model.json").read_text())
    del model_card["preprocessing"]["window"]
    (directory / "model.json").write_text(json.dumps(model_card))
    return directory


def test_update_preserves_window_or_format_1_scaling(run, format_1_run, tmp_path):
    new_data = write_thermal_images(tmp_path / "new", count_per_class=2, seed=1, hot_level=31_900)
    assert read_window(visionkit.update(run, new_data, tmp_path / "a", epochs=1).folder) == read_window(run)
    assert (
        read_window(visionkit.update(format_1_run, new_data, tmp_path / "b", epochs=1).folder) == "format 1"
    )


def test_format_1_model_reads_first_page_of_tiff_stack(format_1_run, tmp_path):
    pages = write_thermal_images(tmp_path / "pages", count_per_class=3, seed=1)
    for file in pages.glob("*/*.png"):
        page = np.array(Image.open(file))
        stack_path = tmp_path / "stacks" / file.relative_to(pages)
        stack_path.parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(
            stack_path.with_suffix(".tif"), np.stack([page, page.T]), imagej=True, metadata={"axes": "ZYX"}
        )
    evaluations = (visionkit.evaluate(format_1_run, tmp_path / name).folder for name in ("pages", "stacks"))
    page_probabilities, stack_probabilities = (
        [row["p_hot"] for row in read_csv(path / "predictions.csv")] for path in evaluations
    )
    assert len(page_probabilities) == 6
    assert stack_probabilities == page_probabilities
    updated = visionkit.update(format_1_run, tmp_path / "stacks", tmp_path / "new", epochs=1).folder
    assert sum(row["path"].endswith(".tif") for row in read_csv(updated / "split.csv")) == 6
    assert visionkit.evaluate(updated, tmp_path / "stacks").metrics["data"]["unreadable"] == 0


@pytest.mark.parametrize("window_setting", ["auto", "format 1"])
def test_resume_preserves_intensity_scaling(thermal_directory, tmp_path, monkeypatch, window_setting):
    with monkeypatch.context() as patch:
        patch.setattr("visionkit.pipeline.execution.calibrate_model", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            visionkit.train(
                thermal_directory,
                tmp_path / "run",
                epochs=1,
                settings={"preprocessing.window": window_setting},
            )
    recipe = tmp_path / "run/recipe.toml"
    recipe.write_text(recipe.read_text().replace('window = "format 1"', ""))
    window = read_window(visionkit.train(thermal_directory, tmp_path / "run", resume=True).folder)
    assert 29_500 <= window[0].black[0] < 29_600 if window_setting == "auto" else window == "format 1"


def test_recipe_sets_and_validates_window(thermal_directory, tmp_path, capsys):
    settings = {"preprocessing.window": [29_000, 33_000]}
    run_directory = visionkit.train(thermal_directory, tmp_path / "a", epochs=1, settings=settings).folder
    assert "as specified: 29000 to 33000" in capsys.readouterr().err
    visionkit.train(thermal_directory, run_directory, resume=True, settings=settings)
    assert "window = [\n    29000,\n    33000,\n]" in (run_directory / "recipe.toml").read_text()
    with pytest.raises(OptionError, match=r"preprocessing\.window"):
        visionkit.train(thermal_directory, tmp_path / "b", settings={"preprocessing.window": [2, 1]})


def test_engine_fits_window_on_train_split_and_stores_it_in_model(thermal_directory):
    data = open_data(thermal_directory)
    windows = []
    images = np.array([np.asarray(Image.open(path)) for path in data.paths])
    splits = np.where(np.arange(60) % 5, "train", "test")
    for shift in (9000, 0):
        shifted = images + np.where(splits == "test", shift, 0)[:, None, None]
        dataset = visionkit.build("dataset", "arrays", images=shifted, labels=data.labels, splits=splits)
        model = visionkit.build("model", "compact_convnet", num_classes=2, in_channels=1, image_size=16)
        engine = visionkit.Engine(model, batch_size=8, progress=False)
        engine.train(dataset.resplit(val=0.0, duplicates="exact"), 1)
        windows.append(engine.preprocessing.window)
    assert windows[0] == windows[1] != "auto"
    assert np.array_equal(visionkit.Engine(model, progress=False).predict(images), engine.predict(images))


@pytest.mark.parametrize(
    ("band_count", "options", "expected_channels"),
    [
        (2, {"photometric": "minisblack", "planarconfig": "contig"}, 2),
        (4, {"photometric": "rgb", "extrasamples": ["unspecified"]}, 4),
        (4, {"photometric": "rgb", "extrasamples": ["unassalpha"]}, 4),
        (3, {"photometric": "rgb"}, 3),
    ],
)
def test_tiff_bands_map_to_channels(tmp_path, band_count, options, expected_channels):
    paths = [tmp_path / f"{index}.tif" for index in range(3)]
    for path in paths:
        tifffile.imwrite(
            path, (make_texture(np.random.default_rng(0), band_count) * 200).astype(np.uint8), **options
        )
    assert ImageDataset(paths, [0, 1, 0]).store.channels == expected_channels


def test_alpha_is_excluded_from_channel_count(tmp_path):
    Image.new("RGBA", (8, 8), "red").save(tmp_path / "a.tif")
    assert ImageDataset([tmp_path / "a.tif"], [0]).store.channels == 3


def test_multiband_images_support_train_predict_export_and_serve(tmp_path, cli):
    rng = np.random.default_rng(0)
    for index in range(60):
        values = make_texture(rng, 5) * [3000, 3000, 3000, 30_000, 20]
        values[..., 4] += 60 * (index % 2)
        path = tmp_path / "fields" / ("dry", "wet")[index % 2] / f"{index}.tif"
        path.parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(path, values.astype(np.uint16), photometric="minisblack", planarconfig="contig")
    run = visionkit.train(tmp_path / "fields", tmp_path / "run", **TRAIN_OPTIONS).folder
    export = visionkit.export(run, tmp_path / "model.onnx").path
    assert compute_accuracy(run, tmp_path / "fields") == compute_accuracy(export, tmp_path / "fields") == 1
    assert cli("predict", run, path, "--grid", tmp_path / "grid.png", "--grad-cam", tmp_path / "maps")[0] == 0
    for model in (run, export):
        service = PredictionService(visionkit.load(model), None, Limits())
        image = service.decode_upload(path.read_bytes(), "a.tif")
        assert service.predictor.predict_decoded([image.image])[0][0].label == "wet"
        assert service.explain_image(path.read_bytes(), "a.tif", None)["image"]
