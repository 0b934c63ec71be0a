"""The public API on a simulated GPU. tests/engine/test_cuda.py requires a real GPU."""

import contextlib
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import visionkit
from tests.accelerator import simulate_accelerator
from tests.engine.helpers import (
    InterruptCallback,
    assert_same_weights,
    make_engine,
    make_images,
    make_network,
    make_tensors,
)
from visionkit.datasets import open_data
from visionkit.engine import Checkpoint, batch_sources
from visionkit.search.plans import CANDIDATES_BY_PLAN

BATCH_AUGMENTATIONS = ["flip", "shift", "warp", "lighting", "erase", "mixup", "cutmix"]


@pytest.fixture
def mps():
    with simulate_accelerator("mps") as gpu:
        yield gpu


def assert_inference_matches_cpu(run, paths):
    gpu_predictor = visionkit.load(run)
    cpu_predictor = visionkit.load(run, device="cpu")
    assert gpu_predictor.backend.device.type != "cpu"
    for actual, expected in zip(gpu_predictor.predict(paths), cpu_predictor.predict(paths), strict=True):
        assert actual.probabilities == pytest.approx(expected.probabilities, abs=1e-3)
    np.testing.assert_allclose(gpu_predictor.embed(paths), cpu_predictor.embed(paths), atol=1e-3)
    gpu_heatmap = gpu_predictor.explain(paths[0])[1]
    np.testing.assert_allclose(gpu_heatmap, cpu_predictor.explain(paths[0])[1], atol=1e-2)


@pytest.mark.usefixtures("short_patch_training")
def test_default_plan_trains_predicts_and_updates(mps, make_photos, tmp_path, monkeypatch):
    monkeypatch.setitem(CANDIDATES_BY_PLAN, "auto", ["shallow_probe", "dinov2_small_probe"])
    photos = make_photos(tmp_path / "photos", size=96)  # smaller images select training from scratch
    run = visionkit.train(photos, tmp_path / "run", image_size=32)
    assert {"conv2d", "scaled_dot_product_attention", "backward"} <= mps.calls  # both candidates ran
    assert run.metrics["test"]["accuracy"] >= 0.75
    assert (run.folder / "out_of_fold.csv").exists()
    assert_inference_matches_cpu(run, [photos / "red/0.png", photos / "green/0.png"])
    new_photos = make_photos(tmp_path / "new", ["pink"], 1, 96, seed=1)
    updated_run = visionkit.update(run, new_photos, tmp_path / "updated")
    assert "pink" in visionkit.load(updated_run).classes


@pytest.mark.parametrize("device_type", ["mps", "cuda"])
def test_patch_head_trains_on_multilabel_data(device_type, make_multilabel_table, tmp_path):
    table_path = make_multilabel_table(tmp_path / "data")
    options = {"image_size": 32, "epochs": 1, "batch_size": 8}
    with simulate_accelerator(device_type) as gpu:
        run = visionkit.train(table_path, tmp_path / "run", model="mobilenet_patches", **options)
        assert_inference_matches_cpu(run, [table_path.parent / "0.png"])
    assert {"topk", "backward"} <= gpu.calls  # the patch head trained on the GPU
    assert run.metrics["test"]["mean_average_precision"] > 0.7


def test_multi_stage_run_supports_evaluate_prune_and_export(mps, photos, make_photos, tmp_path):
    pytest.importorskip("torch_pruning")
    recipe = {
        "model": {"name": "compact_convnet", "width": 8},
        "loss": {"name": "class_weighted"},
        "optimizer": {"name": "adamw", "lr": 0.01},
        "callbacks": [{"name": "weight_average"}],
        "epochs": 6,
        "batch_size": 8,
        "stages": [
            {"name": "all", "epochs": 5, "augmentations": [{"name": "mixup"}, {"name": "shift"}]},
            {"name": "last", "freeze": 1},
        ],
    }
    run = visionkit.train(photos, tmp_path / "run", recipe=recipe)
    test_directory = make_photos(tmp_path / "unseen", ("red", "green", "blue"), 2, seed=1)
    assert visionkit.evaluate(run, test_directory).metrics["test"]["accuracy"] == 1
    pruned_run = visionkit.prune(run, tmp_path / "pruned", epochs=1, settings={"stages.0.passes": 1})
    paths = [*test_directory.glob("*/0.png")]
    assert_inference_matches_cpu(pruned_run, paths)
    visionkit.export(pruned_run, tmp_path / "model.onnx")
    actual, expected = (visionkit.load(model).embed(paths) for model in (tmp_path / "model.onnx", pruned_run))
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_suggest_covers_every_class(mps, make_photos, tmp_path):
    image_pool = make_photos(tmp_path, count_per_class=2, seed=707)
    assert {path.parent.name for path in visionkit.suggest(None, image_pool, 2)} == {"red", "green"}
    assert "scaled_dot_product_attention" in mps.calls


