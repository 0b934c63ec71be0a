import copy
import dataclasses
import functools

import numpy as np
import pytest
import torch
from torch import nn

import visionkit
from tests.engine.helpers import make_images
from tests.engine.subprocesses import ChildProcess
from visionkit import build
from visionkit.datasets import open_data
from visionkit.datasets.cache import array_cache, features
from visionkit.datasets.cache.features import get_frozen_features
from visionkit.datasets.cache.module_digest import compute_module_digest
from visionkit.datasets.image_store import ImageStore

CPU = torch.device("cpu")
NOTEBOOK_CELL_TEMPLATE = """
class Net(nn.Module):
    def forward(self, images):
        return {}
"""


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VISIONKIT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def store():
    """Return a store in which only image 5 is bright, so that a check of sampled rows misses it."""
    images, labels = make_images(12)
    images //= 4
    images[5] = 255
    return open_data((images, labels)).store


@pytest.fixture
def feature_passes(monkeypatch):
    calls = []
    iterate_chunks = features.FeatureComputation.iterate_chunks
    monkeypatch.setattr(
        features.FeatureComputation, "iterate_chunks", lambda *args: calls.append(1) or iterate_chunks(*args)
    )
    return calls


def get_features(store, module, **options):
    return get_frozen_features(store, module, store.audit_preprocessing, CPU, **options)


def create_notebook_module(expression, **global_variables):
    namespace = {"nn": nn, "__name__": "__main__", **global_variables}
    exec(NOTEBOOK_CELL_TEMPLATE.format(expression), namespace)
    return namespace["Net"]()


def create_attribute_module(limit):
    module = create_notebook_module("images.clamp(max=self.limit)")
    module.limit = limit
    return module


def create_function_module(function):
    module = create_notebook_module("self.function(images)")
    module.function = function
    return module


def create_buffer_module(limit):
    module = create_notebook_module("images.clamp(max=self.limit)")
    module.register_buffer("limit", torch.tensor(limit), persistent=False)
    return module


@dataclasses.dataclass(slots=True)
class Clamp:
    limit: float

    def __call__(self, images):
        return images.clamp(max=self.limit)


def create_hook_module(limit):
    module = nn.Identity()
    module.register_forward_hook(lambda _module, _inputs, output: output.clamp(max=limit))
    return module


CLAMP_FACTORIES = {
    "class redefined": lambda limit: create_notebook_module(f"images.clamp(max={limit})"),
    "global": lambda limit: create_notebook_module("images.clamp(max=LIMIT)", LIMIT=limit),
    "attribute": create_attribute_module,
    "closure": lambda limit: create_function_module(lambda images: images.clamp(max=limit)),
    "partial": lambda limit: create_function_module(functools.partial(torch.clamp, max=limit)),
    "object": lambda limit: create_function_module(Clamp(limit)),
    "buffer": create_buffer_module,
    "hook": create_hook_module,
}


@pytest.mark.parametrize("variant", CLAMP_FACTORIES)
def test_modules_with_equal_repr_have_distinct_cache_entries(store, feature_passes, variant):
    for limit in (0.5, 0.75, 0.5):
        assert (
            get_features(store, nn.Sequential(CLAMP_FACTORIES[variant](limit), nn.Flatten())).max() == limit
        )
    assert len(feature_passes) == 2


@pytest.mark.parametrize("limit_gb", ["1", "0"])
def test_output_check_detects_change_missed_by_digest(store, monkeypatch, limit_gb):
    monkeypatch.setenv("VISIONKIT_CACHE_GB", limit_gb)
    module = nn.Sequential(nn.ReLU(), nn.Flatten())
    original_features = get_features(store, module).copy()
    assert np.array_equal(get_features(store, module, compute=False), original_features)
    monkeypatch.setattr(nn.functional, "relu", lambda values, inplace: 2 * values)
    assert get_features(store, module, compute=False) is None
    assert np.array_equal(get_features(store, module), 2 * original_features)


