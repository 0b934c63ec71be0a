"""End-to-end test of a server subprocess on the loopback interface."""

import re

import httpx2
import pytest

import visionkit
from benchmarks.serving import MAX_UPLOAD_MEGABYTES, apply_load, run_server

pytest.importorskip("fastapi")
EXCLUDED_LIBRARY_PATTERN = re.compile(r"[/\\](torch|scipy|cv2|matplotlib)[/\\]")


def test_export_serves_32_clients_without_training_dependencies(trained_run, photos, tmp_path):
    visionkit.export(trained_run, tmp_path / "model.onnx")
    path = photos / "blue" / "1.png"
    options = ("--max-megabytes", MAX_UPLOAD_MEGABYTES, "--feedback", tmp_path / "feedback")
    with run_server(tmp_path / "model.onnx", *options) as (base_url, server):
        load_result = apply_load(base_url, server, client_count=32, request_count=400)
        with httpx2.Client(base_url=base_url, trust_env=False) as client:
            prediction = client.post("/predict", files={"file": path.read_bytes()}).json()
            explanation = client.post("/explain", files={"file": path.read_bytes()}).json()
            client.post("/feedback", files={"file": path.read_bytes()}, data={"label": "pink"})
            assert client.get("/model").json()["new_classes"] == ["pink"]
        if hasattr(server, "memory_maps"):
            assert not [
                mapping.path
                for mapping in server.memory_maps()
                if EXCLUDED_LIBRARY_PATTERN.search(mapping.path)
            ]
    assert load_result.unexpected == []
    assert {status for _, status in load_result.status_counts} == {200, 413, 422}
    assert load_result.memory_megabytes[-1] - load_result.memory_megabytes[2] < 15
    assert prediction["probabilities"] == pytest.approx(
        visionkit.load(trained_run).predict(path)[0].probabilities, abs=1e-4
    )
    assert (explanation["image"][:10], explanation["grad_cam"]) == ("data:image", None)
