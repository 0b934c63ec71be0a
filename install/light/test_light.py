"""Tests of the light install in a new virtual environment. `make test-light` runs them."""

import json
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import httpx2
import numpy as np
import onnx.parser
import pytest
import tifffile
from PIL import Image

import visionkit
from visionkit.deploy.exporter import pack_with_checksum
from visionkit.images import Preprocessing
from visionkit.model_card import ModelCard

ROOT = Path(__file__).parents[2]
ISOLATED_ENV = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
# A user's environment also contains pip and bytecode, which the test environment omits for speed.
PIP_AND_BYTECODE_BYTES = 72e6


@pytest.fixture(scope="module")
def bin_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("light")
    venv.create(directory, symlinks=True)
    command = re.search(r"\$ pip (install \./install/light)\n", (ROOT / "docs/shipping.md").read_text())[1]
    pip = [sys.executable, "-m", "pip", "--python", directory / "bin/python"]
    subprocess.run(
        [*pip, *command.split(), "--quiet", "--no-compile"], cwd=ROOT, env=ISOLATED_ENV, check=True
    )
    return directory / "bin"


def write_export(path, preprocessing):
    """Write an ONNX export whose logits are the channel means of the input."""
    channels = preprocessing.channels
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 17]>
        means (uint8[N, 8, 8, {channels}] images)
            => (float[N, {channels}] logits, float[N, {channels}] features) {{
            values = Cast<to = 1>(images)
            logits = ReduceMean<axes = [1, 2], keepdims = 0>(values)
            features = Identity(logits)
        }}""")
    model_card = ModelCard([*"abcde"[:channels]], preprocessing, temperature=10.0)
    exporter = visionkit.build("exporter", "onnx")
    path.write_bytes(pack_with_checksum(exporter, model.SerializeToString(), model_card))


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    """Return a directory with a stored run, its export, exports with other preprocessing, and images."""
    directory = tmp_path_factory.mktemp("work")
    shutil.copytree(ROOT / "tests/stored/version_1/run", directory / "run")
    shutil.copy(ROOT / "tests/stored/version_1/model.onnx", directory / "photos.onnx")
    write_export(directory / "bands.onnx", Preprocessing(8, channels=5))
    write_export(directory / "clahe.onnx", Preprocessing(8, clahe=True))
    write_export(directory / "uint16.onnx", Preprocessing(8))
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 5), np.uint8)
    Image.fromarray(pixels[..., :3]).save(directory / "photo.jpg")
    tifffile.imwrite(directory / "bands.tif", pixels, planarconfig="contig", photometric="minisblack")
    tifffile.imwrite(directory / "uint16.tif", pixels[..., 0] * np.uint16(16))
    tifffile.imwrite(directory / "compressed.tif", pixels[..., 0] * np.uint16(16), compression="lzw")
    return directory


@pytest.fixture
def run_program(bin_directory, working_directory):
    def run_program(program, *arguments):
        command = [bin_directory / program, *arguments]
        return subprocess.run(
            command, cwd=working_directory, env=ISOLATED_ENV, capture_output=True, text=True
        )

    return run_program


def compute_expected_probabilities(directory, model, image):
    prediction = visionkit.load(directory / model).predict(directory / image)[0]
    return pytest.approx(prediction.probabilities, abs=1e-4)


def test_install_is_under_300_mb_and_excludes_torch(bin_directory, run_program):
    paths = [path for path in bin_directory.parent.rglob("*") if path.is_file() and not path.is_symlink()]
    assert sum(path.stat().st_blocks * 512 for path in paths) + PIP_AND_BYTECODE_BYTES < 300e6
    assert "No module named 'torch'" in run_program("python", "-c", "import torch").stderr


@pytest.mark.parametrize(("model", "image"), [("photos.onnx", "photo.jpg"), ("bands.onnx", "bands.tif")])
def test_predictions_match_full_install(run_program, working_directory, model, image):
    result = run_program("visionkit", "predict", model, image, "--json", "--sort", "sorted")
    expected = compute_expected_probabilities(working_directory, model, image)
    assert json.loads(result.stdout)["probabilities"] == expected, result.stderr
    assert result.returncode == 0


def test_embed_returns_one_row_per_image(run_program):
    program = "import visionkit; print(len(visionkit.load('photos.onnx').embed(['photo.jpg'] * 2)))"
    assert run_program("python", "-c", program).stdout == "2\n"


def test_server_returns_predictions_and_page(bin_directory, working_directory):
    command = [bin_directory / "visionkit", "serve", "photos.onnx", "--port", "0"]
    expected = compute_expected_probabilities(working_directory, "photos.onnx", "photo.jpg")
    jpeg = (working_directory / "photo.jpg").read_bytes()
    with subprocess.Popen(
        command, cwd=working_directory, env=ISOLATED_ENV, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            matches = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stderr)
            url = next(filter(None, matches))[0]
            with httpx2.Client(base_url=url, trust_env=False, timeout=30) as client:
                response = client.post("/predict", files={"file": jpeg})
                assert response.json()["probabilities"] == expected
                assert client.get("/").status_code == 200
        finally:
            server.terminate()


@pytest.mark.parametrize(
    ("command", "expected_hint"),
    [
        ("predict uint16.onnx uint16.tif", "pip install opencv-python-headless"),
        ("predict uint16.onnx compressed.tif", "pip install imagecodecs"),
        ("predict clahe.onnx photo.jpg", "pip install opencv-python-headless"),
        ("predict photos.onnx photo.jpg --grid grid.png", "pip install matplotlib"),
        ("predict run photo.jpg", "`pip install .`"),
        ("train digits --out new", "`pip install .`"),
    ],
)
def test_cli_prints_install_hint_for_missing_dependency(run_program, command, expected_hint):
    result = run_program("visionkit", *command.split())
    assert result.returncode == 1
    assert expected_hint in result.stderr
    assert "Traceback" not in result.stderr


def test_engine_import_error_contains_install_hint(run_program):
    assert "`pip install .`" in run_program("python", "-c", "from visionkit import Engine").stderr
