"""Run the conformance checks on all registered built-ins, so new components are tested automatically."""

import gzip

import numpy as np
import pytest
import torch
from torch import nn

from visionkit import build, testing
from visionkit.registry import get_registry

# A registry prefix cannot be built without a component name.
EXAMPLES_BY_PREFIX = {"timm/": "test_vit", "torchvision/": "squeezenet1_1", "albumentations/": "GaussianBlur"}


def list_built_ins(kind):
    names = [entry.name for entry in get_registry(kind).list_entries() if entry.provider == "visionkit"]
    return [name + EXAMPLES_BY_PREFIX[name] if name.endswith("/") else name for name in names]


@pytest.mark.parametrize("name", list_built_ins("model"))
def test_model_satisfies_contract(name):
    # The unpadded convolutions of deep_convnet need 94 px.
    testing.check_model(name, image_size=96 if name == "deep_convnet" else 32)


@pytest.mark.parametrize("name", sorted({*list_built_ins("loss")} - {"huber"}))  # it has no classes
def test_loss_satisfies_contract(name):
    testing.check_loss(name)


@pytest.mark.parametrize("name", list_built_ins("augmentation"))
def test_augmentation_satisfies_contract(name):
    testing.check_augmentation(name)


@pytest.mark.parametrize("name", list_built_ins("callback"))
def test_callback_satisfies_contract(name):
    options = {"checkpoint": {"folder": "run"}, "early_stopping": {"patience": 2}}
    testing.check_callback(name, **options.get(name, {}))


@pytest.mark.parametrize("name", list_built_ins("optimizer"))
def test_optimizer_accepts_named_parameters_and_reduces_loss(name):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    optimizer = build("optimizer", name, params=list(layer.named_parameters()), lr=0.01)
    layer(torch.ones(1)).square().backward()
    optimizer.step()
    assert 0 < layer.weight.item() < 1


@pytest.mark.parametrize("name", list_built_ins("dataset"))
def test_dataset_satisfies_contract(name, photos, tmp_path):
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (40, 28, 28), np.uint8)
    labels = np.arange(40, dtype=np.uint8) % 10
    # Passing `root` prevents the download of a public dataset.
    options = {"root": photos} if "root" in get_registry("dataset").get_parameters(name) else {}
    if name == "arrays":
        options = {"images": images, "labels": labels}
    elif name == "csv":
        options = {"root": tmp_path / "manifest.csv"}
        rows = [f"{path},{path.parent.name}" for path in photos.rglob("*.png")]
        options["root"].write_text("\n".join(["path,label", *rows]))
    elif name == "fashion_mnist":
        options = {"root": tmp_path}
        for split_name, rows in (("train", slice(30)), ("t10k", slice(30, None))):
            write_idx(tmp_path / f"{split_name}-images-idx3-ubyte.gz", images[rows])
            write_idx(tmp_path / f"{split_name}-labels-idx1-ubyte.gz", labels[rows])
    testing.check_dataset(name, **options)


def write_idx(path, array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    path.write_bytes(gzip.compress(header + array.tobytes()))
