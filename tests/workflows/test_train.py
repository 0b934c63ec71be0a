import json
import re
import shutil
import tomllib
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
import torch
from PIL import Image

import visionkit
from visionkit.datasets import open_data
from visionkit.engine import Callback
from visionkit.errors import DataError, OptionError, TrainingError
from visionkit.models.backbones.downloads import load_hub_weights
from visionkit.registry import get_registry
from visionkit.utils.csv_files import read_csv, write_csv


def test_train_writes_consistent_run_files(trained_run):
    file_names = (
        "model.safetensors model.json recipe.toml split.csv history.csv predictions.csv report.html resume.pt"
    )
    assert all((trained_run.folder / name).is_file() for name in file_names.split())
    metrics = json.loads((trained_run.folder / "metrics.json").read_text())
    predictions = read_csv(trained_run.folder / "predictions.csv")
    assert metrics == trained_run.metrics
    assert metrics["test"]["n"] == len(predictions) == 9
    assert (
        metrics["test"]["accuracy"] == np.mean([row["label"] == row["predicted"] for row in predictions]) == 1
    )
    assert {"torch", "visionkit"} <= metrics["versions"].keys()
    assert len(read_csv(trained_run.folder / "history.csv")) == 8


def test_moved_run_reproduces_stored_predictions(trained_run, tmp_path):
    rows = read_csv(trained_run.folder / "predictions.csv")
    (tmp_path / "moved").mkdir()
    for name in ("model.json", "model.safetensors"):
        shutil.copy(trained_run.folder / name, tmp_path / "moved")
    predictions = visionkit.load(tmp_path / "moved").predict([row["path"] for row in rows])
    for row, prediction in zip(rows, predictions, strict=True):
        assert prediction.probabilities == pytest.approx(
            {c: float(row[f"p_{c}"]) for c in prediction.probabilities}, abs=1e-5
        )


@pytest.mark.parametrize("source_name", ["directory", "split.csv"])
def test_stored_recipe_reproduces_run(source_name, trained_run, photos, tmp_path):
    source = photos if source_name == "directory" else trained_run.folder / source_name
    repeated_run = visionkit.train(source, tmp_path / "again", recipe=trained_run.folder / "recipe.toml")
    for name in ("model.safetensors", "recipe.toml"):
        assert (repeated_run.folder / name).read_bytes() == (trained_run.folder / name).read_bytes()


def test_seed_changes_weights_but_not_split(trained_run, photos, tmp_path):
    reseeded_run = visionkit.train(photos, tmp_path / "other", epochs=8, batch_size=8, seed=1)
    assert (reseeded_run.folder / "split.csv").read_bytes() == (trained_run.folder / "split.csv").read_bytes()
    assert (reseeded_run.folder / "model.safetensors").read_bytes() != (
        trained_run.folder / "model.safetensors"
    ).read_bytes()


def test_train_rejects_existing_run_directory(trained_run, photos):
    original_contents = {path: path.read_bytes() for path in trained_run.folder.iterdir() if path.is_file()}
    with pytest.raises(TrainingError, match="already contains a run"):
        visionkit.train(photos, trained_run.folder)
    with pytest.raises(TrainingError, match="epochs was 8, and is now 9"):
        visionkit.train(photos, trained_run.folder, epochs=9, resume=True)
    assert {path: path.read_bytes() for path in original_contents} == original_contents


def test_model_is_independent_of_test_labels(trained_run, tmp_path):
    rows = read_csv(trained_run.folder / "split.csv")
    lines = [f"{r['path']},{'red' if r['split'] == 'test' else r['label']},{r['split']}" for r in rows]
    (tmp_path / "wrong.csv").write_text("\n".join(["path,label,split", *lines]))
    run = visionkit.train(tmp_path / "wrong.csv", tmp_path / "run", epochs=8, batch_size=8)
    assert run.metrics["test"]["accuracy"] == pytest.approx(1 / 3)
    for name in ("model.safetensors", "model.json"):
        assert (run.folder / name).read_bytes() == (trained_run.folder / name).read_bytes()


def test_train_skips_and_reports_unreadable_files(make_photos, tmp_path, capsys):
    directory = make_photos(tmp_path / "data")
    (directory / "red" / "empty.jpg").touch()
    run = visionkit.train(directory, tmp_path / "run", epochs=1)
    assert "empty.jpg" in capsys.readouterr().err
    assert "empty.jpg" in run.report.read_text()
    assert len(read_csv(run.folder / "split.csv")) == 28