def record_batch_sizes(monkeypatch):
    batch_sizes = []
    compute_batch = features.FeatureComputation._compute_batch_features

    def record_batch(self, indices):
        batch_sizes.append(len(indices))
        return compute_batch(self, indices)

    monkeypatch.setattr(features.FeatureComputation, "_compute_batch_features", record_batch)
    return batch_sizes


def create_store(indices):
    """Return a store of 224 px images, for which the batch size is 16."""
    images = np.stack([np.random.default_rng(i).integers(0, 256, (224, 224, 3), np.uint8) for i in indices])
    return ImageStore(images, [str(index) for index in indices])


POOLING_EXPRESSION = "images.mean(dim=(2, 3))"


@pytest.mark.parametrize(
    ("expression", "expected_batch_sizes"),
    [
        # Two sampled images, the check of the cached rows, and the padded batches of missing rows.
        (POOLING_EXPRESSION, [2, 16, 16]),
        (f"{POOLING_EXPRESSION} + len(images)", [2, 16, 16]),
        (f"{POOLING_EXPRESSION} - images.mean()", [2, 16, *[16] * 7]),
        (f"{POOLING_EXPRESSION} + torch.arange(len(images))[:, None]", [2, 16, *[16] * 7]),
    ],
    ids=["independent of batch", "depends on batch size", "depends on other images", "depends on position"],
)
def test_incremental_features_equal_cold_cache_features(monkeypatch, expression, expected_batch_sizes):
    module = create_notebook_module(expression, torch=torch)
    extended_store = create_store([100, *range(50), 101, 102, 103, 104, *range(50, 100)])
    expected = get_features(extended_store, module).copy()
    array_cache.clear_arrays()
    get_features(create_store(range(100)), module)
    batch_sizes = record_batch_sizes(monkeypatch)
    assert np.array_equal(get_features(extended_store, module), expected)
    assert batch_sizes == expected_batch_sizes


def test_subset_computes_only_requested_rows_and_superset_reuses_them(monkeypatch):
    module = create_notebook_module(f"{POOLING_EXPRESSION} + len(images)")
    store = create_store(range(70))
    expected = get_features(store, module).copy()
    array_cache.clear_arrays()
    batch_sizes = record_batch_sizes(monkeypatch)
    indices = np.arange(69, 0, -2)
    subset = get_features(store, module, indices=indices)
    assert batch_sizes == [2, 16, 16, 16]
    assert subset.shape == expected.shape
    assert np.array_equal(subset[indices, :2], expected[indices, :2])
    assert np.array_equal(subset[:, 1:][indices], expected[indices, 1:])
    for read_absent_row in (lambda rows: rows[[1, 2]], lambda rows: rows[:, 1:][2], list, np.asarray):
        with pytest.raises(LookupError, match="computed"):
            read_absent_row(subset)

    batch_sizes.clear()
    indices = np.union1d(indices, range(20))
    assert np.array_equal(get_features(store, module, indices=indices)[indices], expected[indices])
    assert batch_sizes == [2, 16, 16]  # sampled images, the check of the cached rows, and 10 new rows
    with pytest.raises(ValueError, match=r"`indices` must be .* \[0, 70\); got \[70\]"):
        get_features(store, module, indices=np.array([70]))


def test_one_batch_verifies_several_arrays_separately(monkeypatch):
    module = nn.Sequential(nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten())
    expected = get_features(create_store(range(60)), module).copy()
    array_cache.clear_arrays()
    get_features(create_store(range(20)), module)
    get_features(create_store(range(40, 60)), module)
    with monkeypatch.context() as patch:
        patch.setattr(nn.functional, "relu", lambda values, inplace: 1.00001 * values.relu())
        get_features(create_store(range(20, 40)), module)
    batch_sizes = record_batch_sizes(monkeypatch)
    assert np.array_equal(get_features(create_store(range(60)), module), expected)
    assert batch_sizes == [2, 16, 16, 16, 16]  # sampled images, two checks, and the 20 rows that fail


