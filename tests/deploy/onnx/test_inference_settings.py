"""Tests of the guide's script that runs an export without visionkit."""

import ast
import dataclasses
import re
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from PIL import ExifTags, Image

import visionkit
from visionkit.deploy.exporter import pack_with_checksum
from visionkit.images import Preprocessing
from visionkit.model_card import ModelCard
from visionkit.tasks import MultilabelTask

GUIDE = (Path(__file__).parents[3] / "docs" / "shipping.md").read_text(encoding="utf-8")
SCRIPT = re.search(r"```python\n(import json\n.*?)```", GUIDE, re.DOTALL)[1]
MODEL_CARD = ModelCard(["a", "b", "c"], Preprocessing(size=6, width=10), temperature=1.7)


def write_export(model_card):
    """Write photos.onnx, a linear model whose logits are sensitive to every pixel."""
    height, width, channels = model_card.preprocessing.shape
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 20]>
        linear (uint8[N, {height}, {width}, {channels}] images)
        => (float[N, 3] logits, float[N, D] features) {{
            values = Cast<to = 1>(images)
            features = Flatten(values)
            logits = MatMul(features, weight)
        }}""")
    weight = np.random.default_rng(0).normal(0, 1e-3, (height * width * channels, 3)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))
    exporter = visionkit.build("exporter", "onnx")
    Path("photos.onnx").write_bytes(pack_with_checksum(exporter, model.SerializeToString(), model_card))


@pytest.fixture
def image_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos/red").mkdir(parents=True)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (70, 90, 4), np.uint8))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.save("photos/red/0.png")
    image.convert("RGB").save("rotated.jpg", exif=exif)
    image.convert("L").save("gray.png")
    return ["photos/red/0.png", "rotated.jpg", "gray.png"]


def test_script_imports_only_onnxruntime_numpy_and_pillow():
    imports = [node for node in ast.walk(ast.parse(SCRIPT)) if isinstance(node, ast.Import | ast.ImportFrom)]
    modules = {getattr(node, "module", node.names[0].name) for node in imports}
    assert modules == {"json", "numpy", "onnxruntime", "PIL"}


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"preprocessing": Preprocessing(size=8, channels=1)},
        {"task": MultilabelTask(thresholds=[0.3] * 3, scales=[0.5, 1.0, 2.0], shifts=[1.0, 0.0, -1.0])},
    ],
)
def test_script_reproduces_probabilities(image_paths, fields):
    write_export(dataclasses.replace(MODEL_CARD, **fields))
    exec(SCRIPT, namespace := {})
    for prediction in visionkit.load("photos.onnx").predict(image_paths):
        assert namespace["compute_probabilities"](prediction.path) == pytest.approx(
            prediction.probabilities, abs=1e-6
        )


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"crop_from": 12}, "shorter side to 12"),
        ({"clahe": True}, "CLAHE"),
        ({"window": (0, 4095)}, "4095"),
        ({"channels": 5}, "5 bands"),
    ],
)
def test_script_rejects_model_with_extra_steps(image_paths, options, expected_message):
    write_export(dataclasses.replace(MODEL_CARD, preprocessing=Preprocessing(size=8, **options)))
    with pytest.raises(AssertionError, match=expected_message):
        exec(SCRIPT, {})