def test_train_omits_test_score_for_tiny_dataset(make_photos, tmp_path):
    run = visionkit.train(make_photos(tmp_path / "data", count_per_class=2), tmp_path / "run", epochs=1)
    assert run.metrics["test"] is None
    assert "too few" in run.summary()


def test_train_rejects_single_class(make_photos, tmp_path):
    with pytest.raises(DataError, match="red"):
        visionkit.train(make_photos(tmp_path / "data", ("red",)), tmp_path / "run")


@pytest.fixture(scope="module")
def overlapping_classes():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, 900)
    images = rng.normal(110, 30, (900, 8, 8)) + (8 * labels + rng.normal(0, 6, 900))[:, None, None]
    return images.clip(0, 255).astype(np.uint8), labels


@pytest.mark.parametrize("class_selector", [{"positive": "2"}, {"negative": ["0"]}])
def test_operating_point_meets_validation_target_in_predict(class_selector, overlapping_classes, tmp_path):
    images, labels = overlapping_classes
    settings = {"operating_point": class_selector | {"sensitivity": 0.97}}
    run = visionkit.train(overlapping_classes, tmp_path / "run", epochs=2, settings=settings)
    val_indices = [
        int(r["path"].split("#")[1]) for r in read_csv(run.folder / "split.csv") if r["split"] == "val"
    ]
    positive_classes = ["2"] if "positive" in class_selector else ["1", "2"]
    predictions = [
        p
        for p, label in zip(
            visionkit.load(run).predict(images[val_indices]), labels[val_indices], strict=True
        )
        if str(label) in positive_classes
    ]
    assert np.mean([prediction.label in positive_classes for prediction in predictions]) >= 0.97
    assert (
        np.mean([max(p.probabilities, key=p.probabilities.get) in positive_classes for p in predictions])
        < 0.97
    )
    assert run.metrics["test"]["operating_point"]["positive"] == positive_classes


def test_operating_point_rejects_unknown_class_before_training(photos, tmp_path):
    with pytest.raises(OptionError, match="Did you mean 'red'"):
        visionkit.train(
            photos, tmp_path / "run", settings={"operating_point": {"positive": "redd", "sensitivity": 0.9}}
        )
    assert not (tmp_path / "run").exists()


def test_cross_validation_holds_out_each_image_once_and_detects_label_error(make_photos, tmp_path):
    directory = make_photos(tmp_path / "data", count_per_class=21)
    (directory / "red" / "0.png").rename(directory / "green" / "wrong.png")
    shutil.copy(directory / "red" / "1.png", directory / "red" / "copy.png")
    run = visionkit.train(directory, tmp_path / "run", epochs=5, folds=3)
    fold_by_path = {row["path"]: row["fold"] for row in read_csv(run.folder / "out_of_fold.csv")}
    assert len(fold_by_path) == 43
    assert fold_by_path[str(directory / "red" / "1.png")] == fold_by_path[str(directory / "red" / "copy.png")]
    assert read_csv(run.folder / "suspect_labels.csv")[0]["path"].endswith("wrong.png")
    summary = run.metrics["cross_validation"]
    assert summary["mean"]["accuracy"] == pytest.approx(
        np.mean([fold["accuracy"] for fold in summary["folds"]])
    )
    assert visionkit.load(run).predict(directory / "red" / "2.png")[0].label == "red"


def test_folds_exclude_user_specified_test_split(trained_run, tmp_path):
    run = visionkit.train(trained_run.folder / "split.csv", tmp_path / "run", epochs=1, folds=2)
    test_paths = {row["path"] for row in read_csv(run.folder / "predictions.csv")}
    for fold in "12":
        assert test_paths.isdisjoint(
            row["path"] for row in read_csv(run.folder / "folds" / fold / "split.csv")
        )
    assert len(read_csv(run.folder / "suspect_labels.csv")) == 60


def test_mask_blending_adds_caveat_and_requires_mask(make_photos, photos, tmp_path):
    directory = make_photos(tmp_path / "data")
    for path in list(directory.glob("*/*.png")):
        Image.new("1", (32, 32), 1).save(path.with_stem(f"{path.stem}_mask"))
    run = visionkit.train(directory, tmp_path / "run", epochs=1, settings={"preprocessing.mask_blend": 0.5})
    assert all("mask blending" in line for line in run.summary().splitlines() if "%" in line)
    assert "mask blending" in run.metrics["test"]["caveat"]
    assert "mask blending" in str(visionkit.compare(run))
    assert "mask" in visionkit.load(run).predict(photos / "red" / "0.png")[0].error


