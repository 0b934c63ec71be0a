"""Tests of device selection with mocked GPUs. tests/engine/test_cuda.py requires a physical GPU."""

from unittest.mock import Mock

import pytest
import torch
from torch import nn

from visionkit.engine.memory_format import apply_memory_format
from visionkit.errors import DataError, OptionError, TrainingError, VisionkitWarning
from visionkit.models.runtime import devices


@pytest.fixture(autouse=True)
def _disable_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("nvidia_smi_path", "requested_device", "expects_install_hint"),
    [(None, "auto", False), ("smi", "auto", True), ("smi", "cpu", False)],
)
def test_selection_logs_device_and_reports_undetected_gpu(
    nvidia_smi_path, requested_device, expects_install_hint, monkeypatch, capsys
):
    monkeypatch.setattr(devices.shutil, "which", lambda _: nvidia_smi_path)
    assert devices.select_and_log_device(requested_device).type == "cpu"
    stderr = capsys.readouterr().err
    assert stderr.startswith("Using the CPU.")
    assert ("pytorch.org" in stderr) == expects_install_hint


def test_unsupported_gpu_falls_back_to_cpu_unless_requested(monkeypatch):
    for name, value in {"is_available": True, "current_device": 0, "device_count": 1}.items():
        monkeypatch.setattr(torch.cuda, name, Mock(return_value=value))
    monkeypatch.setattr(torch, "ones", Mock(side_effect=torch.AcceleratorError("no kernel image\nmore")))
    with pytest.warns(VisionkitWarning, match=r"\(no kernel image\). Install"):
        assert devices.select_device().type == "cpu"
    with pytest.raises(OptionError, match="no kernel image"):
        devices.select_device("cuda")


def test_unusable_mps_falls_back_to_cpu(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", Mock(side_effect=RuntimeError("MPS backend out of memory")))
    with pytest.warns(VisionkitWarning, match="Falling back to the CPU.*MPS backend"):
        assert devices.select_device().type == "cpu"


@pytest.mark.parametrize(
    ("error", "expected_type", "message"),
    [
        (torch.OutOfMemoryError("Tried to allocate"), TrainingError, "ran out of memory"),
        (RuntimeError("MPS backend out of memory"), TrainingError, "ran out of memory"),
        (
            NotImplementedError("not currently implemented for the MPS device"),
            TrainingError,
            "`device` to cpu",
        ),
        (RuntimeError("shapes cannot be multiplied"), DataError, "does not accept inputs of shape"),
    ],
)
def test_device_errors_are_distinguished_from_input_errors(error, expected_type, message):
    model = nn.Flatten()
    model.forward = Mock(side_effect=error)
    with pytest.raises(expected_type, match=message):
        apply_memory_format(model, torch.zeros(1, 3, 4, 4))


def test_cpu_allocation_failure_is_detected_as_oom():
    with pytest.raises(RuntimeError) as exception_info:
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(TrainingError, match="ran out of memory"):
        devices.raise_if_device_error(exception_info.value)


@pytest.mark.parametrize(
    ("device_type", "groups", "expected_format"),
    [
        ("mps", 1, torch.contiguous_format),
        ("cuda", 1, torch.channels_last),
        ("cuda", 3, torch.contiguous_format),
        ("cpu", 3, torch.channels_last),
    ],
)
def test_memory_format_depends_on_device_and_grouped_convolutions(device_type, groups, expected_format):
    class MockDeviceTensor(torch.Tensor):
        device = torch.device(device_type)

    model = nn.Sequential(nn.Conv2d(3, 6, 3, groups=groups), nn.BatchNorm2d(6), nn.Flatten())
    assert (
        apply_memory_format(model, torch.zeros(1, 3, 4, 4).as_subclass(MockDeviceTensor))[0]
        is expected_format
    )
    assert model[0].weight.is_contiguous(memory_format=expected_format)
