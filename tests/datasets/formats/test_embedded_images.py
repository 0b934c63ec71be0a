"""Tests of images inside Parquet, Arrow and npz files, DataFrames and Hugging Face datasets."""

import io
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from visionkit.annotation.sources import read_dataset_rows
from visionkit.datasets import open_data
from visionkit.datasets.cache import unpacked_archives
from visionkit.datasets.options import DatasetOptions
from visionkit.deploy.batch_inference import _expand_containers
from visionkit.errors import DataError
from visionkit.images import read_image
from visionkit.utils.inputs import iterate_images

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 6, 8, 3), np.uint8)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("VISIONKIT_CACHE", str(tmp_path_factory.mktemp("cache")))


def encode_png(index):
    Image.fromarray(PIXELS[index]).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def read_pixels(dataset):
    return np.array([read_image(dataset.store.images[index]) for index in range(len(dataset))])


def write_shard(path, labels, start=0, feature=None, file_name=None, **columns):
    images = [{"bytes": encode_png(start + row), "path": file_name} for row in range(len(labels))]
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": feature}}})} if feature else None
    table = pa.table({"image": images, "label": labels, **columns}, metadata=metadata)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=2)
    else:
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
    return path


@pytest.mark.parametrize(
    "name", ["data/{}-00000-of-00001.parquet", "default/{}/0000.parquet", "{}/data-00000-of-00001.arrow"]
)
def test_shards_give_classes_splits_and_groups(tmp_path, name):
    feature = {"names": ["n/a", "crane", "crane", "a, b"], "_type": "ClassLabel"}
    write_shard(tmp_path / name.format("train"), [3, 2, -1], 4, feature, "../1.png", patient_id=[7, 7, 8])
    write_shard(tmp_path / name.format("eval"), [0, 1], 0, feature, patient_id=[1, 2])
    write_shard(tmp_path / name.format("test"), [3, 0], 2, feature, patient_id=[3, 4], split=["train"] * 2)
    write_shard(tmp_path / name.format("extra"), [0], 7, feature)
    dataset = open_data(tmp_path)
    assert dataset.classes == ["n/a", "crane (1)", "crane (2)", "a, b"]
    assert dataset.labels.tolist() == [0, 1, 3, 0, 3, 2]
    assert dataset.user_splits.tolist() == ["test"] * 4 + ["train"] * 2
    assert dataset.user_groups == [*"123477"]
    assert np.array_equal(read_pixels(dataset), PIXELS[:6])
    assert "extra" in dataset.warnings[0]
    assert "1 unlabelled image" in dataset.warnings[1]


def test_tables_beside_shards_give_groups_and_splits(tmp_path):
    for index in range(3):
        write_shard(
            tmp_path / f"train-0000{index}-of-00003.parquet", [index % 2], index, file_name=f"x{index}.png"
        )
    (tmp_path / "patients.csv").write_text("file,patient_id\nx0.png,p\nx1.png,p\nx2.png,q")
    (tmp_path / "test.txt").write_text("x2.png")
    dataset = open_data(tmp_path)
    assert dataset.user_groups == ["p", "p", "q"]
    assert dataset.user_splits.tolist() == ["train", "train", "test"]


def test_dataset_card_gives_splits_and_class_names(tmp_path):
    write_shard(tmp_path / "a/0.parquet", [0, 1])
    write_shard(tmp_path / "b/0.parquet", [1], 2)
    with pytest.raises(DataError, match="'a', 'b' are not train, validation or test"):
        open_data(tmp_path)
    (tmp_path / "README.md").write_text(
        "---\nconfigs:\n- config_name: default\n"
        "  data_files: [{split: train, path: a/*}, {split: test, path: b/*}]\n"
        "dataset_info:\n  features:\n  - name: label\n"
        "    dtype: {class_label: {names: {'0': z, '1': y}}}\n---\n"
    )
    dataset = open_data(tmp_path)
    assert (dataset.label_texts, dataset.user_splits.tolist()) == ([*"zyy"], ["train", "train", "test"])


def test_multiple_configurations_are_rejected(tmp_path):
    for name in ("cropped", "full"):
        write_shard(tmp_path / name / "train-00000-of-00001.parquet", [0, 1])
    with pytest.raises(DataError, match="configurations: 'cropped', 'full'"):
        open_data(tmp_path)


@pytest.mark.parametrize(
    ("labels", "feature", "expected"),
    [
        ([[0, 2], [], None], {"feature": {"names": [*"abc"]}, "_type": "List"}, ["a|c", ""]),
        ([[1, 1], [0, 1], [0, -1]], None, ["0|1", "1", "1 (unknown)"]),
        ([0, 1, -1], None, ["0", "1"]),
        ([1, 1, -1], None, ["1", "1", "-1"]),
        (["x", None, "y"], None, ["x", "y"]),
    ],
)
def test_label_values_are_parsed(tmp_path, labels, feature, expected):
    assert open_data(write_shard(tmp_path / "a.parquet", labels, 0, feature)).label_texts == expected


def test_parquet_table_of_paths_is_read(tmp_path):
    for index in range(2):
        (tmp_path / f"{index}.png").write_bytes(encode_png(index))
    pq.write_table(
        pa.table({"file_name": ["1.png", "0.png"], "label": [*"ab"]}), tmp_path / "metadata.parquet"
    )
    dataset = open_data(tmp_path)
    assert (dataset.label_texts, Path(dataset.paths[0]).name) == (["a", "b"], "1.png")


