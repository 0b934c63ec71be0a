"""Training a user-defined module on each supported input format."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import datasets, transforms

import visionkit
from tests.engine.helpers import assert_same_weights, make_engine, make_images, make_network, make_tensors
from visionkit import build
from visionkit.engine import Checkpoint
from visionkit.errors import ModelError

SPAWN_WORKER_OPTIONS = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}


class CustomModel(nn.Module):
    """A model that flattens with `view`, as tutorials do, which fails on channels-last feature maps."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.head = nn.Linear(4 * 6 * 6, 3)

    def forward(self, inputs):
        return self.head(self.conv(inputs).relu().view(len(inputs), -1))


class FakeHuggingFaceDataset:
    """The subset of the Hugging Face `Dataset` interface that visionkit uses."""

    class ClassLabel:
        names = ("red", "green", "blue")

    column_names = ("img", "label")

    def __init__(self, images, labels):
        self.features = {"img": type("Image", (), {})(), "label": self.ClassLabel()}
        self._columns = {"img": list(map(Image.fromarray, images)), "label": labels.tolist()}

    def __len__(self):
        return len(self._columns["label"])

    def __getitem__(self, key):
        if isinstance(key, str):
            return self._columns[key]
        return {name: column[key] for name, column in self._columns.items()}


class FakeDatasetDict(dict):
    column_names = ()


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    for index, (image, label) in enumerate(zip(*make_images(), strict=True)):
        (root / "abc"[label]).mkdir(exist_ok=True)
        Image.fromarray(image).save(root / "abc"[label] / f"{index}.png")
    return root


DATA_FACTORIES = {
    "arrays": lambda _: make_images(),
    "float arrays": lambda _: (make_images()[0] / 255, make_images()[1]),
    "PIL images and class names": lambda _: (list(map(Image.fromarray, make_images()[0])), list("abc") * 20),
    "uint8 tensors": lambda _: ((make_tensors()[0] * 255).round().byte(), make_tensors()[1]),
    "tensors": lambda _: make_tensors(),
    "TensorDataset": lambda _: TensorDataset(*make_tensors()),
    "DataLoader": lambda _: DataLoader(TensorDataset(*make_tensors()), 8, shuffle=True),
    "float64 DataLoader": lambda _: DataLoader(
        TensorDataset(make_tensors()[0].double(), make_tensors()[1]), 8
    ),
    "ImageFolder": datasets.ImageFolder,
    "Subset": lambda root: Subset(datasets.ImageFolder(root), range(55)),
    "ImageFolder of tensors": lambda root: datasets.ImageFolder(root, transforms.ToTensor()),
    "Hugging Face": lambda _: FakeHuggingFaceDataset(*make_images()),
    "Hugging Face splits": lambda _: FakeDatasetDict(
        train=FakeHuggingFaceDataset(*make_images()), test=FakeHuggingFaceDataset(*make_images(9, seed=1))
    ),
    "DataFrame": lambda root: pd.DataFrame(
        [{"path": path, "label": path.parent.name} for path in sorted(root.glob("*/*"))]
    ),
    "directory": str,
}


@pytest.mark.parametrize("data_format", DATA_FACTORIES)
def test_custom_module_trains_saves_and_loads(data_format, image_directory, tmp_path):
    torch.manual_seed(0)
    data = DATA_FACTORIES[data_format](image_directory)
    model = CustomModel()
    engine = make_engine(model, Checkpoint(tmp_path), optimizer=torch.optim.Adam(model.parameters(), 0.02))
    engine.train(data, 3)
    assert engine.test(data).accuracy == 1

    images, labels = make_images(6, seed=2)
    predictor = visionkit.load(tmp_path, model=CustomModel())
    actual = np.array([list(prediction.probabilities.values()) for prediction in predictor.predict(images)])
    expected = engine.predict(images if engine.preprocessing else make_tensors(6, 2)[0])
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert actual.argmax(1).tolist() == labels.tolist()
    if "Folder" in data_format or data_format == "Subset":
        assert predictor.card.classes == ["a", "b", "c"]
    with pytest.raises(ModelError, match="model=YourModule"):
        visionkit.load(tmp_path)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_module_using_view_trains_on_grayscale_arrays(is_lazy):
    model = CustomModel()
    images, labels = make_images()
    model.conv = nn.LazyConv2d(4, 3) if is_lazy else nn.Conv2d(1, 4, 3)
    assert np.isfinite(make_engine(model).train((images[..., 0], labels), 1)["val_loss"]).all()


def test_spawned_workers_produce_identical_weights():
    models = make_network(), make_network()
    for model, loader_options in zip(models, ({}, SPAWN_WORKER_OPTIONS), strict=True):
        make_engine(model).train(DataLoader(TensorDataset(*make_tensors()), 8, **loader_options), 2)
    assert_same_weights(*models)


def test_default_training_starts_no_subprocess(monkeypatch, image_directory):
    monkeypatch.setattr("multiprocessing.process.BaseProcess.start", None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    models = make_network(), make_network()
    for model in models:
        make_engine(model, augmentations=[build("augmentation", "rotate")]).train(image_directory, 1)
        monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert_same_weights(*models)


def test_evaluation_excludes_training_split_and_uses_all_new_data(capsys):
    engine = make_engine(make_network(), progress=True)
    engine.train(FakeHuggingFaceDataset(*make_images()), 1)
    images, labels = make_images(30, seed=1)
    assert engine.test(FakeHuggingFaceDataset(*make_images())).n == 9
    assert engine.test((images, labels)).n == engine.test(FakeHuggingFaceDataset(images, labels)).n == 30
    assert engine.test(build("dataset", "arrays", images=images, labels=labels)).n == 30
    assert "were used in training" not in capsys.readouterr().err
    engine.test(FakeHuggingFaceDataset(*(array[:40] for array in make_images())))
    assert "evaluated images were used in training" in capsys.readouterr().err


def test_untrained_engine_evaluates_test_split_of_directory(image_directory):
    assert make_engine(make_network()).test(image_directory).n == 9


def make_loader(count, seed=0):
    return DataLoader(TensorDataset(*make_tensors(count, seed)), 4)


@pytest.mark.parametrize("make_data", [make_images, make_tensors, make_loader])
def test_explicit_validation_data_is_not_split(make_data):
    sample_counts = []

    def record_sample_count(labels, _):
        sample_counts.append(len(labels))
        return 0

    engine = make_engine(make_network(), metrics={"size": record_sample_count})
    validation_data = make_data(10, seed=1)
    history = engine.train(make_data(30), 1, val=validation_data)
    assert sample_counts == [10]
    assert engine.validate(validation_data).loss == pytest.approx(history["val_loss"][0])


def test_predict_accepts_single_image_and_unlabelled_data(image_directory):
    engine = make_engine(make_network())
    images, _ = make_images(5)
    inputs = make_tensors(5)[0]
    engine.train(make_images(), 1)
    expected = engine.predict(images)
    for data in (
        inputs,
        DataLoader(inputs, 2),
        DataLoader(TensorDataset(inputs), 2),
        TensorDataset(*make_tensors(5)),
    ):
        np.testing.assert_allclose(engine.predict(data), expected, atol=1e-5)
    for image in (images[0], Image.fromarray(images[0]), image_directory / "a" / "0.png"):
        np.testing.assert_allclose(engine.predict(image), expected[:1], atol=1e-5)
