import dataclasses
import io
import json

import numpy as np
import pytest
from PIL import Image, ImageFilter

from visionkit.deploy.backend import ModelOutputs
from visionkit.deploy.drift import measure_images
from visionkit.deploy.predictor import Predictor
from visionkit.errors import DataError, ModelError
from visionkit.evaluation.drift import DriftReference
from visionkit.images import Preprocessing, prepare
from visionkit.images.statistics import STATISTIC_NAMES, compute_image_statistics
from visionkit.model_card import ModelCard
from visionkit.ood import OodDetector
from visionkit.tasks.regression import RegressionTask

SIZE = 32


class PoolingBackend:
    """A model whose features are block means, and which predicts the brighter half of the image."""

    batch_size = 16

    def __call__(self, batch):
        blocks = batch.reshape(-1, 4, SIZE // 4, 4, SIZE // 4, 3).mean(axis=(2, 4))
        logits = blocks.reshape(len(batch), 2, -1).mean(axis=2) / 10
        return ModelOutputs(logits, blocks.reshape(len(batch), -1).astype(np.float32))


def generate_images(labels, seed):
    """Return textured images in which the half `label` is brighter. Class 1 is also brighter overall."""
    rng = np.random.default_rng(seed)
    images = rng.normal(90, 8, (len(labels), 4, 4, 3)).repeat(SIZE // 4, 1).repeat(SIZE // 4, 2)
    images += rng.normal(0, 6, (len(labels), SIZE, SIZE, 1))
    for image, label in zip(images, labels, strict=True):
        image.reshape(2, -1)[label] += 60
        image += 30 * label
    return list(images.astype(np.uint8))


@pytest.fixture(scope="module")
def predictor():
    labels = np.arange(200) % 2
    pixels = np.stack(generate_images(labels, 0))
    backend = PoolingBackend()
    outputs = backend(pixels)
    detector = OodDetector.fit(backend(np.stack(generate_images(labels, 1))).features, outputs.features)
    model_card = ModelCard(["top", "bottom"], Preprocessing(size=SIZE), detector=detector)
    images = measure_images(model_card, pixels, [(SIZE, SIZE)] * len(labels), *outputs)
    reference = DriftReference.fit(images, np.eye(2)[labels], np.ones(len(labels)), np.arange(len(labels)))
    card_json = dataclasses.replace(model_card, drift_reference=reference).to_json()
    return Predictor(ModelCard.from_json(card_json, "model.json"), backend)


def compress_image(image):
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "JPEG", quality=20)
    return buffer.getvalue()


def test_unchanged_images_have_no_drift(predictor):
    result = predictor.detect_drift(generate_images([0, 1] * 30, 2))
    assert (result.drifted, result.kind, result.most_shifted) == (False, None, [])
    assert result.estimated_accuracy == pytest.approx(1, abs=0.02)


def test_repeated_images_have_no_drift(predictor):
    assert not predictor.detect_drift(generate_images([0, 0, 0, 1], 3) * 25).drifted


@pytest.mark.parametrize(
    ("name", "description", "corrupt_image"),
    [
        ("brightness", "30% darker", lambda image: np.rint(0.7 * image).astype(np.uint8)),
        (
            "sharpness",
            "more blurred",
            lambda image: Image.fromarray(image).filter(ImageFilter.GaussianBlur(1)),
        ),
        ("compression", "JPEG artifacts", compress_image),
        ("size", "100% larger", lambda image: image.repeat(2, 0).repeat(2, 1)),
    ],
)
def test_changed_property_is_named(predictor, name, description, corrupt_image):
    result = predictor.detect_drift([*map(corrupt_image, generate_images([0, 1] * 15, 2))])
    [check] = (check for check in result.checks if check.name == name)
    assert (result.kind, check.drifted) == ("appearance", True)
    assert description in check.description


@pytest.mark.parametrize("input_size", [48, 112])
def test_compression_statistic_separates_resized_textures(input_size):
    preprocessing = Preprocessing(size=input_size)
    noise = np.random.default_rng(0).integers(0, 256, (8, 64, 64), np.uint8)
    images = [np.array(Image.fromarray(image).filter(ImageFilter.GaussianBlur(1))) for image in noise]

    def measure_compression(image):
        statistics = compute_image_statistics(prepare(image, preprocessing), (64, 64), preprocessing)
        return statistics[STATISTIC_NAMES.index("compression")]

    compressed_values = [measure_compression(compress_image(image)) for image in images]
    assert min(compressed_values) > max(map(measure_compression, images)) + 0.3


def test_class_mix_is_distinguished_from_appearance(predictor):
    result = predictor.detect_drift(generate_images([1] * 60, 2))
    assert (result.drifted, result.kind) == (True, "class_mix")


def test_regression_has_no_class_mix_or_accuracy(predictor):
    model_card = dataclasses.replace(predictor.card, task=RegressionTask())
    pixels = np.stack(generate_images([0, 1] * 20, 0))
    images = measure_images(model_card, pixels, [(SIZE, SIZE)] * 40, *predictor.backend(pixels))
    reference = DriftReference.fit(images, images.probabilities, np.zeros(40), np.arange(40))
    model_card = dataclasses.replace(model_card, drift_reference=reference)
    result = Predictor(model_card, predictor.backend).detect_drift(list(pixels // 2))
    assert (result.kind, result.estimated_accuracy, result.checks[-1].name) == (
        "appearance",
        None,
        "features",
    )


def test_command_reports_most_shifted_files(predictor, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("visionkit.workflows.drift.load", lambda *_, **__: predictor)
    for index, image in enumerate(generate_images([0, 1] * 10, 2)):
        Image.fromarray(image // (4 if index == 7 else 2)).save(tmp_path / f"{index}&.png")
    (tmp_path / "corrupt.png").write_bytes(b"corrupt")
    status, stdout, stderr = cli("drift", "model", tmp_path, "--json", "--report", tmp_path / "drift.html")
    result = json.loads(stdout)
    assert (status, result["drifted"], result["image_count"]) == (3, True, 20)
    assert result["p_value"] < 0.05
    assert result["most_shifted"][0] == str(tmp_path / "7&.png")
    assert "corrupt.png" in stderr
    assert "7&amp;.png" in (tmp_path / "drift.html").read_text()


def test_too_few_images_and_missing_reference_are_errors(predictor):
    with pytest.raises(DataError, match="at least 10 readable images; got 9"):
        predictor.detect_drift(generate_images([0] * 9, 2))
    model_card = dataclasses.replace(predictor.card, drift_reference=None)
    with pytest.raises(ModelError, match="no drift reference"):
        Predictor(model_card, predictor.backend).detect_drift([])


def test_server_reports_drift_and_metrics(predictor):
    from fastapi.testclient import TestClient

    from visionkit.deploy.server import create_app

    client = TestClient(create_app(predictor), base_url="http://localhost")
    assert client.get("/drift").status_code == 409
    for content in [*(compress_image(image // 2) for image in generate_images([0, 1] * 6, 2)), b"corrupt"]:
        client.post("/predict", files={"file": ("image.jpg", content)})
    result = client.get("/drift").json()
    assert (result["drifted"], result["image_count"]) == (True, 12)
    expected_lines = {
        "visionkit_drift 1.0",
        'visionkit_labels_total{label="top"} 6.0',
        "visionkit_predict_errors_total 1.0",
        "visionkit_predict_duration_seconds_count 13.0",
    }
    assert expected_lines <= set(client.get("/metrics").text.splitlines())
