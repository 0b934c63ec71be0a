"""Tests for `Predictor.module`, `Predictor.transform` and `Predictor.embed`."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

import visionkit
from visionkit.deploy import Predictor
from visionkit.deploy.torch_backend import TorchBackend
from visionkit.errors import ImageError
from visionkit.images import Preprocessing
from visionkit.model_card import ModelCard
from visionkit.tasks import MultilabelTask

DEFAULT_MODEL_CARD = ModelCard(["a", "b", "c"], Preprocessing(16), temperature=0.2)
MODEL_CARDS = {
    "default": DEFAULT_MODEL_CARD,
    "test_time_augmentation": dataclasses.replace(DEFAULT_MODEL_CARD, mirror_average=True),
    "multilabel": dataclasses.replace(
        DEFAULT_MODEL_CARD, task=MultilabelTask(scales=[3, 1, 9], shifts=[1, 0, -2])
    ),
    "uncalibrated_multilabel": dataclasses.replace(DEFAULT_MODEL_CARD, task=MultilabelTask()),
    "intensity_window": dataclasses.replace(
        DEFAULT_MODEL_CARD, preprocessing=Preprocessing(16, window=(0, 9000), crop_from=20)
    ),
}


@pytest.fixture(scope="module")
def image_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    rng = np.random.default_rng(0)
    rotation_exif = Image.Exif()
    rotation_exif[0x0112] = 6
    Image.fromarray(rng.integers(0, 256, (150, 200, 3), np.uint8)).save(
        directory / "large.jpg", exif=rotation_exif
    )
    Image.fromarray(rng.integers(0, 256, (20, 30, 4), np.uint8)).save(directory / "alpha.png")
    for name in ("high_bit_depth.png", "high_bit_depth.tif"):
        Image.fromarray(rng.integers(0, 4096, (20, 30), np.uint16)).save(directory / name)
    return sorted(directory.iterdir())


@pytest.mark.parametrize("case_name", MODEL_CARDS)
def test_module_and_transform_reproduce_predict(case_name, image_paths):
    torch.manual_seed(0)
    model_card = MODEL_CARDS[case_name]
    model = visionkit.build("model", "simple_convnet", num_classes=3, image_size=16)
    predictor = Predictor(model_card, TorchBackend(model.eval(), model_card, "cpu"))
    transform, module = pickle.loads(pickle.dumps((predictor.transform, predictor.module)))
    expected = [[*prediction.probabilities.values()] for prediction in predictor.predict(image_paths)]

    logits = module(torch.stack([transform(Image.open(path)) for path in image_paths]))
    actual = logits.sigmoid() if model_card.task.is_multilabel else logits.softmax(1)
    np.testing.assert_allclose(actual.detach(), expected, atol=1e-6)
    assert predictor.module.model is not model


def test_embeddings_equal_classifier_head_input(trained_run, photos):
    predictor = visionkit.load(trained_run)
    paths = sorted(photos.glob("red/*"))[:3]
    inputs = torch.stack([*map(predictor.transform, paths)])
    module = predictor.module
    embeddings = torch.from_numpy(predictor.embed(paths))
    torch.testing.assert_close(
        module.model.head(embeddings) * module.scale, module(inputs), atol=1e-3, rtol=1e-4
    )
    with pytest.raises(ImageError, match="missing"):
        predictor.embed([*paths, "missing.png"])


def test_embed_command_skips_unreadable_images_and_preserves_user_files(trained_run, photos, cli, tmp_path):
    output_path = tmp_path / "features.npz"
    for _ in range(2):
        status, _, stderr = cli(
            "embed", trained_run.folder, "missing.png", photos / "red", "--out", output_path
        )
        assert (status, "missing.png" in stderr) == (1, True)
    with np.load(output_path) as arrays:
        assert len(arrays["paths"]) == 20
        np.testing.assert_allclose(
            arrays["embeddings"], visionkit.load(trained_run).embed(arrays["paths"]), atol=1e-5
        )

    np.savez(output_path, user_array=[1])
    assert "was not overwritten" in cli("embed", trained_run.folder, photos / "red", "--out", output_path)[2]
