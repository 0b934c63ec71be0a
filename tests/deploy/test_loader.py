import json
from unittest.mock import Mock

import onnx
import pytest

import visionkit
from visionkit.deploy.onnx.runtime import (
    CPU_PROVIDER,
    CUDA_PROVIDER,
    TENSORRT_PROVIDER,
    ExecutionProvider,
    onnxruntime,
    select_provider,
)
from visionkit.errors import ModelError, OptionError

requires_cpu_build = pytest.mark.skipif(
    CUDA_PROVIDER in onnxruntime.get_available_providers(), reason="onnxruntime-gpu is installed"
)


def save_modified_export(onnx_export, path, **model_card_overrides):
    model = onnx.load(onnx_export.path)
    entry = model.metadata_props[0]
    entry.value = json.dumps(json.loads(entry.value) | {"checksums": []} | model_card_overrides)
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("end_offset", [0, 10, 5000, -20])
def test_predict_reports_truncated_export_as_corrupt(cli, onnx_export, photos, tmp_path, end_offset):
    (tmp_path / "truncated.onnx").write_bytes(onnx_export.path.read_bytes()[:end_offset])
    status, _, stderr = cli("predict", tmp_path / "truncated.onnx", photos)
    assert status == 1
    assert "truncated.onnx is corrupt" in stderr


def test_load_rejects_onnx_file_without_model_card(onnx_export, tmp_path):
    model = onnx.load(onnx_export.path)
    model.ClearField("metadata_props")
    onnx.save(model, tmp_path / "no_metadata.onnx")
    with pytest.raises(ModelError, match="no visionkit model card"):
        visionkit.load(tmp_path / "no_metadata.onnx")


def test_load_rejects_newer_format_version(onnx_export, tmp_path):
    with pytest.raises(ModelError, match="upgrade visionkit"):
        visionkit.load(save_modified_export(onnx_export, tmp_path / "newer.onnx", format_version=99))


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [({"classes": ["one"]}, "lists 1 classes"), ({"preprocessing": {"size": 9}}, "shape")],
)
def test_predict_reports_mismatch_between_model_card_and_graph(
    onnx_export, photos, tmp_path, overrides, expected_message
):
    with pytest.raises(ModelError, match=expected_message):
        visionkit.load(save_modified_export(onnx_export, tmp_path / "edited.onnx", **overrides)).predict(
            photos / "red"
        )


def test_load_rejects_external_tensor_data(onnx_export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.load(onnx_export.path), "split.onnx", save_as_external_data=True, location="weights.bin")
    with pytest.raises(ModelError, match="external data files"):
        visionkit.load("split.onnx")


def test_load_accepts_class_named_location(onnx_export, tmp_path):
    classes = ["location", "\x00location", "\x08location"]
    path = save_modified_export(onnx_export, tmp_path / "a.onnx", classes=classes)
    assert visionkit.load(path).classes == classes


def test_load_rejects_invalid_paths_and_options(trained_run, onnx_export, tmp_path):
    with pytest.raises(ModelError, match="does not exist"):
        visionkit.load(tmp_path / "missing.onnx")
    with pytest.raises(ModelError, match="unsupported file format"):
        visionkit.load(trained_run.folder / "model.safetensors")
    with pytest.raises(OptionError, match="is a directory"):
        visionkit.load(trained_run, provider="cpu")
    with pytest.raises(OptionError, match="includes its model"):
        visionkit.load(onnx_export, model=object())


@requires_cpu_build
@pytest.mark.parametrize("option", ["--provider=cuda", "--provider=TensorRT", "--device=cuda:1"])
def test_predict_rejects_unavailable_provider(cli, onnx_export, photos, option):
    status, stdout, stderr = cli("predict", onnx_export.path, photos, option)
    assert (status, stdout) == (1, "")
    assert "onnxruntime-gpu" in stderr


@requires_cpu_build
def test_load_reports_provider_initialization_failure(onnx_export, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA_PROVIDER, CPU_PROVIDER])
    monkeypatch.setattr(onnxruntime, "preload_dlls", preload_mock := Mock())
    with (
        pytest.warns(UserWarning, match=CUDA_PROVIDER),
        pytest.raises(OptionError, match="cuda failed to initialise"),
    ):
        visionkit.load(onnx_export, provider="cuda")
    preload_mock.assert_called_once()


def test_select_provider_resolves_device_and_provider_name(monkeypatch):
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: [TENSORRT_PROVIDER, CUDA_PROVIDER, CPU_PROVIDER]
    )
    assert select_provider(None, "auto") == ExecutionProvider(CPU_PROVIDER)
    assert (
        select_provider(None, "cuda")
        == select_provider(CUDA_PROVIDER, "auto")
        == ExecutionProvider(CUDA_PROVIDER)
    )
    assert select_provider("TensorRT", "cuda:1") == ExecutionProvider(TENSORRT_PROVIDER, 1)
    for provider, device in [("cuda", "cpu"), ("cpu", "cuda"), (None, "gpu"), ("cudda", "auto")]:
        with pytest.raises(OptionError):
            select_provider(provider, device)