def test_unreadable_parquet_error_names_cause(tmp_path, monkeypatch):
    path = write_shard(tmp_path / "train-00000-of-00001.parquet", [0, 1])
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(DataError, match="download it again"):
        open_data(tmp_path)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(DataError, match="pip install pyarrow"):
        open_data(tmp_path)


def test_manifest_of_embedded_images_opens_after_cache_clear(tmp_path):
    write_shard(tmp_path / "set/a.parquet", [0, 1])
    paths = open_data(shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set")).paths
    (tmp_path / "split.csv").write_text(f"path,label\n{paths[0]},a\n{paths[1]},b\n")
    unpacked_archives.clear_entries()
    assert np.array_equal(read_pixels(open_data(tmp_path / "split.csv")), PIXELS[:2])


def test_review_lists_labelled_and_unlabelled_embedded_images(tmp_path):
    write_shard(tmp_path / "a.parquet", [0, 1, -1], feature={"names": ["a", "b"]})
    rows, _ = read_dataset_rows(tmp_path, DatasetOptions())
    assert [row.path.read_bytes() for row in rows] == [*map(encode_png, range(3))]


def test_prediction_inputs_include_embedded_images(tmp_path):
    write_shard(tmp_path / "data/a.parquet", [0, 1])
    np.savez(tmp_path / "data/b.npz", images=PIXELS[2:])
    assert np.array_equal([*map(read_image, _expand_containers(iterate_images(tmp_path, 3)))], PIXELS)


@pytest.mark.parametrize(
    "images",
    [
        PIXELS,
        PIXELS / np.float32(255),
        PIXELS.astype(int),
        np.asfortranarray(PIXELS),
        PIXELS.transpose(0, 3, 1, 2),
    ],
)
def test_keras_npz_keeps_pixels(tmp_path, images):
    labels = np.arange(12) % 2
    np.savez(
        tmp_path / "a.npz", x_train=images[:11], y_train=labels[:11], x_test=images[11:], y_test=labels[11:]
    )
    dataset = open_data(tmp_path / "a.npz")
    assert np.array_equal(read_pixels(dataset), PIXELS)
    assert (dataset.labels.tolist(), dataset.user_splits[-2:].tolist()) == ([*labels], ["train", "test"])


@pytest.mark.parametrize(
    ("labels", "expected"),
    [([[0], [2]], ["0", "2"]), ([[1, 0, 1], [0, 0, 0]], ["0|2", ""]), ([b"a", b"b"], [*"ab"])],
)
def test_medmnist_npz_gives_labels_splits_and_groups(tmp_path, labels, expected):
    arrays = {"images": PIXELS[:2, ..., 0], "labels": np.array(labels), "patient_id": [4, 5]}
    splits = ("train", "val", "test")
    np.savez_compressed(
        tmp_path / "a.npz", **{f"{split}_{key}": arrays[key] for split in splits for key in arrays}
    )
    dataset = open_data(tmp_path)
    assert (dataset.label_texts, dataset.user_groups) == (expected * 3, [*"45"] * 3)
    assert dataset.user_splits[::2].tolist() == [*splits]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": PIXELS, "y": np.array([None] * 12)}, "never unpickled"),
        ({"x": np.array([None] * 12), "y": np.arange(12)}, "never unpickled"),
        ({"x": np.zeros((2, 8, 8, 8)), "y": np.arange(2)}, "volumes"),
        ({"x": PIXELS, "y": np.arange(5)}, r"12 images in 'x'; got shape \(5,\)"),
        ({"weights": PIXELS}, "Its arrays are 'weights'"),
    ],
)
def test_invalid_npz_error_names_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(DataError, match=message):
        open_data(tmp_path / "a.npz")


@pytest.mark.parametrize(
    "create_image",
    [encode_png, lambda index: {"bytes": encode_png(index), "path": None}, lambda index: PIXELS[index]],
)
def test_data_frame_of_images_follows_column_rules(create_image):
    columns = {"Diagnosis": ["a", None, "b"], "Patient ID": [1, 2, 3], "split": ["train", "train", "test"]}
    dataset = open_data(pd.DataFrame({"scan": [*map(create_image, range(3))], **columns}))
    assert (dataset.label_texts, dataset.user_groups) == (["a", "b"], ["1", "3"])
    assert dataset.user_splits.tolist() == ["train", "test"]
    assert np.array_equal(read_pixels(dataset), PIXELS[[0, 2]])


def test_hugging_face_object_follows_column_rules():
    class FakeDataset(list):
        column_names = ("img", "kind", "split", "subject_no")

        def __getitem__(self, key):
            return [row[key] for row in self] if isinstance(key, str) else super().__getitem__(key)

    rows = zip(range(3), [1, -1, 0], ["train", "train", "eval"], [5, 6, 7], strict=True)
    data = FakeDataset(
        dict(zip(FakeDataset.column_names, [{"bytes": encode_png(index), "path": None}, *cells], strict=True))
        for index, *cells in rows
    )
    image_feature, value_feature = (type(name, (), {})() for name in ("Image", "Value"))
    features = [image_feature, SimpleNamespace(names=["z", "y"]), value_feature, value_feature]
    data.features = dict(zip(data.column_names, features, strict=True))
    dataset = open_data(data)
    assert (dataset.classes, dataset.label_texts, dataset.user_groups) == (["z", "y"], ["y", "z"], ["5", "7"])
    assert dataset.user_splits.tolist() == ["train", "test"]
    assert np.array_equal(read_pixels(dataset), PIXELS[[0, 2]])
