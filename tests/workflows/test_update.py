import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import visionkit
from visionkit.datasets import open_data
from visionkit.engine import Checkpoint, Engine
from visionkit.errors import DataError, ModelError, OptionError
from visionkit.models.heads import FeatureStandardizer
from visionkit.utils.csv_files import read_csv, write_csv

UPDATE_OPTIONS = {"epochs": 1, "settings": {"stages.0.passes": 1}}
SMALL_RECIPE = {"model": {"name": "compact_convnet", "width": 8}, "epochs": 1}


def read_split(run):
    return {row["path"]: (row["label"], row["split"]) for row in read_csv(run.folder / "split.csv")}


def find_image(run, label, split):
    return next(path for path, assignment in read_split(run).items() if assignment == (label, split))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def write_yellow_images(directory, image_count, seed):
    (directory / "yellow").mkdir(parents=True)
    for index, coarse in enumerate(
        np.random.default_rng(seed).integers(0, 140, (image_count, 8, 8, 3), np.uint8)
    ):
        coarse[..., :2] += 110
        Image.fromarray(coarse).resize((32, 32), Image.Resampling.BICUBIC).save(
            directory / "yellow" / f"{index}.png"
        )
    return directory


def test_update_adds_class_and_preserves_existing_classes(cli, trained_run, tmp_path):
    original_contents = read_files(trained_run.folder)
    output_directory = tmp_path / "run"
    status, stdout, _ = cli(
        "update", trained_run.folder, write_yellow_images(tmp_path / "new", 20, 1), "--out", output_directory
    )
    metrics = json.loads((output_directory / "metrics.json").read_text())
    comparison = metrics["update"]["old_test"]

    assert status == 0
    assert read_files(trained_run.folder) == original_contents
    assert (comparison["n"], comparison["before"]["accuracy"]) == (9, trained_run.metrics["test"]["accuracy"])
    assert (comparison["after"]["accuracy"], metrics["test"]["n"]) == (1, 12)
    assert "9 test images: 100.0% before, 100.0% after" in stdout
    assert "100.0% before, 100.0% after" in (output_directory / "report.html").read_text(encoding="utf-8")
    predictor = visionkit.load(output_directory)
    assert predictor.classes == ["blue", "green", "red", "yellow"]
    assert {
        prediction.label for prediction in predictor.predict(write_yellow_images(tmp_path / "more", 6, 2))
    } == {"yellow"}


def test_update_applies_corrections_and_excludes_held_out_duplicates(trained_run, tmp_path):
    (class_directory := tmp_path / "new" / "blue").mkdir(parents=True)
    relabelled_path = find_image(trained_run, "red", "train")
    reencoded_path = find_image(trained_run, "green", "train")
    test_path = find_image(trained_run, "red", "test")
    val_path = find_image(trained_run, "blue", "val")
    Image.open(relabelled_path).save(class_directory / "same pixels.bmp")
    shutil.copy(test_path, class_directory / "test.png")
    for name, path in {
        "resaved": reencoded_path,
        "near test": find_image(trained_run, "green", "test"),
        "near val": val_path,
    }.items():
        Image.open(path).save(class_directory / f"{name}.jpg", quality=98, subsampling=0)
    updated = visionkit.update(trained_run, class_directory.parent, tmp_path / "run")

    expected = read_split(trained_run) | {relabelled_path: ("blue", "train"), test_path: ("blue", "test")}
    expected[str(class_directory / "resaved.jpg")] = ("blue", "train")
    del expected[reencoded_path]
    assert read_split(updated) == expected
    assert [
        prediction.label for prediction in visionkit.load(updated).predict([relabelled_path, reencoded_path])
    ] == ["blue", "blue"]
    examples = updated.metrics["update"]["examples"]
    assert (examples["like_held_out"], examples["wrong_before"], examples["wrong_after"]) == (3, 2, [])
    assert "corrected label of 1 test image" in updated.summary()


def test_update_initializes_from_parent_weights_and_feature_statistics(photos, tmp_path):
    recipe = SMALL_RECIPE | {"model": SMALL_RECIPE["model"] | {"head": "standardized", "freeze": True}}
    parent = visionkit.train(photos, tmp_path / "old", recipe=recipe)
    child = visionkit.update(
        parent, write_yellow_images(tmp_path / "new", 1, 1), tmp_path / "run", lr=1e-9, **UPDATE_OPTIONS
    )
    parent_model, child_model = (visionkit.load(run).backend.model for run in (parent, child))
    assert isinstance(child_model.head[0], FeatureStandardizer)
    assert child_model.head[-1].out_features == 4
    for name, tensor in parent_model.state_dict().items():
        torch.testing.assert_close(
            child_model.state_dict()[name].flatten()[: tensor.numel()], tensor.flatten()
        )


