import csv
import dataclasses
import itertools
import json
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from PIL import Image

import visionkit
from visionkit.deploy import Predictor, batch_inference
from visionkit.errors import ModelError


def test_probabilities_match_across_python_api_cli_and_export(cli, trained_run, onnx_export, tmp_path):
    # Interpolate between red and green, so that the probabilities do not all saturate at 0 or 1.
    for index, red in enumerate(range(70, 190, 10)):
        Image.new("RGB", (90, 50), (red, 250 - red, 70)).save(tmp_path / f"{index}.jpg")
    expected_predictions = visionkit.load(trained_run).predict(tmp_path)
    assert min(prediction.confidence for prediction in expected_predictions) < 0.9999
    cli_outputs = [
        cli("predict", model, tmp_path, "--json")[1] for model in (trained_run.folder, onnx_export.path)
    ]
    prediction_lists = [[json.loads(line) for line in stdout.splitlines()] for stdout in cli_outputs]
    prediction_lists.append(
        [prediction.to_dict() for prediction in visionkit.load(onnx_export).predict(tmp_path)]
    )
    for predictions in prediction_lists:
        for expected, actual in zip(expected_predictions, predictions, strict=True):
            assert actual["path"] == expected.path
            assert actual["label"] == expected.label
            assert actual["unfamiliar"] == expected.unfamiliar
            assert actual["probabilities"] == pytest.approx(expected.probabilities, abs=1e-4)


def test_path_pil_image_and_array_produce_equal_probabilities(onnx_export, photos):
    path = photos / "blue" / "0.png"
    with Image.open(path) as image:
        predictions = visionkit.load(onnx_export).predict([path, image, np.array(image)])
    assert [prediction.path for prediction in predictions] == [str(path), None, None]
    assert predictions[0].probabilities == predictions[1].probabilities == predictions[2].probabilities


def test_standalone_export_predicts_without_importing_torch(onnx_export, photos, tmp_path):
    shutil.copy(onnx_export, tmp_path / "moved.onnx")
    command = [sys.executable, "-X", "importtime", "-m", "visionkit", "predict", "moved.onnx", photos / "red"]
    process = subprocess.run(
        [*command, "--csv", "a.csv"], cwd=tmp_path, check=True, capture_output=True, text=True
    )
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "onnxruntime" in imported_modules
    assert not imported_modules & {"torch", "onnx", "scipy", "sklearn", "matplotlib", "cv2"}
    assert process.stdout.count("\tred\t") == 20


def test_predict_reports_unreadable_file_and_continues(cli, onnx_export, photos, tmp_path):
    (tmp_path / "empty.png").touch()
    paths = [photos / "red" / "0.png", tmp_path / "empty.png", photos / "green" / "0.png"]
    status, stdout, _ = cli("predict", onnx_export.path, *paths, "--json", "--csv", tmp_path / "a.csv")
    assert status == 1
    assert [json.loads(line).get("label") for line in stdout.splitlines()] == ["red", None, "green"]
    with (tmp_path / "a.csv").open() as file:
        assert [row["error"] for row in csv.DictReader(file)] == ["", "the file is empty", ""]


def test_stream_limits_prefetch_from_infinite_iterator(onnx_export):
    model = visionkit.load(onnx_export)
    read_counter = itertools.count()
    model.backend.batch_size = 4
    images = (np.zeros((32, 32, 3), np.uint8) for _ in read_counter)
    assert len(list(itertools.islice(model.stream(images), 200))) == 200
    assert next(read_counter) <= 200 + 10 * 4


def test_decoding_overlaps_inference(onnx_export, monkeypatch):
    model = visionkit.load(onnx_export)
    second_image_decoded = threading.Event()
    overlap_flags = []

    def prepare_image(image, _):
        if image.any():
            second_image_decoded.set()
        return image, False

    def run_inference(batch):
        overlap_flags.append(second_image_decoded.wait(30))
        return model.backend(batch)

    run_inference.batch_size = 1
    monkeypatch.setattr(batch_inference, "prepare_with_range_check", prepare_image)
    images = [np.full(model.preprocessing.shape, intensity, np.uint8) for intensity in (0, 1)]
    Predictor(model.card, run_inference).predict(images)
    assert overlap_flags == [True, True]


def test_export_runs_batches_concurrently_and_preserves_order(onnx_export, photos, monkeypatch):
    model = visionkit.load(onnx_export)
    barrier = threading.Barrier(2, timeout=30)

    def run_inference(batch):
        barrier.wait()
        return model.backend(batch)

    run_inference.batch_size = 1
    run_inference.is_thread_safe = model.is_thread_safe
    monkeypatch.setattr(batch_inference, "get_worker_count", lambda: 2)
    labels = ["red", "green", "blue", "red"]
    predictions = Predictor(model.card, run_inference).predict([photos / label / "0.png" for label in labels])
    assert [prediction.label for prediction in predictions] == labels


def test_export_rejects_grad_cam_and_tensor_inputs(cli, onnx_export, photos, tmp_path):
    status, _, stderr = cli("predict", onnx_export.path, photos / "red", "--grad-cam", tmp_path)
    assert status == 1
    assert "Load the run directory" in stderr
    model = visionkit.load(onnx_export)
    model.card = dataclasses.replace(model.card, takes_tensors=True)
    with pytest.raises(ModelError, match="requires uint8 images"):
        model.predict(torch.zeros(1, 3, 32, 32))


def test_export_metrics_match_run_metrics(trained_run, onnx_export, tmp_path):
    metrics = visionkit.evaluate(onnx_export, trained_run.folder / "split.csv", out=tmp_path).metrics["test"]
    for key in ("n", "accuracy", "loss"):
        assert metrics[key] == pytest.approx(trained_run.metrics["test"][key], abs=1e-4)
