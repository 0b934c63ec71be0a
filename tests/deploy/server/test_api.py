import asyncio
import base64
import io
import json
import socket
import sys
from unittest.mock import ANY

import httpx2
import pytest
from PIL import Image

from visionkit.datasets.formats.directories import list_class_directories
from visionkit.datasets.options import DatasetOptions
from visionkit.deploy.server import Limits, create_app

testclient = pytest.importorskip("fastapi.testclient")
BASE_URL = "http://127.0.0.1:8000"
MULTIPART_HEADERS = {"content-type": "multipart/form-data; boundary=x"}
FILE_PART_HEADER = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a.png"\r\n\r\n'


@pytest.fixture
def client(predictor, tmp_path):
    app = create_app(predictor, feedback=tmp_path / "feedback", allowed_hosts=["Lab"], limits=Limits(0.1, 1))
    return testclient.TestClient(app, base_url=BASE_URL)


def create_upload(path):
    return {"file": (path.name, path.read_bytes())}


def encode_png(size):
    Image.new("1", size).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def test_predict_response_matches_cli_output(client, cli, trained_run, photos):
    path = photos / "green" / "3.png"
    cli_prediction = json.loads(cli("predict", trained_run.folder, path, "--json")[1])
    assert client.post("/predict", files=create_upload(path)).json() == cli_prediction | {"path": "3.png"}


def test_server_provides_metadata_without_external_resources(client):
    assert client.get("/health").json() == {"status": "ok"}
    assert client.get("/model").json()["classes"] == ["blue", "green", "red"]
    predict_operation = client.get("/openapi.json").json()["paths"]["/predict"]["post"]
    assert {"200", "413", "422"} <= predict_operation["responses"].keys()
    assert client.get("/docs").status_code == 404
    assert "frame-ancestors 'none'" in client.get("/").headers["content-security-policy"]


@pytest.mark.parametrize("route", ["/predict", "/explain", "/feedback"])
@pytest.mark.parametrize(
    ("content", "expected_status", "expected_message"),
    [
        (b"", 422, "empty"),
        (b"some text", 422, "not an image"),
        (encode_png((900, 900))[:-60], 422, "truncated"),
        (encode_png((1001, 1000)), 413, "1 megapixels"),
        (bytes(100_001), 413, "0.1 MB"),
        (bytes(200_000), 413, "0.1 MB"),
    ],
    ids=["empty", "text", "truncated", "pixel_limit", "byte_limit", "content_length"],
)
def test_invalid_upload_returns_error_message(
    client, tmp_path, route, content, expected_status, expected_message
):
    response = client.post(route, files={"file": ("a.png", content)}, data={"label": "red"})
    assert (response.status_code, expected_message in response.json()["error"]) == (expected_status, True)
    assert not any((tmp_path / "feedback").iterdir())


@pytest.mark.parametrize(
    "request_options",
    [
        {},
        {"json": {"file": "a"}},
        {"data": {"file": "a"}},
        {"content": b"nonsense", "headers": MULTIPART_HEADERS},
    ],
)
def test_request_without_file_returns_client_error(client, request_options):
    response = client.post("/predict", **request_options)
    assert response.status_code in (400, 422)
    assert response.json()["error"]