def test_update_excludes_new_image_of_held_out_group(photos, make_photos, tmp_path):
    rows = [(path, path.parent.name, f"patient {int(path.stem) // 2}") for path in sorted(photos.glob("*/*"))]
    write_csv(tmp_path / "old.csv", ["path", "label", "group"], rows)
    parent = visionkit.train(tmp_path / "old.csv", tmp_path / "old", recipe=SMALL_RECIPE)
    patient = next(group for path, _, group in rows if read_split(parent)[str(path)][1] == "test")
    new_directory = make_photos(tmp_path / "fresh", ["red"], count_per_class=2, seed=3) / "red"
    write_csv(
        tmp_path / "new.csv",
        ["path", "label", "group"],
        [(new_directory / "0.png", "red", patient), (new_directory / "1.png", "red", "someone else")],
    )
    child = visionkit.update(parent, tmp_path / "new.csv", tmp_path / "run", **UPDATE_OPTIONS)
    assert read_split(child).keys() - read_split(parent).keys() == {str(new_directory / "1.png")}


def test_update_of_engine_run_requires_old_data_after_move(make_photos, tmp_path):
    data = make_photos(tmp_path / "here")
    parent = tmp_path / "old"
    model = visionkit.build("model", "compact_convnet", num_classes=2, width=8)
    Engine(model, callbacks=[Checkpoint(parent)]).train(open_data(data), 1)
    moved_data = data.rename(tmp_path / "there")
    new_data = make_photos(tmp_path / "new", ["red"], count_per_class=1, seed=1)
    with pytest.raises(DataError, match="--old-data"):
        visionkit.update(parent, new_data, tmp_path / "run")
    updated = visionkit.update(parent, new_data, tmp_path / "run", old_data=moved_data, **UPDATE_OPTIONS)
    for row in read_csv(parent / "split.csv"):
        assert read_split(updated)[row["path"].replace(str(tmp_path / "here"), str(tmp_path / "there"))] == (
            row["label"],
            row["split"],
        )


def test_relabelled_test_image_stays_in_test_split(make_photos, tmp_path):
    data = make_photos(tmp_path / "data")
    for path in (data / "red").iterdir():
        path.rename(path.with_stem(f"x{path.stem}"))
    parent = visionkit.train(data, tmp_path / "old", recipe=SMALL_RECIPE)
    moved_path = shutil.move(find_image(parent, "red", "test"), data / "green")
    child = visionkit.update(parent, data, tmp_path / "run", **UPDATE_OPTIONS)
    assert read_split(child)[moved_path] == ("green", "test")
    assert len(read_split(child)) == len(read_split(parent))


def test_registered_dataset_is_replayed_across_two_updates(make_photos, tmp_path):
    run = initial_run = visionkit.train("digits", tmp_path / "old", recipe=SMALL_RECIPE | {"batch_size": 256})
    for seed in (1, 2):
        new_data = make_photos(tmp_path / f"new{seed}", ["7"], count_per_class=1, seed=seed)
        run = visionkit.update(run, new_data, tmp_path / f"run{seed}", **UPDATE_OPTIONS)
    assert read_split(initial_run).items() <= read_split(run).items()
    assert len(read_split(run)) == len(read_split(initial_run)) + 2


def test_update_oversamples_correction_from_previous_update(trained_run, make_photos, tmp_path, monkeypatch):
    # The image is red and labelled "blue", so the parent run misclassifies it.
    corrections = make_photos(tmp_path / "first", ["blue"], count_per_class=1, seed=7)
    run = visionkit.update(trained_run, corrections, tmp_path / "one", **UPDATE_OPTIONS)
    train_paths = []
    original_train = Engine.train

    def record_train_paths(self, data, *arguments, **options):
        train_paths.extend(data.paths[index] for index in data.splits["train"])
        return original_train(self, data, *arguments, **options)

    monkeypatch.setattr(Engine, "train", record_train_paths)
    visionkit.update(
        run,
        make_photos(tmp_path / "second", ["red"], count_per_class=1, seed=8),
        tmp_path / "two",
        **UPDATE_OPTIONS,
    )
    assert {path for path in train_paths if train_paths.count(path) > 1} >= {
        str(corrections / "blue" / "0.png")
    }
    assert train_paths.count(find_image(trained_run, "green", "train")) == 1


