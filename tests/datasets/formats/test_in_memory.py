import itertools

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import visionkit
from tests.engine.helpers import make_engine, make_network
from visionkit.datasets import open_data
from visionkit.datasets.formats.in_memory import get_torch_classes
from visionkit.engine import Checkpoint


@pytest.fixture(scope="module")
def image_directory(make_photos, tmp_path_factory):
    return make_photos(tmp_path_factory.mktemp("folder"), "abc", count_per_class=8, size=12)


def list_label_names(dataset):
    return [dataset.classes[label] for label in dataset.labels]


@pytest.mark.parametrize(
    "wrap_dataset", [lambda dataset: dataset, lambda dataset: Subset(dataset, range(24))]
)
@pytest.mark.parametrize(
    ("target_transform", "expected_classes", "expected_directory_labels"),
    [
        (lambda label: 2 - label, ["c", "b", "a"], ["a", "b", "c"]),
        (lambda label: label > 0, ["a", "b+c"], ["a", "b+c", "b+c"]),
        (lambda label: torch.tensor(label % 2), ["a+c", "b"], ["a+c", "b", "a+c"]),
        (lambda label: label + 1, ["unused 0", "a", "b", "c"], ["a", "b", "c"]),
        (lambda label: "ill" if label else "well", ["ill", "well"], ["well", "ill", "ill"]),
    ],
)
def test_class_names_follow_target_transform(
    image_directory, wrap_dataset, target_transform, expected_classes, expected_directory_labels
):
    dataset = open_data(wrap_dataset(ImageFolder(image_directory, target_transform=target_transform)))
    assert dataset.classes == expected_classes
    assert list_label_names(dataset) == np.repeat(expected_directory_labels, 8).tolist()


def test_target_mapping_may_cover_only_subset_classes(image_directory):
    dataset = open_data(
        Subset(ImageFolder(image_directory, target_transform={1: 1, 2: 0}.__getitem__), range(8, 24))
    )
    assert (dataset.classes, list_label_names(dataset)) == (["c", "b"], ["b"] * 8 + ["c"] * 8)


def test_user_specified_class_names_are_preserved(image_directory):
    dataset = ImageFolder(image_directory, target_transform=lambda label: int(label == 0))
    dataset.classes = ["well", "ill"]
    assert list_label_names(open_data(dataset)) == ["ill"] * 8 + ["well"] * 16


def test_nondeterministic_target_transform_preserves_class_names(image_directory):
    call_counter = itertools.count()
    assert get_torch_classes(
        ImageFolder(image_directory, target_transform=lambda _: next(call_counter) % 2)
    ) == [
        "a",
        "b",
        "c",
    ]


def test_one_hot_targets_define_loader_classes_and_labels(image_directory):
    dataset = ImageFolder(image_directory, target_transform=lambda label: torch.eye(3)[2 - label])
    assert get_torch_classes(DataLoader(dataset)) == ["c", "b", "a"]
    assert open_data(dataset).label_texts == [dataset.classes[target] for target in dataset.targets]


@pytest.mark.parametrize("wrap_dataset", [lambda dataset: dataset, lambda dataset: DataLoader(dataset, 8)])
def test_engine_stores_reordered_class_names(image_directory, wrap_dataset, tmp_path):
    dataset = wrap_dataset(ImageFolder(image_directory, transforms.ToTensor(), lambda label: 2 - label))
    engine = make_engine(make_network(), Checkpoint(tmp_path))
    engine.train(dataset, 1)
    assert visionkit.load(tmp_path, model=make_network()).card.classes == ["c", "b", "a"]


class InvertedImageFolder(ImageFolder):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return ImageOps.invert(image), label


@pytest.mark.parametrize(
    "create_dataset",
    [
        lambda root: ImageFolder(root, ImageOps.invert),
        lambda root: ImageFolder(root, transforms.Compose([ImageOps.invert, transforms.ToTensor()])),
        lambda root: ImageFolder(root, loader=lambda path: ImageOps.invert(Image.open(path))),
        InvertedImageFolder,
    ],
)
def test_custom_image_loading_is_applied(image_directory, create_dataset):
    default_dataset = open_data(ImageFolder(image_directory))
    custom_dataset = open_data(create_dataset(image_directory))
    assert np.array_equal(
        custom_dataset.store.get_pixels(custom_dataset.store.audit_preprocessing),
        255 - default_dataset.store.get_pixels(custom_dataset.store.audit_preprocessing),
    )
    assert not custom_dataset.warnings


def test_label_only_transform_preserves_file_paths(image_directory):
    assert open_data(ImageFolder(image_directory, target_transform=bool)).paths[0] == str(
        image_directory / "a" / "0.png"
    )


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (transforms.RandomRotation(90), "read only once"),
        (transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.2)]), "not used"),
    ],
)
def test_unsupported_transform_emits_warning(image_directory, transform, message):
    torch.manual_seed(0)
    (warning,) = open_data(ImageFolder(image_directory, transform)).warnings
    assert message in warning