def test_chunked_upload_enforces_concurrency_timeout_and_size_limits(predictor):
    app = create_app(predictor, limits=Limits(0.1, uploads=1, idle_seconds=0.2))

    async def collect_status_codes():
        upload_stalled = asyncio.Event()

        async def stream_body(should_stall):
            yield FILE_PART_HEADER
            if should_stall:
                upload_stalled.set()
                await asyncio.Event().wait()
            while True:
                yield bytes(10_000)

        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url=BASE_URL) as client:
            stalled_request = asyncio.create_task(
                client.post("/predict", content=stream_body(True), headers=MULTIPART_HEADERS)
            )
            await upload_stalled.wait()
            responses = [await client.post("/predict"), await client.get("/health"), await stalled_request]
            responses.append(
                await client.post("/predict", content=stream_body(False), headers=MULTIPART_HEADERS)
            )
        return [response.status_code for response in responses]

    assert asyncio.run(collect_status_codes()) == [429, 200, 408, 413]


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"origin": "https://other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://127.0.0.1:8001"}, 403),
        ({"sec-fetch-site": "same-site"}, 403),
        ({"host": "other.example:8000", "origin": "http://other.example:8000"}, 403),
        ({"host": "127.0.0.1.other.example", "sec-fetch-site": "same-origin"}, 403),
        ({"origin": BASE_URL}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"host": "lab:8000", "origin": "http://lab:8000"}, 200),
    ],
)
def test_feedback_requires_same_origin_and_allowed_host(client, photos, tmp_path, headers, expected_status):
    response = client.post(
        "/feedback", files=create_upload(photos / "red" / "0.png"), data={"label": "red"}, headers=headers
    )
    assert response.status_code == expected_status
    assert any((tmp_path / "feedback").iterdir()) == (expected_status == 200)


def test_feedback_requires_feedback_directory(predictor, photos):
    client = testclient.TestClient(create_app(predictor), base_url=BASE_URL)
    response = client.post("/feedback", files=create_upload(photos / "red" / "0.png"), data={"label": "red"})
    assert (response.status_code, "--feedback" in response.json()["error"]) == (403, True)


@pytest.mark.parametrize(
    "labels",
    [
        ["T-shirt/top", "../x", "..", "C:\\x", "=SUM(1)", "<b>猫</b>", "50%2F", ".hidden", "__MACOSX", "red"],
        ["train", "test"],
        ["images", "masks"],
        ["unknown"],
    ],
)
def test_class_names_round_trip_through_feedback_directory(client, photos, tmp_path, labels):
    uploads = {label: (photos / "red" / f"{index}.png").read_bytes() for index, label in enumerate(labels)}
    for label, content in uploads.items():
        response = client.post("/feedback", files={"file": ("../../a.py", content)}, data={"label": label})
        assert response.json() == {"label": label, "new_class": label != "red", "held_out": ANY}
    listing = list_class_directories(tmp_path / "feedback", DatasetOptions(classes=["red", "green"]))
    assert {
        label: path.read_bytes() for label, path in zip(listing.labels, listing.paths, strict=True)
    } == uploads
    assert [path.name for path in tmp_path.iterdir()] == ["feedback"]


@pytest.mark.parametrize("label", ["", "  ", "a\nb", "a\0", "猫" * 100])
def test_feedback_rejects_invalid_label(client, photos, label):
    response = client.post("/feedback", files=create_upload(photos / "red" / "0.png"), data={"label": label})
    assert response.status_code == 422


def test_latest_correction_replaces_previous_corrections(client, photos, tmp_path):
    for label in ("blue", "pink", "green", " Green "):
        client.post("/feedback", files=create_upload(photos / "red" / "0.png"), data={"label": label})
    assert [path.parent.name for path in (tmp_path / "feedback").rglob("*")] == ["feedback", "green"]


def test_grad_cam_preserves_aspect_ratio(client, photos):
    Image.open(photos / "red" / "0.png").resize((80, 40)).save(buffer := io.BytesIO(), "TIFF")
    files = {"file": ("a.tif", buffer.getvalue())}
    data_urls = client.post("/explain", files=files).json()
    assert data_urls["image"] != data_urls["grad_cam"]
    for url in data_urls.values():
        assert Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).size == (448, 224)
    assert client.post("/explain", files=files, data={"label": "pink"}).status_code == 422


def test_serve_reports_missing_extra(cli, trained_run, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    status, _, stderr = cli("serve", trained_run.folder, "--port", 0)
    assert (status, "'serve' extra" in stderr) == (1, True)


def test_serve_reports_port_in_use(cli, trained_run):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        status, _, stderr = cli("serve", trained_run.folder, "--port", listener.getsockname()[1])
    assert (status, "another port" in stderr) == (1, True)