def test_update_requires_old_data_for_in_memory_arrays(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (31, 16, 16, 3), np.uint8)
    data = (images[:30], ["a", "b"] * 15)
    new_data = (images[30:], [1])
    parent = visionkit.train(data, tmp_path / "old", recipe=SMALL_RECIPE)
    with pytest.raises(DataError, match="in-memory"):
        visionkit.update(parent, new_data, tmp_path / "run")
    updated = visionkit.update(parent, new_data, tmp_path / "run", old_data=data, **UPDATE_OPTIONS)
    assert [
        assignment for path, assignment in read_split(updated).items() if path not in read_split(parent)
    ] == [("b", "train")]


def test_resumed_update_matches_uninterrupted_weights(trained_run, make_photos, tmp_path, monkeypatch):
    new_data = make_photos(tmp_path / "new", ["blue"], count_per_class=1, seed=4)
    options = UPDATE_OPTIONS | {"epochs": 2}
    uninterrupted = visionkit.update(trained_run, new_data, tmp_path / "whole", **options)
    original_on_save = Checkpoint.on_save

    def save_and_interrupt(self, state, event):
        original_on_save(self, state, event)
        if event == "epoch":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "on_save", save_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            visionkit.update(trained_run, new_data, tmp_path / "broken", **options)
    resumed = visionkit.update(trained_run, new_data, tmp_path / "broken", resume=True, **options)
    assert len({(run.folder / "model.safetensors").read_bytes() for run in (uninterrupted, resumed)}) == 1


def test_update_validates_arguments_before_writing(trained_run, photos, tmp_path):
    for output_directory in (trained_run.folder, trained_run.folder / "inside"):
        with pytest.raises(OptionError, match="must be outside the parent run"):
            visionkit.update(trained_run, photos, output_directory, resume=True)
    with pytest.raises(OptionError, match="cannot change"):
        visionkit.update(trained_run, photos, tmp_path / "run", settings={"split.seed": 1})
    (tmp_path / "new" / "red").mkdir(parents=True)
    (tmp_path / "new" / "red" / "0.png").write_text("text")
    with pytest.raises(DataError, match="No new example is readable"):
        visionkit.update(trained_run, tmp_path / "new", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("command", ["update", "prune"])
def test_stored_recipe_reproduces_child_run(command, trained_run, photos, make_photos, tmp_path):
    new_data = make_photos(tmp_path / "new", ["blue", "pink"], count_per_class=1, seed=7)
    arguments = [new_data] if command == "update" else []
    child = getattr(visionkit, command)(trained_run, *arguments, tmp_path / "first", **UPDATE_OPTIONS)
    recipe = child.folder / "recipe.toml"
    for name, data in {
        "split": child.folder / "split.csv",
        "data": new_data if command == "update" else photos,
    }.items():
        repeated_run = visionkit.train(data, tmp_path / name, recipe=recipe)
        assert (repeated_run.folder / "model.safetensors").read_bytes() == (
            child.folder / "model.safetensors"
        ).read_bytes()
    recipe.write_text(recipe.read_text().replace('checksum = "', 'checksum = "0'))
    with pytest.raises(ModelError, match=r"do not match the recipe's start\.checksum"):
        visionkit.train(photos, tmp_path / "changed", recipe=recipe)


def test_update_rejects_other_grouping_and_warns_without_group_ids(photos, make_photos, tmp_path, capsys):
    def write_manifest(name, directory):
        rows = [
            (path, path.parent.name, int(path.stem) // 2, int(path.stem) % 2)
            for path in sorted(directory.glob("*/*"))
        ]
        write_csv(tmp_path / name, ["path", "label", "group", "site"], rows)
        return tmp_path / name

    parent = visionkit.train(write_manifest("old.csv", photos), tmp_path / "old", recipe=SMALL_RECIPE)
    new_data = make_photos(tmp_path / "fresh", ["red"], count_per_class=4, seed=3)
    with pytest.raises(OptionError, match="cannot be grouped by site"):
        visionkit.update(parent, write_manifest("new.csv", new_data), tmp_path / "run", group="site")
    visionkit.update(parent, new_data, tmp_path / "run", **UPDATE_OPTIONS)
    assert "the new examples have no group ids" in capsys.readouterr().err