def test_noise_images_are_out_of_distribution(trained_run, photos):
    predictor = visionkit.load(trained_run)
    noise = np.random.default_rng(0).integers(0, 2, (10, 32, 32, 3), np.uint8) * 255
    assert all(prediction.unfamiliar for prediction in predictor.predict(noise))
    assert np.mean([prediction.unfamiliar for prediction in predictor.predict(photos)]) < 0.15


def test_mirror_average_makes_run_and_export_flip_invariant(photos, tmp_path):
    run = visionkit.train(photos, tmp_path / "run", epochs=1, settings={"mirror_average": True})
    assert tomllib.loads((run.folder / "recipe.toml").read_text())["mirror_average"]
    visionkit.export(run, tmp_path / "model.onnx")
    image = visionkit.read_image(photos / "red" / "0.png")
    predictions = [
        p
        for model in (run, tmp_path / "model.onnx")
        for p in visionkit.load(model).predict([image, image[:, ::-1]])
    ]
    assert all(p.probabilities == pytest.approx(predictions[0].probabilities, abs=1e-4) for p in predictions)


def test_float_tensor_predictions_match_uint8_predictions(overlapping_classes, tmp_path):
    images, labels = (array[:60] for array in overlapping_classes)
    float_images = torch.from_numpy(images)[:, None] / 255
    settings = {"preprocessing.mean": [0.4], "preprocessing.std": [0.1]}
    predictor = visionkit.load(
        visionkit.train((float_images, labels), tmp_path / "run", epochs=1, settings=settings)
    )
    expected = [prediction.confidence for prediction in predictor.predict(images)]
    for inputs in (float_images, float_images.numpy(), list(float_images), float_images[0]):
        predictions = predictor.predict(inputs)
        assert [prediction.confidence for prediction in predictions] == pytest.approx(
            expected[: len(predictions)], abs=1e-5
        )


@pytest.mark.parametrize("shape", [(8, 8, 2), (8, 8, 4), (5, 8, 8)])
def test_train_preserves_all_bands(shape, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (60, *shape), np.uint8)
    run = visionkit.train((images, np.arange(60) % 2), tmp_path / "run", epochs=1)
    predictor = visionkit.load(run)
    assert run.metrics["test"]["accuracy"] < 1  # ensures that the report renders misclassified images
    assert predictor.preprocessing.shape == (8, 8, min(shape))
    assert all(prediction.label for prediction in predictor.predict(images))


def test_resplit_options_are_stored_and_resumable(overlapping_classes, tmp_path):
    data = open_data(overlapping_classes).resplit(test=0.3, seed=3)
    options = {"epochs": 1, "settings": {"callbacks": [{"name": "gradient_clipping"}]}}
    run = visionkit.train(data, tmp_path / "run", **options)
    recipe = tomllib.loads((run.folder / "recipe.toml").read_text())
    assert (recipe["split"]["test"], recipe["split"]["seed"]) == (0.3, 3)
    assert [callback["name"] for callback in recipe["callbacks"]] == ["cosine_lr", "gradient_clipping"]
    assert visionkit.train(data, run, resume=True, **options).metrics["test"] == run.metrics["test"]


def test_single_image_class_is_never_held_out(overlapping_classes, tmp_path):
    run = visionkit.train((overlapping_classes[0][:15], [0] * 14 + [1]), tmp_path / "run", epochs=1, folds=3)
    assert len(read_csv(run.folder / "out_of_fold.csv")) == 14


def test_model_override_replans_stored_recipe(trained_run, photos, tmp_path):
    recipe = trained_run.folder / "recipe.toml"
    run = visionkit.train(photos, tmp_path / "run", recipe=recipe, model="resnet18", epochs=1, image_size=32)
    assert visionkit.load(run).preprocessing.mean == pytest.approx((0.485, 0.456, 0.406))
    assert "scratch" not in " ".join(run.metrics["decisions"])


@pytest.fixture(scope="module")
def large_image_run(make_photos, tmp_path_factory):
    directory = tmp_path_factory.mktemp("larger")
    photos = make_photos(directory / "photos", count_per_class=16, size=96)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("visionkit.search.candidate._MIN_STEPS", 20)  # as in `short_patch_training`
        return visionkit.train(photos, directory / "run")


def test_default_plan_fits_and_exports_on_large_images(large_image_run, make_photos, tmp_path):
    assert large_image_run.metrics["test"]["accuracy"] == 1
    assert large_image_run.metrics["model"] == "ensemble"
    new_data = make_photos(tmp_path / "fresh", count_per_class=3, size=96, seed=1)
    for model in (large_image_run, visionkit.export(large_image_run, tmp_path / "a.onnx")):
        assert [prediction.label for prediction in visionkit.load(model).predict(new_data)] == [
            "green"
        ] * 3 + ["red"] * 3


