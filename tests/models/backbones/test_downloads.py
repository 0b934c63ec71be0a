"""Tests of weight downloads, using the real clients and a local mock of the Hugging Face Hub."""

import hashlib
import io
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
import safetensors.torch
import torch

from visionkit import build
from visionkit.errors import ModelError
from visionkit.models.backbones import downloads, timm_source
from visionkit.models.backbones.downloads import (
    PINNED_REVISIONS,
    PinnedRevision,
    load_hub_weights,
    load_url_weights,
)

STATE_DICT = {"weight": torch.arange(1.0, 1001)}
WEIGHTS_BYTES = safetensors.torch.save(STATE_DICT)
SHA256 = hashlib.sha256(WEIGHTS_BYTES).hexdigest()
PINNED_COMMIT = "b" * 40
CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: content[:2000] + bytes(100) + content[2100:],
}


def serialize_state_dict(state_dict):
    buffer = io.BytesIO()
    torch.save(state_dict, buffer)
    return buffer.getvalue()


@pytest.fixture
def mock_hub(monkeypatch, tmp_path):
    files = {}
    requests = []

    class HubRequestHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            content = files.get(self.path, b"")
            sha256 = hashlib.sha256(content).hexdigest()
            self.send_response(200 if content else 404)
            self.send_header("X-Repo-Commit", PINNED_COMMIT if PINNED_COMMIT in self.path else sha256[:40])
            self.send_header("ETag", sha256)
            self.send_header("Content-Length", str(len(content)))
            if not content:
                self.send_header(
                    "X-Error-Code", "EntryNotFound" if "main" in self.path else "RevisionNotFound"
                )
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(files.get(self.path, b""))

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), HubRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        constants = huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setenv("TORCH_HOME", str(tmp_path))
        monkeypatch.setattr(
            downloads, "PINNED_REVISIONS", {"lab/pinned": PinnedRevision(PINNED_COMMIT, SHA256)}
        )
        files["/lab/unpinned/resolve/main/model.safetensors"] = WEIGHTS_BYTES
        files[f"/lab/pinned/resolve/{PINNED_COMMIT}/model.safetensors"] = WEIGHTS_BYTES
        yield SimpleNamespace(url=url, files=files, requests=requests)
        server.shutdown()


def assert_weights_load(repository):
    assert torch.equal(load_hub_weights(repository, "model.safetensors")["weight"], STATE_DICT["weight"])


@pytest.mark.parametrize("setting", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_download_accepts_timeout_above_system_limit(mock_hub, monkeypatch, setting):
    monkeypatch.setattr(huggingface_hub.constants, setting, 10**9)
    assert_weights_load("lab/pinned")


@pytest.mark.links
@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("repository", ["lab/pinned", "lab/unpinned"])
def test_corrupt_hub_file_is_downloaded_again(mock_hub, tmp_path, repository, corruption):
    assert_weights_load(repository)
    [path] = tmp_path.rglob("model.safetensors")
    path.write_bytes(CORRUPTIONS[corruption](WEIGHTS_BYTES))
    assert_weights_load(repository)
    assert path.read_bytes() == WEIGHTS_BYTES
    mock_hub.requests.clear()
    assert_weights_load(repository)
    assert mock_hub.requests == []


def test_offline_error_names_corrupt_file(mock_hub, monkeypatch, tmp_path):
    assert_weights_load("lab/pinned")
    [path] = tmp_path.rglob("model.safetensors")
    path.write_bytes(WEIGHTS_BYTES[:100])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match=r"model.safetensors is corrupt. Cannot download"):
        assert_weights_load("lab/pinned")


def test_pinned_weights_ignore_changes_to_main_branch(mock_hub):
    mock_hub.files["/lab/pinned/resolve/main/model.safetensors"] = safetensors.torch.save(
        {"weight": torch.ones(1)}
    )
    huggingface_hub.hf_hub_download("lab/pinned", "model.safetensors")
    assert_weights_load("lab/pinned")


def test_main_branch_requires_pinned_sha256(mock_hub):
    mock_hub.files.clear()
    main_path = "/lab/pinned/resolve/main/model.safetensors"
    mock_hub.files[main_path] = CORRUPTIONS["zeroed"](WEIGHTS_BYTES)
    with pytest.raises(ModelError, match=f"expected {SHA256}"):
        assert_weights_load("lab/pinned")
    mock_hub.files[main_path] = WEIGHTS_BYTES
    assert_weights_load("lab/pinned")
    mock_hub.requests.clear()
    assert_weights_load("lab/pinned")
    assert mock_hub.requests == []


def test_torch_format_repository_loads_tensors_only(mock_hub):
    mock_hub.files["/lab/old/resolve/main/pytorch_model.bin"] = serialize_state_dict(STATE_DICT)
    mock_hub.files["/lab/pickled/resolve/main/pytorch_model.bin"] = serialize_state_dict(
        {"weight": torch.nn.Identity()}
    )
    assert_weights_load("lab/old")
    with pytest.raises(ModelError, match="objects other than tensors"):
        assert_weights_load("lab/pickled")


@pytest.mark.parametrize(
    ("corruption", "check_hash"), [("truncated", False), ("empty", False), ("zeroed", True)]
)
def test_corrupt_url_file_is_downloaded_again(mock_hub, tmp_path, capsys, corruption, check_hash):
    content = serialize_state_dict(STATE_DICT)
    filename = f"model-{hashlib.sha256(content).hexdigest()[:8]}.pth"
    mock_hub.files[f"/{filename}"] = content
    url = f"{mock_hub.url}/{filename}"
    load_url_weights(url, check_hash=check_hash)
    (tmp_path / "hub" / "checkpoints" / filename).write_bytes(CORRUPTIONS[corruption](content))
    for _ in range(2):
        assert torch.equal(load_url_weights(url, check_hash=check_hash)["weight"], STATE_DICT["weight"])
    assert len(mock_hub.requests) == 2
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("resnet18", "resnet50", "vgg16", "densenet201", "mobilenet_v3")),
        *((name, {}) for name in ("mobilenet_patches", "mobilenet_shallow", "timm/convnext_tiny.fb_in22k")),
        ("dinov2_patches", {"size": "small"}),
        ("dinov2_patches", {"size": "base"}),
    ],
)
def test_built_in_models_have_pinned_weights(monkeypatch, name, options):
    def raise_with_pin_status(repository, filename):
        raise ModelError(f"{filename} pinned: {repository in PINNED_REVISIONS}")

    monkeypatch.setattr(timm_source, "load_hub_weights", raise_with_pin_status)
    with pytest.raises(ModelError, match=r"model\.safetensors pinned: True"):
        build("model", name, num_classes=2, **options)
