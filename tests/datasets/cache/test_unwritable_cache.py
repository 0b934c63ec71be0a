"""Tests for an unwritable cache directory.

Root bypasses file permissions, so the tests use a regular file as the cache root or make locking fail.
"""

import errno
import hashlib
import os
import zipfile

import numpy as np
import pooch
import pytest
import torch
from filelock import FileLock
from torch import nn

from visionkit.datasets import open_data
from visionkit.datasets.cache import array_cache, features
from visionkit.datasets.formats.archives import unpack_archive
from visionkit.datasets.formats.downloads import download_file
from visionkit.errors import DataError

ERROR_HINT = "Set VISIONKIT_CACHE to a writable directory"


@pytest.fixture(autouse=True)
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("VISIONKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(pooch, "retrieve", lambda *_, **__: pytest.fail("unexpected call to pooch.retrieve"))
    return tmp_path / "cache"


def patch_lock_failure(monkeypatch, error_code):
    def raise_os_error(*_, **__):
        raise OSError(error_code, os.strerror(error_code))

    monkeypatch.setattr(FileLock, "acquire", raise_os_error)


@pytest.fixture(params=["ENOTDIR", "EACCES", "EROFS"])
def unwritable_cache(request, cache_root, monkeypatch):
    if request.param == "ENOTDIR":
        cache_root.touch()
    else:
        array_cache.get_or_create_array("earlier", (9,), np.uint8, lambda _: [np.ones(9)], "earlier")
        patch_lock_failure(monkeypatch, getattr(errno, request.param))


@pytest.fixture
def archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as zip_file:
        zip_file.writestr("a.txt", "content")
    return tmp_path / "set.zip"


def test_train_and_evaluate_succeed_with_single_warning(cache_root, cli, photos, make_photos, tmp_path):
    cache_root.touch()
    exit_code, _, stderr = cli("train", photos, "--out", tmp_path / "run", "--epochs", 1)
    assert (exit_code, stderr.count(ERROR_HINT)) == (0, 1)
    assert cli("evaluate", tmp_path / "run", make_photos(tmp_path / "new", seed=1))[0] == 0


@pytest.mark.usefixtures("unwritable_cache")
def test_pooled_features_are_computed_once_per_module(photos, monkeypatch, capsys):
    feature_passes = []
    iterate_chunks = features.FeatureComputation.iterate_chunks

    def record_pass(*args):
        feature_passes.append(1)
        yield from iterate_chunks(*args)

    monkeypatch.setattr(features.FeatureComputation, "iterate_chunks", record_pass)
    store = open_data(photos).store
    modules = [nn.Sequential(pool(1), nn.Flatten()) for pool in (nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d)]
    for compute in (True, True, False):
        for module in modules:
            pooled_features = features.get_frozen_features(
                store, module, store.audit_preprocessing, torch.device("cpu"), compute=compute
            )
            assert pooled_features.shape == (60, 3)
    assert len(feature_passes) == 2
    assert capsys.readouterr().err.count(ERROR_HINT) == 1
    assert array_cache.is_cache_unwritable()


@pytest.mark.usefixtures("unwritable_cache")
def test_cache_command_succeeds(cli):
    assert cli("cache")[0] == 0
    assert "Freed 0 MB" in cli("cache", "--clear")[1]


@pytest.mark.usefixtures("unwritable_cache")
def test_download_and_unpack_errors_include_hint(archive):
    with pytest.raises(DataError, match=f"^This dataset .*{ERROR_HINT}"):
        download_file("unused", None, "set.zip")
    with pytest.raises(DataError, match=ERROR_HINT):
        unpack_archive(archive)


def test_cached_download_opens_on_read_only_cache(cache_root, archive, monkeypatch):
    (cache_root / "downloads").mkdir(parents=True)
    archive = archive.rename(cache_root / "downloads" / "set.zip")
    unpacked_directory = unpack_archive(archive)
    patch_lock_failure(monkeypatch, errno.EROFS)
    assert (
        unpack_archive(download_file("unused", hashlib.sha256(archive.read_bytes()).hexdigest(), "set.zip"))
        == unpacked_directory
    )
