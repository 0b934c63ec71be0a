import importlib.util
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import visionkit
from visionkit.errors import ModelError, OptionError
from visionkit.images import prepare

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("litert_torch", "visionkit_litert"))),
    reason="visionkit-litert is not installed",
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Return a directory with the dataset `photos`, a `run` trained on it, and the export `model.tflite`."""
    directory = tmp_path_factory.mktemp("litert")
    rng = np.random.default_rng(0)
    for channel, class_name in enumerate(("rouge", "绿")):
        (directory / "photos" / class_name).mkdir(parents=True)
        for index in range(20):
            pixels = rng.integers(0, 140, (32, 32, 3), np.uint8)
            pixels[..., channel] += 110
            Image.fromarray(pixels).save(directory / "photos" / class_name / f"{index}.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VISIONKIT_CACHE", str(directory / "cache"))
        run = visionkit.train(directory / "photos", directory / "run", epochs=8, batch_size=8)
        visionkit.export(run, directory / "model.tflite")
    return directory


def test_export_predictions_match_run(directory):
    run_predictions = visionkit.load(directory / "run").predict(directory / "photos")
    export_predictions = visionkit.load(directory / "model.tflite").predict(directory / "photos")
    assert len(export_predictions) == 40
    for expected, actual in zip(run_predictions, export_predictions, strict=True):
        assert actual.label == expected.label
        assert actual.probabilities == pytest.approx(expected.probabilities, abs=5e-3)
    assert visionkit.load(directory / "model.tflite").card.detector is not None


def test_standalone_interpreter_runs_export_with_float16_weights(directory):
    from ai_edge_litert.interpreter import Interpreter

    export_path = directory / "model.tflite"
    interpreter = Interpreter(str(export_path))
    predictor = visionkit.load(directory / "run")
    pixels = prepare(directory / "photos" / "rouge" / "0.png", predictor.preprocessing)[None]
    logits = interpreter.get_signature_runner()(args_0=pixels)["output_0"]
    np.testing.assert_allclose(logits, predictor.backend(pixels).logits, rtol=5e-3, atol=5e-3)
    assert any(tensor["dtype"] == np.float16 for tensor in interpreter.get_tensor_details())
    assert export_path.stat().st_size < 0.7 * (directory / "run/model.safetensors").stat().st_size


def test_export_contains_no_local_paths(directory):
    content = (directory / "model.tflite").read_bytes()
    assert b"site-packages" not in content
    assert bytes(directory) not in content


def test_prediction_does_not_import_torch(directory):
    program = "import sys, visionkit; visionkit.load('model.tflite').predict('photos'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], cwd=directory, text=True).split()
    assert "ai_edge_litert" in modules
    assert "torch" not in modules


def test_export_rejects_unsupported_precision(directory):
    with pytest.raises(OptionError, match="fp16"):
        visionkit.export(directory / "run", directory / "other.tflite", precision="int8")


@pytest.mark.parametrize("byte_count", [0, 6, 5000])
def test_load_rejects_truncated_file(directory, tmp_path, byte_count):
    (tmp_path / "truncated.tflite").write_bytes((directory / "model.tflite").read_bytes()[:byte_count])
    with pytest.raises(ModelError, match="is corrupt"):
        visionkit.load(tmp_path / "truncated.tflite")
