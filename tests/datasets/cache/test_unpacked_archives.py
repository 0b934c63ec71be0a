"""Tests for verification, size accounting and eviction of unpacked archives."""

import os
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import visionkit
from tests.datasets.test_inferred_groups import LAYOUTS, write_cases
from visionkit.datasets import open_data
from visionkit.datasets.cache import array_cache, unpacked_archives
from visionkit.datasets.formats import public_datasets
from visionkit.datasets.formats.archives import unpack_archive
from visionkit.datasets.image_store import ImageStore
from visionkit.provenance import find_run_images
from visionkit.runs import RunDirectory
from visionkit.utils.csv_files import write_csv


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("VISIONKIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def write_archive(directory, name, size=1000):
    with zipfile.ZipFile(directory / f"{name}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, bytes(size))
    return directory / f"{name}.zip"


def release_leases():
    """Release all archive leases, as process exit would."""
    while unpacked_archives._leases:
        unpacked_archives._leases.popitem()[1].release()


def cache_array(size):
    return array_cache.get_or_create_array(f"{size}", (size,), np.uint8, lambda _: [np.ones(size)], "array")


def read_tree(directory):
    return {
        path.relative_to(directory): path.is_file() and path.read_bytes() for path in directory.rglob("*")
    }


def alter_content_only(path):
    original_stat = path.stat()
    path.write_bytes(path.read_bytes()[::-1])
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))


CORRUPTIONS = {
    "missing_class": lambda path: shutil.rmtree(path.parent),
    "missing_file": lambda path: path.unlink(),
    "truncated_file": lambda path: os.truncate(path, 10),
    "altered_file": alter_content_only,
    "moved_file": lambda path: path.rename(path.parents[1] / "blue" / "moved.png"),
    "added_file": lambda path: shutil.copy(path, path.with_name("added.png")),
    "added_directory": lambda path: (path.parents[1] / "added").mkdir(),
    "directory_for_file": lambda path: (path.unlink(), path.mkdir()),
    "file_for_directory": lambda path: (shutil.rmtree(path.parent), path.parent.touch()),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize(("archive_format", "has_record"), [("zip", True), ("gztar", True), ("gztar", False)])
def test_corrupted_directory_is_repaired(photos, tmp_path, archive_format, has_record, corruption):
    archive = tmp_path / shutil.make_archive(tmp_path / "photos", archive_format, photos)
    directory = unpack_archive(archive)
    if not has_record:
        next(tmp_path.glob("cache/unpacked-metadata/*.json")).unlink()
    CORRUPTIONS[corruption](directory / "red" / "0.png")
    assert unpack_archive(archive) == directory
    assert read_tree(directory) == read_tree(photos)


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_intact_directory_without_record_is_reused(photos, tmp_path, archive_format, capsys):
    archive = tmp_path / shutil.make_archive(tmp_path / "photos", archive_format, photos)
    unpack_archive(archive)
    next(tmp_path.glob("cache/unpacked-metadata/*.json")).unlink()
    assert array_cache.list_cache_entries()[0].size == sum(path.stat().st_size for path in photos.glob("*/*"))
    unpack_archive(archive)
    assert capsys.readouterr().err.count("Unpacking") == 1


def test_downloaded_dataset_is_repaired(photos, tmp_path, monkeypatch):
    archive = tmp_path / shutil.make_archive(tmp_path / "photos", "zip", photos)
    monkeypatch.setattr(public_datasets, "download_file", lambda *_: archive)
    shutil.rmtree(unpack_archive(archive) / "red")
    assert public_datasets.create_busi_dataset().fingerprint == open_data(photos).fingerprint


def test_cache_command_counts_archives(tmp_path, cli):
    unpack_archive(write_archive(tmp_path, "large", 10**7))
    output = cli("cache")[1]
    assert "10.0 MB  unpacked archive large" in output
    assert "0.01 of 20 GB" in output


def test_least_recently_used_archive_is_evicted(tmp_path, monkeypatch):
    monkeypatch.setenv("VISIONKIT_CACHE_GB", "2.5e-6")
    for name in ("a", "b"):
        os.utime(unpack_archive(write_archive(tmp_path, name)).parent, (1, 1))
    entry_directory = unpack_archive(tmp_path / "a.zip").parent
    release_leases()
    unpack_archive(write_archive(tmp_path, "c"))
    assert sorted(entry.description[-1] for entry in array_cache.list_cache_entries()) == ["a", "c"]
    os.utime(entry_directory, (2, 2))  # otherwise the mtimes of "a" and "c" can be equal
    assert cache_array(1200) is not None
    assert {entry.description for entry in array_cache.list_cache_entries()} == {
        "unpacked archive c",
        "array",
    }


def test_archive_in_use_is_not_evicted(tmp_path, monkeypatch):
    monkeypatch.setenv("VISIONKIT_CACHE_GB", "1.5e-6")
    path = str(unpack_archive(write_archive(tmp_path, "a")) / "a")
    release_leases()
    ImageStore([path], [path])
    cache_array(400)
    assert cache_array(600) is None
    assert sorted(entry.size for entry in array_cache.list_cache_entries()) == [400, 1000]


def test_lease_is_held_until_owner_process_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("VISIONKIT_CACHE_GB", "0")
    program = (
        "import pathlib, sys; from visionkit.datasets.formats.archives import unpack_archive; "
        "print(unpack_archive(pathlib.Path(sys.argv[1])), flush=True); input()"
    )
    command = [sys.executable, "-c", program, write_archive(tmp_path, "a")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        directory = tmp_path / process.stdout.readline().strip()
        array_cache.enforce_limit()
        assert unpacked_archives.clear_entries() == 0
        assert (directory / "a").exists()
        process.kill()
    array_cache.enforce_limit()
    assert not directory.exists()


def test_run_restores_evicted_root_archive(make_multilabel_table, tmp_path):
    table = make_multilabel_table(tmp_path / "images", count=30)
    archive = shutil.make_archive(tmp_path / "images", "zip", table.parent)
    run = visionkit.train(table.rename(tmp_path / "labels.csv"), tmp_path / "run", root=archive, epochs=1)
    assert unpacked_archives.clear_entries() > 0
    assert not find_run_images(RunDirectory(run.folder)).missing_images


@pytest.mark.parametrize("is_evicted", [True, False])
def test_table_of_unpacked_files_restores_and_leases_archive(is_evicted, tmp_path):
    write_cases(tmp_path / "data", LAYOUTS["directory"], 2, 2)
    dataset = open_data(shutil.make_archive(tmp_path / "data", "zip", tmp_path / "data"))
    write_csv(tmp_path / "split.csv", ["path", "label"], zip(dataset.paths, dataset.label_texts, strict=True))
    (unpacked_archives.clear_entries if is_evicted else release_leases)()
    assert open_data(tmp_path / "split.csv").paths == dataset.paths
    assert [*map(unpacked_archives.is_leased, unpacked_archives.list_entries())] == [True]