@pytest.mark.usefixtures("short_patch_training")
def test_default_plan_is_independent_of_test_pixels_and_labels(large_image_run, tmp_path):
    rng = np.random.default_rng(0)
    rows = read_csv(large_image_run.folder / "split.csv")
    for index, row in enumerate(row for row in rows if row["split"] == "test"):
        row |= {"path": tmp_path / f"{index}.png", "label": "red"}
        Image.fromarray(rng.integers(0, 256, (700, 90), np.uint8)).save(row["path"])
    write_csv(tmp_path / "other.csv", rows[0], (row.values() for row in rows))
    run = visionkit.train(tmp_path / "other.csv", tmp_path / "run")
    for name in ("model.safetensors", "model.json", "recipe.toml"):
        assert (run.folder / name).read_bytes() == (large_image_run.folder / name).read_bytes()


def test_groups_merged_by_duplicates_are_reported_with_pairs(make_photos, tmp_path, capsys, cli):
    directory = make_photos(tmp_path / "data")
    shutil.copy(directory / "red" / "1.png", directory / "red" / "2 again.png")
    run = visionkit.train(directory, tmp_path / "run", epochs=1, group=r"^(\d+)")
    stderr = capsys.readouterr().err
    assert "merges 2 of your groups into 1, the largest with 5 images" in stderr
    assert "red/1.png and red/2 again.png" in stderr
    assert "Duplicates merge some groups" in run.report.read_text(encoding="utf-8")
    [merge] = visionkit.audit(directory, group=r"^(\d+)")["joined_groups"]
    assert (merge["groups"], merge["pairs"]) == (
        ["1", "2"],
        [[str(directory / "red" / n) for n in ("1.png", "2 again.png")]],
    )


class LearningRateLogger(Callback):
    def on_epoch_end(self, state):
        print(state.optimizer.param_groups[0]["lr"])


class LearningRateDecay(Callback):
    def on_epoch_end(self, state):
        state.optimizer.param_groups[0]["lr"] /= 2


def test_default_schedule_is_disabled_by_lr_callback_but_not_by_logger(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(
        get_registry("callback"),
        "_user_factories",
        {"logger": LearningRateLogger, "halver": LearningRateDecay},
    )

    def record_learning_rates(name, **settings):
        return visionkit.train(photos, tmp_path / name, epochs=3, settings=settings).history["lr"]

    default_rates = record_learning_rates("usual")
    assert record_learning_rates("logged", callbacks=[{"name": "logger"}]) == default_rates
    assert len(set(record_learning_rates("none", callbacks=[]))) == 1
    assert record_learning_rates("halved", callbacks=[{"name": "halver"}]) == [
        default_rates[0],
        default_rates[0] / 2,
        default_rates[0] / 4,
    ]


def test_offline_error_hints_are_valid(make_photos, tmp_path, monkeypatch, cli):
    directory = make_photos(tmp_path / "data", count_per_class=7, size=72)
    weights_path = str(tmp_path / "weights.pt")
    torch.save(load_hub_weights("timm/mobilenetv3_large_100.ra_in1k", "model.safetensors"), weights_path)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", Mock(side_effect=ConnectionError))
    status, _, stderr = cli("train", directory, "--out", tmp_path / "run")
    suggested_settings = re.findall(r"--set (\S+?)\.?(?:\s|$)", stderr)
    assert (status, len(suggested_settings)) == (1, 2)
    for index, setting in enumerate(suggested_settings):
        options = ["--set", setting.replace("PATH", weights_path), "--epochs", 1]
        assert cli("train", directory, "--out", tmp_path / f"{index}", *options)[0] == 0
    assert "`audit --duplicates pixels`" in cli("audit", directory)[2]
    assert cli("audit", directory, "--duplicates", "pixels")[0] == 0


def test_train_without_out_uses_new_temporary_directory(photos, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(OptionError, match="`resume` requires `out`"):
        visionkit.train(photos, resume=True)
    run = visionkit.train(photos, epochs=1, report=False)
    assert [*tmp_path.glob("visionkit-run-*")] == [run.folder]
    assert str(run.folder) in capsys.readouterr().err
    assert visionkit.load(run).classes == run.metrics["test"]["classes"]
    assert not run.report.exists()
    assert "shortcuts" not in run.metrics