@pytest.mark.parametrize(
    ("device_type", "training_dtype", "loss", "optimizer"),
    [
        ("mps", torch.float32, "focal", "muon"),
        ("cuda", torch.bfloat16, "class_weighted", "adamw"),
        ("cuda", torch.float16, "cross_entropy", "sgd"),
    ],
)
def test_resume_matches_uninterrupted_run(device_type, training_dtype, loss, optimizer, tmp_path):
    output_dtypes = set()

    def record_dtype(layer, _, output):
        output_dtypes.add((layer.training, output.dtype))

    def train_model(run_directory, *extra_callbacks):
        model = make_network()
        model[0].register_forward_hook(record_dtype)
        checkpoint = Checkpoint(run_directory, every_seconds=0)
        callbacks = ["gradient_clipping", "weight_average", *extra_callbacks, checkpoint]
        engine = make_engine(
            model,
            *callbacks,
            loss=loss,
            optimizer=optimizer,
            augmentations=BATCH_AUGMENTATIONS,
            device="auto",
        )
        engine.train(make_tensors(24), 2, val=make_tensors(6), resume=True)
        assert model[0].weight.device.type == device_type
        return model.cpu()

    with simulate_accelerator(device_type, bfloat16=training_dtype is torch.bfloat16):
        with contextlib.suppress(KeyboardInterrupt):
            train_model(tmp_path / "interrupted", InterruptCallback(4))
        assert_same_weights(train_model(tmp_path / "interrupted"), train_model(tmp_path / "uninterrupted"))
    assert output_dtypes == {(True, training_dtype), (False, torch.float32)}


def test_find_lr_matches_cpu(mps):
    actual, expected = (
        make_engine(make_network(dropout=0), device=device).find_lr(make_tensors(), start=1e-4, steps=25)
        for device in ("mps", "cpu")
    )
    assert actual.suggestion == pytest.approx(expected.suggestion)


@pytest.mark.parametrize("data_device", ["cpu", "mps"])
@pytest.mark.parametrize(
    "make_data", [lambda *pair: pair, TensorDataset, lambda *pair: DataLoader(TensorDataset(*pair), 8)]
)
def test_engine_accepts_tensors_on_either_device(mps, make_data, data_device):
    def compute_logits(data, device):
        engine = make_engine(make_network(dropout=0), device=device)
        engine.train(data, 1)
        return engine.test(data).logits

    inputs, labels = make_tensors(16)
    data = make_data(
        inputs.double() if data_device == "cpu" else inputs.to(data_device), labels.to(data_device)
    )
    actual = compute_logits(data, "mps")
    np.testing.assert_allclose(actual, compute_logits(make_data(inputs, labels), "cpu"), atol=1e-3)


@pytest.mark.parametrize("data_device", ["cpu", "mps"])
def test_only_cpu_tensors_are_prefetched(mps, data_device, monkeypatch):
    prefetch_spy = Mock(wraps=batch_sources._prefetch_batches)
    monkeypatch.setattr(batch_sources, "_prefetch_batches", prefetch_spy)
    make_engine(make_network(), device="mps").train([tensor.to(data_device) for tensor in make_tensors(8)], 1)
    assert prefetch_spy.called == (data_device == "cpu")


@pytest.mark.parametrize(
    "make_data", [lambda *pair: pair, TensorDataset, lambda *pair: [[*tensor] for tensor in pair]]
)
def test_open_data_accepts_gpu_images(mps, make_data):
    data = make_data(*(torch.from_numpy(array).to("mps") for array in make_images(6)))
    assert open_data(data).labels.tolist() == [0, 1, 2] * 2
