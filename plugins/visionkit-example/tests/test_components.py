"""The components are resolved through entry points, so install the plugin before running these tests."""

import json

import numpy as np
import pytest
import torch
import visionkit
from PIL import Image
from visionkit import build, testing
from visionkit.datasets import open_data
from visionkit.errors import DataError


@pytest.fixture(autouse=True)
def _isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VISIONKIT_CACHE", str(tmp_path / "cache"))


def write_npz(path, shape=(28, 28), labels_per_image=1):
    """Write a MedMNIST file of noise images that are dark for label 0 and bright for label 1."""
    rng = np.random.default_rng(0)
    arrays = {}
    for split, image_count in {"train": 48, "val": 8, "test": 12}.items():
        labels = np.arange(image_count, dtype=np.uint8) % 2
        images = rng.integers(0, 128, (image_count, *shape), np.uint8)
        images[labels == 1] += 127
        arrays |= {f"{split}_images": images, f"{split}_labels": np.tile(labels[:, None], labels_per_image)}
    np.savez(path, **arrays)
    return path


def test_components_pass_contract_checks(tmp_path):
    testing.check_dataset("medmnist", root=write_npz(tmp_path / "grey.npz"))
    testing.check_dataset("medmnist", root=write_npz(tmp_path / "colour.npz", (28, 28, 3)))
    testing.check_model("se_resnet")
    testing.check_loss("balanced_softmax")
    testing.check_augmentation("speckle")
    testing.check_candidate("shrinkage_lda")


def test_labelme_flags_are_detected_and_read(tmp_path):
    (directory := tmp_path / "scans").mkdir()
    for index in range(4):
        Image.new("L", (8, 8), index).save(directory / f"{index}.png")
        flags = {"__ignore__": index == 3, "benign": index == 0, "malignant": index > 0}
        (directory / f"{index}.json").write_text(json.dumps({"flags": flags, "imagePath": f"{index}.png"}))

    testing.check_format("labelme_flags", directory)
    assert open_data(directory).label_texts == ["benign", "malignant", "malignant"]


def test_recipe_trains_on_predefined_split(tmp_path):
    settings = {"data.class_names": ["dark", "bright"], "model.width": 4, "model.in_channels": 1}
    run = visionkit.train(
        "medmnist", tmp_path / "run", root=write_npz(tmp_path / "a.npz"), recipe="small_scans",
        epochs=6, batch_size=8, lr=0.01, settings=settings,
    )  # fmt: skip

    assert (run.metrics["test"]["n"], run.metrics["test"]["accuracy"]) == (12, 1.0)
    image = np.random.default_rng(1).integers(127, 255, (28, 28), np.uint8)
    assert visionkit.load(run).predict([image])[0].label == "bright"


def test_candidate_run_is_repeated_by_its_recipe(tmp_path):
    root = write_npz(tmp_path / "a.npz")
    run = visionkit.train("medmnist", tmp_path / "run", root=root, candidates="shrinkage_lda", image_size=32)
    repeated_run = visionkit.train(
        "medmnist", tmp_path / "repeated", root=root, recipe=run.folder / "recipe.toml"
    )

    assert [entry.candidate for entry in run.leaderboard] == ["Shrinkage LDA"]
    assert run.metrics["test"]["accuracy"] == 1.0
    weights, repeated_weights = (item.folder / "model.safetensors" for item in (run, repeated_run))
    assert weights.read_bytes() == repeated_weights.read_bytes()


@pytest.mark.parametrize(
    ("write_file", "message"),
    [
        (lambda path: None, "not an .npz file"),
        (lambda path: np.savez(path, images=np.zeros(3)), "not a MedMNIST file"),
        (lambda path: np.savez(path, train_images=np.array([{}])), "is corrupt"),
        (lambda path: write_npz(path, shape=(28, 28, 28)), "Only 2D datasets"),
        (lambda path: write_npz(path, labels_per_image=14), "Only single-label datasets"),
    ],
)
def test_medmnist_rejects_invalid_file(tmp_path, write_file, message):
    write_file(tmp_path / "a.npz")
    with pytest.raises(DataError, match=message):
        build("dataset", "medmnist", root=tmp_path / "a.npz")


def test_balanced_softmax_has_zero_gradient_at_uniform_logits_under_class_imbalance():
    loss = build("loss", "balanced_softmax")
    loss.prepare(["common", "rare"], np.array([9, 1]))
    logits = torch.zeros(2, requires_grad=True)
    loss(logits.expand(10, 2), torch.tensor([0] * 9 + [1])).backward()
    assert logits.grad.abs().max() < 1e-6


def test_speckle_noise_is_multiplicative_and_equal_across_channels():
    image = np.zeros((64, 64, 3), np.uint8)
    image[32:] = 100
    augmented = build("augmentation", "speckle", strength=0.1, p=1.0)(image, np.random.default_rng(0))
    assert not augmented[:32].any()
    assert augmented[32:].std() == pytest.approx(10, rel=0.1)
    assert (augmented == augmented[..., :1]).all()
