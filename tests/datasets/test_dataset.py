import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.engine.helpers import make_engine, make_images, make_network
from visionkit import build
from visionkit.datasets import open_data
from visionkit.engine import Checkpoint
from visionkit.errors import DataError


def get_splits_by_path(dataset):
    return {dataset.paths[index]: name for name, indices in dataset.splits.items() for index in indices}


def test_unreadable_files_are_excluded_and_reported(make_photos, tmp_path, capsys):
    directory = make_photos(tmp_path)
    valid_bytes = (directory / "red/0.png").read_bytes()
    for name, content in {"empty.png": b"", "cut.png": valid_bytes[:200], "text.jpg": b"hello"}.items():
        (directory / "red" / name).write_bytes(content)
    dataset = open_data(directory)
    assert len(get_splits_by_path(dataset)) == 28
    dataset.report_findings()
    stderr = capsys.readouterr().err
    assert all(name in stderr for name in ("empty.png", "cut.png", "text.jpg"))


def test_splits_share_naturally_sorted_classes(make_photos, tmp_path):
    make_photos(tmp_path / "train", ("1", "10", "2", "猫 é"), count_per_class=5)
    make_photos(tmp_path / "test", ("10", "猫 é"), count_per_class=2, seed=1)
    dataset = open_data(tmp_path)
    assert dataset.classes == ["1", "2", "10", "猫 é"]
    assert dataset.labels[dataset.splits["test"]].tolist() == [2, 2, 3, 3]


@pytest.mark.parametrize("rare_count", [1, 2])
def test_rare_class_is_assigned_to_train_with_warning(rare_count, capsys):
    labels = ["rare"] * rare_count + ["a", "b"] * 20
    dataset = open_data((make_images(len(labels))[0], labels))
    assert set(range(rare_count)) <= set(dataset.splits["train"])
    assert "Warning" not in capsys.readouterr().err
    for _ in range(2):
        dataset.report_findings()
    assert capsys.readouterr().err.count("trained but not tested: rare") == 1


def test_single_class_and_empty_dataset_are_rejected():
    with pytest.raises(DataError, match="2 or more classes, but found only 'cat'"):
        make_engine(make_network()).train((make_images(6)[0], ["cat"] * 6))
    with pytest.raises(DataError, match="`images` is empty"):
        open_data(([], []))


def test_split_does_not_separate_duplicates_or_groups(make_photos, tmp_path):
    directory = make_photos(tmp_path)
    for index in range(14):
        Image.open(directory / f"red/{index}.png").save(directory / f"red/copy{index}.bmp")
        shutil.move(directory / f"green/{index}.png", directory / f"green/patient{index // 2}-{index}.png")
    for seed in range(3):
        splits_by_path = get_splits_by_path(open_data(directory, group=r"patient(\d+)").resplit(seed=seed))
        assert all(
            splits_by_path[str(directory / f"red/{index}.png")]
            == splits_by_path[str(directory / f"red/copy{index}.bmp")]
            for index in range(14)
        )
        patient_splits = {
            (path.split("patient")[-1][0], split_name)
            for path, split_name in splits_by_path.items()
            if "green" in path[-22:]
        }
        assert len(patient_splits) == 7


def test_training_duplicates_of_test_images_are_excluded_and_counted(make_photos, tmp_path, capsys):
    make_photos(tmp_path / "train")
    make_photos(tmp_path / "test", count_per_class=3, seed=1)
    shutil.copy(tmp_path / "test/red/0.png", tmp_path / "train/red/leak.png")
    dataset = open_data(tmp_path)
    dataset.report_findings()
    splits_by_path = get_splits_by_path(dataset)
    assert str(tmp_path / "train/red/leak.png") not in splits_by_path
    assert list(splits_by_path.values()).count("test") == 6
    assert "1 images" in capsys.readouterr().err


def test_ungrouped_images_form_singleton_groups():
    groups = pd.Series([np.nan] * 30 + list(np.arange(30) // 3))
    dataset = build("dataset", "arrays", images=make_images()[0], labels=make_images()[1], groups=groups)
    assert len(set(dataset.groups)) == 40


@pytest.mark.parametrize("dataset_name", ["folder", "digits"])
def test_write_split_round_trips(dataset_name, photos, tmp_path):
    dataset = build("dataset", dataset_name, **({"root": photos} if dataset_name == "folder" else {}))
    dataset.write_split(tmp_path / "split.csv")
    assert get_splits_by_path(open_data(tmp_path / "split.csv")) == get_splits_by_path(dataset)


def test_training_does_not_modify_source_files(make_photos, tmp_path):
    directory = make_photos(tmp_path / "photos", "abc", count_per_class=4, size=8)
    original_mtimes = {path: path.stat().st_mtime_ns for path in directory.rglob("*")}
    make_engine(make_network(), Checkpoint(tmp_path / "run")).train(directory, 1)
    assert {path: path.stat().st_mtime_ns for path in directory.rglob("*")} == original_mtimes


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1], r"`labels` needs one entry per image \(3\); got 2"),
        (2 * np.eye(3), "`labels` must be 0, 1, or NaN or -1 for unknown; got 2"),
        ([0, np.nan, 1], "Image 1 has no label"),
    ],
)
def test_invalid_labels_are_rejected(labels, message):
    with pytest.raises(DataError, match=message):
        open_data((make_images(3)[0], labels))
