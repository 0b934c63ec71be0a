import numpy as np
import pytest
import torch

from tests.engine.helpers import make_engine, make_images, make_network
from visionkit import build
from visionkit.errors import OptionError

AUGMENTATION_NAMES = [
    "horizontal_flip",
    "vertical_flip",
    "rotate",
    "affine",
    "color_jitter",
    "elastic",
    "albumentations/GaussNoise",
]


def apply_augmentation(name, image, seed, **options):
    return build("augmentation", name, **options)(image, np.random.default_rng(seed))


@pytest.mark.parametrize("name", AUGMENTATION_NAMES)
@pytest.mark.parametrize("channels", [1, 3])
def test_augmentation_is_deterministic_and_preserves_input(name, channels):
    image = np.random.default_rng(0).integers(0, 256, (24, 32, channels), np.uint8)
    image.flags.writeable = False
    augmented = apply_augmentation(name, image, 1, p=1.0)
    assert (augmented.shape, augmented.dtype) == (image.shape, np.uint8)
    assert not np.array_equal(augmented, image)
    assert np.array_equal(apply_augmentation(name, image, 1, p=1.0), augmented)


def test_rotation_angle_range_is_symmetric():
    image = np.zeros((101, 101, 1), np.uint8)
    image[49:52, 89:92] = 255
    centroids = [
        np.argwhere(apply_augmentation("rotate", image, seed, degrees=15)[..., 0]).mean(0) - 50
        for seed in range(40)
    ]
    angles = np.degrees(np.arctan2(*np.transpose(centroids)))
    assert -16 < angles.min() < -10
    assert 10 < angles.max() < 16
    assert (abs(angles) < 5).any()


@pytest.mark.parametrize(("border", "expected_minimum"), [("black", 0), ("reflect", 200), ("nearest", 200)])
def test_affine_fills_border_by_mode(border, expected_minimum):
    assert (
        apply_augmentation("affine", np.full((32, 32, 3), 200, np.uint8), 0, shift=0.4, border=border).min()
        == expected_minimum
    )


def test_default_elastic_displacement_is_moderate():
    ramp = np.tile(np.arange(224, dtype=np.uint8)[None, :, None], (224, 1, 1))
    displacements = np.abs(apply_augmentation("elastic", ramp, 0, p=1.0).astype(int) - ramp)[30:-30, 30:-30]
    assert 2 <= displacements.max() < 20
    assert (displacements > 0).mean() > 0.4


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("albumentations/Affine", {"rotat": 3}, "rotat"),
        ("albumentations/Afine", {}, "Did you mean 'Affine'"),
        ("rotate", {"border": "grey"}, "`border` must be one of"),
        ("sometimes", {"augmentations": [{"name": "mixup"}]}, "per-image"),
    ],
)
def test_augmentation_rejects_invalid_options(name, options, message):
    with pytest.raises(OptionError, match=message):
        build("augmentation", name, **options)


def record_training_inputs(augmentation, dataset, epochs):
    model = make_network()
    recorded_inputs = []
    model.register_forward_pre_hook(
        lambda layer, inputs: recorded_inputs.extend(inputs[0]) if layer.training else None
    )
    make_engine(model, augmentations=[augmentation]).train(dataset, epochs)
    return [(image * 255).round().byte().permute(1, 2, 0).numpy().tobytes() for image in recorded_inputs]


def test_random_samples_differ_across_threads_images_and_epochs(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    images = np.repeat(make_images(3)[0], 8, axis=0)
    dataset = build("dataset", "arrays", images=images, labels=np.repeat(range(3), 8))
    recorded_inputs = record_training_inputs(build("augmentation", "affine"), dataset, 2)
    assert len(set(recorded_inputs)) == len(recorded_inputs) == 48


def test_class_filter_skips_other_classes():
    images, labels = make_images()
    augmentation = build(
        "augmentation", "sometimes", augmentations=[{"name": "vertical_flip", "p": 1}], p=1, classes=["1"]
    )
    recorded_inputs = set(record_training_inputs(augmentation, (images, labels), 1))
    assert {
        label for image, label in zip(images, labels, strict=True) if image.tobytes() in recorded_inputs
    } == {0, 2}


def test_training_rejects_augmentation_that_changes_shape():
    with pytest.raises(OptionError, match="must return uint8"):
        record_training_inputs(
            build("augmentation", "albumentations/RandomCrop", height=4, width=4), make_images(), 1
        )
