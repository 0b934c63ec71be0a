import numpy as np
import pytest
import timm.data
import torch
from torchvision import transforms as v1
from torchvision.models import ResNet18_Weights
from torchvision.transforms import v2

from tests.engine.helpers import (
    InterruptCallback,
    assert_same_weights,
    make_engine,
    make_images,
    make_network,
)
from visionkit.datasets import ImageDataset
from visionkit.engine import Checkpoint
from visionkit.engine.transforms import TorchvisionTransforms
from visionkit.errors import OptionError, TrainingError, VisionkitWarning
from visionkit.images import Preprocessing

PREPROCESSING = Preprocessing(8)
PIPELINES = {
    "v1": [v1.RandomResizedCrop(8), v1.RandAugment(), v1.RandomErasing()],
    "v2": v2.Compose([v2.RandomRotation(20), v2.ColorJitter(0.3), v2.ToImage()]),
    "mixed with built-ins": ["horizontal_flip", v2.RandomGrayscale(0.5), "mixup"],
    "timm": timm.data.create_transform(8, is_training=True, auto_augment="rand-m9", re_prob=0.5),
}


@pytest.fixture(scope="module")
def dataset():
    return ImageDataset(*make_images(18)).resplit(val=0.0, test=0.0, duplicates="exact")


def train_model(dataset, augmentations, *callbacks, resume=False):
    engine = make_engine(make_network(), *callbacks, augmentations=augmentations, preprocessing=PREPROCESSING)
    engine.train(dataset, 2, resume=resume)
    return engine.model


@pytest.mark.parametrize("name", PIPELINES)
def test_transforms_affect_weights_and_resume_exactly(name, dataset, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train_model(dataset, PIPELINES[name], Checkpoint(tmp_path, every_seconds=0), InterruptCallback(4))
    resumed_model = train_model(dataset, PIPELINES[name], Checkpoint(tmp_path), resume=True)
    assert_same_weights(resumed_model, train_model(dataset, PIPELINES[name]))
    assert not torch.equal(resumed_model[0].weight, train_model(dataset, [])[0].weight)
    with pytest.raises(TrainingError, match="augmentations"):
        train_model(dataset, [v2.RandomRotation(21)], Checkpoint(tmp_path), resume=True)


@pytest.mark.parametrize("channel_count", [1, 3, 5])
@pytest.mark.parametrize(
    "trailing_transforms",
    [
        [],
        [v1.ToTensor()],
        [v1.ToTensor(), v1.Normalize([0.4], [0.2])],
        [v2.Normalize([0.4], [0.2])],
        [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4], [0.2])],
    ],
    ids=len,
)
def test_trailing_transforms_do_not_scale_pixels_twice(trailing_transforms, channel_count):
    image = np.random.default_rng(0).integers(0, 256, (6, 8, channel_count), np.uint8)
    augmentation = TorchvisionTransforms([v1.Compose([v1.RandomHorizontalFlip(1), *trailing_transforms])])
    np.testing.assert_array_equal(augmentation(image, np.random.default_rng(0)), image[:, ::-1])


def test_erasing_after_normalize_fills_with_channel_means():
    transforms = [v1.ToTensor(), v1.Normalize(PREPROCESSING.mean, PREPROCESSING.std), v1.RandomErasing(1)]
    image = TorchvisionTransforms(transforms)(np.zeros((16, 16, 3), np.uint8), np.random.default_rng(0))
    assert np.unique(image.reshape(-1, 3), axis=0).tolist() == [[0, 0, 0], [124, 116, 104]]


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ([v1.ToTensor(), v1.Normalize([0.5], [0.5])], r"pass preprocessing=.*mean=\(0.5,\)"),
        ([v2.RandomResizedCrop(16)], r"input shape \(8, 8, 3\); got \(16, 16, 3\)"),
        ([v2.ToDtype(torch.float32)], "scale=True"),
        ([v2.RandomChoice([v2.CutMix(num_classes=3)])], "'cutmix'"),
        ([ResNet18_Weights.DEFAULT.transforms()], "duplicate the Engine's preprocessing"),
        ([v1.FiveCrop(8)], "must return a single image"),
    ],
)
def test_engine_rejects_incompatible_transforms(transforms, message, dataset):
    with pytest.raises(OptionError, match=message):
        train_model(dataset, v1.Compose(transforms))


def test_engine_warns_about_training_only_center_crop():
    with pytest.warns(VisionkitWarning, match="crop_from"):
        make_engine(make_network(), augmentations=v1.Compose([v1.Resize(10), v1.CenterCrop(8)]))
