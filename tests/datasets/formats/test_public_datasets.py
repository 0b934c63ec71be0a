import functools
import gzip
import hashlib
import http.server
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

from visionkit import build
from visionkit.datasets.formats import public_datasets
from visionkit.errors import DataError


@pytest.fixture
def server_directory(tmp_path, monkeypatch):
    """Serve a temporary directory on loopback, and redirect every dataset URL to it."""
    monkeypatch.setenv("VISIONKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (directory := tmp_path / "site").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name, path in {"_BUSI_URL": "set.zip", "_CATS_DOGS_URL": "set.zip", "_FASHION_URL": ""}.items():
            monkeypatch.setattr(public_datasets, name, f"http://127.0.0.1:{server.server_port}/{path}")
        yield directory
        server.shutdown()


def compute_sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def test_busi_is_verified_downloaded_once_and_excludes_masks(
    server_directory, make_photos, tmp_path, monkeypatch
):
    directory = make_photos(
        tmp_path / "source" / "Dataset_BUSI_with_GT", ("benign", "normal"), count_per_class=3
    )
    for image_path in list(directory.glob("*/*")):
        shutil.copy(image_path, image_path.with_name(f"{image_path.stem}_mask.png"))
    archive = shutil.make_archive(server_directory / "set", "zip", tmp_path / "source")
    with pytest.raises(DataError, match=r"(?s)SHA256.*kaggle"):
        build("dataset", "busi")
    monkeypatch.setattr(public_datasets, "_BUSI_SHA256", compute_sha256(archive))
    dataset = build("dataset", "busi")
    assert (len(dataset), dataset.classes) == (6, ["benign", "normal"])
    Path(archive).unlink()
    assert build("dataset", "busi").paths == dataset.paths


def test_cats_dogs_validates_image_count(server_directory, make_photos, tmp_path, monkeypatch):
    for split in ("train", "validation"):
        make_photos(
            tmp_path / "source" / "cats_and_dogs_filtered" / split, ("cats", "dogs"), count_per_class=2
        )
    shutil.make_archive(server_directory / "set", "zip", tmp_path / "source")
    with pytest.raises(DataError, match="8 images; expected 3000"):
        build("dataset", "cats_dogs")
    monkeypatch.setattr(public_datasets, "_CATS_DOGS_IMAGE_COUNT", 8)
    assert build("dataset", "cats_dogs").user_splits.tolist().count("train") == 4


def test_fashion_mnist_loads_from_url_or_root(server_directory, monkeypatch):
    images = np.random.default_rng(0).integers(0, 256, (10, 28, 28), np.uint8)
    labels = np.arange(10, dtype=np.uint8)
    for filename, array in zip(
        public_datasets._FASHION_SHA256, (images[:7], labels[:7], images[7:], labels[7:]), strict=True
    ):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        (server_directory / filename).write_bytes(gzip.compress(header + array.tobytes()))
        monkeypatch.setitem(
            public_datasets._FASHION_SHA256, filename, compute_sha256(server_directory / filename)
        )
    for options in ({}, {"root": server_directory}):
        dataset = build("dataset", "fashion_mnist", **options)
        assert np.array_equal(dataset.store.images, images)
        assert dataset.classes[dataset.labels[-1]] == "Ankle boot"
        assert dataset.user_splits.tolist() == ["train"] * 7 + ["test"] * 3
    (server_directory / filename).write_bytes(b"cut")
    with pytest.raises(DataError, match=f"{filename} is corrupt"):
        build("dataset", "fashion_mnist", root=server_directory)
    with pytest.raises(DataError, match="is not in"):
        build("dataset", "fashion_mnist", root=server_directory.parent)


def test_busi_has_780_samples(shared_data):
    dataset = build("dataset", "busi", root=shared_data / "busi")
    assert (len(dataset), dataset.classes) == (780, ["benign", "malignant", "normal"])