def test_shared_batch_detects_dependence_on_one_position():
    module = create_notebook_module(
        f"{POOLING_EXPRESSION} + (torch.arange(len(images)) == 15)[:, None]", torch=torch
    )
    expected = get_features(create_store(range(51)), module).copy()
    array_cache.clear_arrays()
    for start in (0, 17, 34):
        get_features(create_store(range(start, start + 17)), module)
    assert np.array_equal(get_features(create_store(range(51)), module), expected)


def test_valid_arrays_share_one_batch(monkeypatch):
    module = create_notebook_module(POOLING_EXPRESSION)
    for start in (0, 17, 34):
        get_features(create_store(range(start, start + 17)), module)
    batch_sizes = record_batch_sizes(monkeypatch)
    get_features(create_store(range(51)), module)
    assert batch_sizes == [2, 16]


def test_cached_rows_are_invalidated_by_library_change(monkeypatch):
    module = nn.Sequential(nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten())
    original_features = get_features(create_store(range(48)), module).copy()
    relu = nn.functional.relu
    monkeypatch.setattr(nn.functional, "relu", lambda values, inplace: 1.00001 * relu(values))
    assert (get_features(create_store(range(49)), module)[:48] > original_features).all()


@pytest.mark.usefixtures("short_patch_training")
def test_train_reuses_review_features(monkeypatch, make_photos, tmp_path):
    data_directory = make_photos(tmp_path / "data", ("red", "green", "blue"), count_per_class=6, size=80)
    monkeypatch.setattr("visionkit.datasets.cache.feature_computation._MAX_CPU_BATCH_SIZE", 4)
    options = {"recipe": "auto", "model": "dinov2_patches", "device": "cpu"}
    visionkit.train(data_directory, tmp_path / "cold", **options)
    array_cache.clear_arrays()
    visionkit.suggest(None, data_directory, count=1, device="cpu")
    batch_sizes = record_batch_sizes(monkeypatch)
    visionkit.train(data_directory, tmp_path / "warm", **options)
    # Each of the 2 networks computes at most 2 of its 5 batches: the cache check and the uncached remainder.
    assert 0 < batch_sizes.count(4) <= 2 * 2
    for name in ("model.safetensors", "predictions.csv"):
        assert (tmp_path / "warm" / name).read_bytes() == (tmp_path / "cold" / name).read_bytes()


def test_module_digest_is_invariant_to_module_use():
    model = build("model", "mobilenet_v3", num_classes=2, pretrained=False)
    digest = compute_module_digest(model.backbone)
    model.freeze().to(memory_format=torch.channels_last)(torch.zeros(2, 3, 32, 32))
    model.backbone.register_forward_hook(print).remove()
    assert (
        compute_module_digest(model.backbone)
        == compute_module_digest(copy.deepcopy(model).backbone)
        == digest
    )


def assert_has_features(thread_count):
    """Compute the features with 1 thread, or load them with a `thread_count` of 2."""
    torch.set_num_threads(thread_count)
    torch.manual_seed(0)
    model = build("model", "mobilenet_v3", num_classes=1 + thread_count, pretrained=False)
    store = open_data(make_images(12, size=48)).store
    assert get_features(store, model.backbone, compute=thread_count == 1) is not None


def test_features_are_shared_between_processes_threads_and_heads(tmp_path):
    assert_has_features(1)
    expected_paths = {entry.path for entry in array_cache.list_cache_entries()}
    # The fork server is a separate interpreter, with its own seed for string hashes.
    status, output = ChildProcess(tmp_path / "log", assert_has_features, 2).wait()
    assert status == 0, output
    assert {entry.path for entry in array_cache.list_cache_entries()} == expected_paths
