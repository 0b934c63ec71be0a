import errno
import os
import platform
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from PIL import Image

from tests.engine.helpers import assert_same_weights, make_engine, make_network
from visionkit import build
from visionkit.datasets import image_store, open_data
from visionkit.datasets.cache import array_cache
from visionkit.errors import ImageError, OptionError
from visionkit.images import Preprocessing
from visionkit.utils.allocator import release_free_memory


@pytest.fixture(autouse=True)
def array_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("VISIONKIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "arrays"


@pytest.fixture
def decoded_paths(monkeypatch):
    paths = []
    prepare = image_store.prepare_with_range_check
    monkeypatch.setattr(
        image_store,
        "prepare_with_range_check",
        lambda path, preprocessing: paths.append(path) or prepare(path, preprocessing),
    )
    return paths


def load_pixels(directory):
    store = open_data(directory).store
    return np.array(store.get_pixels(store.audit_preprocessing)[:])


def cache_array(key, size=1000):
    return array_cache.get_or_create_array(key, (size,), np.uint8, lambda _: [np.ones(size)], key)


def test_concurrent_loads_decode_each_image_once(photos, decoded_paths):
    with ThreadPoolExecutor(2) as pool:
        first_pixels, second_pixels = pool.map(load_pixels, [photos] * 2)
    assert np.array_equal(first_pixels, second_pixels)
    assert len(decoded_paths) == 60
    assert open_data(photos).store.get_pixels(Preprocessing(size=16)).shape == (60, 16, 16, 3)


def test_modified_file_with_same_size_and_mtime_is_reloaded(tmp_path):
    for name in "ab":
        (tmp_path / "data" / name).mkdir(parents=True)
        Image.new("RGB", (8, 8), "red").save(path := tmp_path / "data" / name / "0.bmp")
    assert load_pixels(tmp_path / "data")[1, 0, 0].tolist() == [255, 0, 0]
    original_stat = path.stat()
    Image.new("RGB", (8, 8), "blue").save(path)
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert load_pixels(tmp_path / "data")[1, 0, 0].tolist() == [0, 0, 255]


@pytest.mark.parametrize("suffix", ["bin", "json"])
@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda content: content[:-9], lambda content: bytes(9) + content[9:], lambda content: b""],
)
def test_corrupt_entry_is_rebuilt(photos, array_directory, suffix, corrupt_bytes):
    expected = load_pixels(photos)
    (cache_file,) = array_directory.glob(f"*.{suffix}")
    cache_file.write_bytes(corrupt_bytes(cache_file.read_bytes()))
    assert np.array_equal(load_pixels(photos), expected)


def test_decode_errors_are_not_cached(photos, monkeypatch):
    def prepare_without_decoder(path, preprocessing, prepare=image_store.prepare_with_range_check):
        if path.endswith("19.png"):
            raise ImageError(path, "needs a decoder")
        return prepare(path, preprocessing)

    with monkeypatch.context() as patch:
        patch.setattr(image_store, "prepare_with_range_check", prepare_without_decoder)
        assert len(open_data(photos).store.decode_errors) == len(open_data(photos).store.decode_errors) == 3
    assert not open_data(photos).store.decode_errors
    assert load_pixels(photos).any(axis=(1, 2, 3)).all()


def test_least_recently_used_entry_is_evicted(monkeypatch, array_directory):
    monkeypatch.setenv("VISIONKIT_CACHE_GB", "2.5e-6")
    for timestamp, key in enumerate("ab"):
        cache_array(key)
        os.utime(array_directory / f"{key}.bin", (timestamp, timestamp))
    cache_array("a")
    cache_array("c")
    assert cache_array("too large", 3000) is None
    assert {entry.description for entry in array_cache.list_cache_entries()} == {"a", "c"}
    monkeypatch.setenv("VISIONKIT_CACHE_GB", "lots")
    with pytest.raises(OptionError, match="number of gigabytes"):
        cache_array("d")


def test_cache_command_lists_and_clears_entries(cli, array_directory):
    cache_array("kept", 2_000_000)
    (array_directory / ".killed.bin.0123.partial").touch()
    assert "2.0 MB  kept" in cli("cache")[1]
    assert "Freed 2 MB" in cli("cache", "--clear")[1]
    assert {path.suffix for path in array_directory.iterdir()} <= {".lock"}


def test_streaming_and_cached_training_produce_identical_weights(make_photos, tmp_path, monkeypatch):
    directory = make_photos(tmp_path / "photos", "abc", count_per_class=8, size=12)
    (directory / "a" / "cut.png").write_bytes((directory / "a" / "0.png").read_bytes()[:100])
    models = make_network(), make_network()
    for model, limit_gb, expected_entry_count in zip(models, ("0", "1"), (0, 1), strict=True):
        monkeypatch.setenv("VISIONKIT_CACHE_GB", limit_gb)
        make_engine(model, augmentations=[build("augmentation", "rotate")]).train(directory, 2)
        assert len(array_cache.list_cache_entries()) == expected_entry_count
    assert_same_weights(*models)


def test_disk_full_error_falls_back_to_streaming(photos, array_directory, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        streamed_pixels = load_pixels(photos)
    assert {path.suffix for path in array_directory.iterdir()} <= {".lock"}
    assert np.array_equal(streamed_pixels, load_pixels(photos))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="requires glibc")
def test_release_free_memory_releases_cached_arrays(array_directory):
    def get_resident_bytes():
        mappings = psutil.Process().memory_maps()
        return sum(mapping.rss for mapping in mappings if mapping.path.startswith(str(array_directory)))

    expected = np.arange(2**18, dtype=np.float32).reshape(512, 512)
    array, _ = array_cache.get_or_create_array(
        "resident", expected.shape, np.float32, lambda metadata: [expected], "numbers"
    )
    np.testing.assert_array_equal(array, expected)
    assert get_resident_bytes() >= expected.nbytes
    release_free_memory()
    assert get_resident_bytes() < expected.nbytes / 2
    np.testing.assert_array_equal(array, expected)


def test_releasing_resident_pages_preserves_values(monkeypatch):
    monkeypatch.setattr(array_cache, "_MAX_RESIDENT_BYTES", 1000)
    expected = np.arange(4000, dtype=np.float32).reshape(100, 40)
    array, _ = array_cache.get_or_create_array(
        "shedding", expected.shape, np.float32, lambda metadata: [expected], "numbers"
    )
    for key in (3, slice(10, 90), np.array([5, 1]), (np.array([7, 2]), slice(30, None))):
        np.testing.assert_array_equal(array[key], expected[key])
        assert type(array[key]) is np.ndarray
