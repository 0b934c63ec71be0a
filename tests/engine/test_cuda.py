import contextlib

import numpy as np
import pytest
import torch

import visionkit
from tests.engine.helpers import (
    InterruptCallback,
    assert_same_weights,
    make_engine,
    make_images,
    make_network,
    make_tensors,
)
from visionkit import build
from visionkit.engine import Checkpoint, CosineLR, GradientClipping, memory_format
from visionkit.models.runtime.batching import to_device

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="requires an NVIDIA GPU"),
]


@pytest.fixture(params=[torch.bfloat16, torch.float16])
def autocast_dtype(request, monkeypatch):
    if request.param is torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("the GPU does not support bfloat16")
    monkeypatch.setattr(memory_format, "select_autocast_dtype", lambda *_: request.param)
    return request.param


def test_mixed_precision_converges_and_evaluates_in_float32(autocast_dtype):
    model = make_network(norm=False)
    output_dtypes = set()
    model[0].register_forward_hook(lambda layer, _, output: output_dtypes.add((layer.training, output.dtype)))
    optimizer = torch.optim.Adam(model.parameters(), 0.02, fused=True)
    engine = make_engine(model, GradientClipping(), optimizer=optimizer, device="cuda")
    engine.train(make_images(), 10)
    assert engine.test(make_images()).accuracy == 1
    assert output_dtypes == {(True, autocast_dtype), (False, torch.float32)}


def test_resume_matches_uninterrupted_run_and_loads_on_cpu(tmp_path, autocast_dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)

    def train_model(run_directory, *extra_callbacks):
        callbacks = [CosineLR(), *extra_callbacks, Checkpoint(run_directory, every_seconds=0)]
        model = make_network()
        make_engine(model, *callbacks, device="cuda").train(make_tensors(24), 3, resume=True)
        return model.cpu()

    with contextlib.suppress(KeyboardInterrupt):
        train_model(tmp_path / "interrupted", InterruptCallback(4))
    expected_model = train_model(tmp_path / "uninterrupted")
    assert_same_weights(train_model(tmp_path / "interrupted"), expected_model, 1e-5)
    loaded_model = make_network(seed=1)
    visionkit.load(tmp_path / "uninterrupted", model=loaded_model, device="cpu")
    assert_same_weights(loaded_model, expected_model)


def test_batch_transfer_uses_pinned_memory(monkeypatch):
    pinned_dtypes = []
    original_pin_memory = torch.Tensor.pin_memory

    def record_pin_memory(tensor):
        pinned_dtypes.append(tensor.dtype)
        return original_pin_memory(tensor)

    monkeypatch.setattr(torch.Tensor, "pin_memory", record_pin_memory)
    pixels = torch.from_numpy(make_images()[0])
    assert torch.equal(to_device(pixels, torch.device("cuda")).cpu(), pixels)
    make_engine(make_network(), device="cuda").train(make_images(), 1)
    assert len(pinned_dtypes) > 6
    assert set(pinned_dtypes) == {torch.uint8}


@pytest.mark.parametrize("name", ["flip", "shift", "mixup", "cutmix"])
def test_cuda_augmentation_matches_cpu(name):
    augmentation = build("augmentation", name)
    images, labels = make_tensors(7)
    targets = torch.eye(3)[labels]
    actual = augmentation(images.cuda(), targets.cuda(), np.random.default_rng(0))
    assert all(tensor.is_cuda for tensor in actual)
    expected = augmentation(images, targets, np.random.default_rng(0))
    torch.testing.assert_close(actual, expected, check_device=False)
