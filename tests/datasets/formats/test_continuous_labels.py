"""Tests for detecting continuous labels, as opposed to numeric class ids and ordinal grades."""

import re

import numpy as np
import pytest

import visionkit
from visionkit.datasets import open_data
from visionkit.datasets.formats.continuous_labels import describe_continuous_labels
from visionkit.utils.csv_files import write_csv

rng = np.random.default_rng(0)
AGES = rng.normal(58, 11, 400).astype(int)


@pytest.mark.parametrize(
    ("column", "labels", "reason"),
    [
        ("Patient Age", rng.integers(0, 80, 2000), "name"),
        ("ageInYears", [*AGES, ">89"], "name"),
        ("label", AGES, "bell-shaped"),
        ("target", rng.random(40).round(3), "not integers"),
        ("label", [f"{value:.1f}".replace(".", ",") for value in rng.normal(0, 2, 500)], "not integers"),
        ("y", rng.integers(1000, 90_000, 100), "nearly every value is unique"),
    ],
)
def test_continuous_labels_are_detected(column, labels, reason):
    message = describe_continuous_labels(map(str, labels), column)
    assert re.search(f"{column!r} is continuous.*{reason}.*--task single", message)


@pytest.mark.parametrize(
    ("column", "labels"),
    [
        ("label", np.arange(102)),
        ("label", np.arange(1, 103).repeat(rng.integers(40, 258, 102))),
        ("label", np.arange(100, 200).repeat(np.geomspace(500, 1, 100).astype(int))),
        ("label", rng.choice(1000, 100, replace=False).repeat(rng.zipf(1.7, 100).clip(max=300))),
        ("target", rng.integers(151, 269, 600)),
        ("image_class", AGES),
        ("age", np.arange(5).repeat(9)),
        ("label", [0, 0.33, 0.67, 1] * 9),
        ("score", np.arange(0, 10.5, 0.5).repeat(5)),
        ("label", [f"0{age}" for age in AGES]),
    ],
)
def test_class_ids_and_grades_are_accepted(column, labels):
    assert describe_continuous_labels(map(str, labels), column) is None


def test_task_single_treats_numeric_labels_as_classes(make_photos, tmp_path):
    paths = sorted(make_photos(tmp_path / "images", count_per_class=20).rglob("*.png"))
    write_csv(
        table := tmp_path / "ages.csv",
        ["path", "age"],
        [(path, 20 + index // 2) for index, path in enumerate(paths)],
    )
    assert (
        "'age' is continuous: 20 distinct numbers from 20 to 39"
        in open_data(table, label="age").info_messages[-1]
    )
    run = visionkit.train(table, tmp_path / "run", label="age", task="single", epochs=1)
    assert visionkit.load(run).classes == [*map(str, range(20, 40))]
    assert visionkit.evaluate(run, table).metrics["test"]["n"] == 40


def test_in_memory_float_labels_require_task_single(tmp_path):
    data = (np.random.default_rng(0).integers(0, 256, (30, 8, 8), np.uint8), np.linspace(0, 1, 30))
    assert open_data(data).task.name == "regression"
    run = visionkit.train(data, tmp_path / "run", task="single", epochs=1)
    updated_run = visionkit.update(
        run, (data[0][:20], data[1][:20]), tmp_path / "updated", old_data=data, epochs=1
    )
    assert len(visionkit.load(updated_run).classes) == 30
