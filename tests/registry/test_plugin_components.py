"""Test end to end a plugin that provides one component of every kind."""

import csv
import json
import re
import shutil
import sys
import tomllib

import pytest

import visionkit
from visionkit.errors import ModelError
from visionkit.registry import KINDS
from visionkit.registry.core import pluralize_kind

FACTORY_NAMES = {
    "dataset": "create_dataset",
    "model": "create_model",
    "loss": "create_loss",
    "augmentation": "VerticalFlip",
    "optimizer": "create_optimizer",
    "callback": "OptimizerLogger",
    "recipe": "create_recipe",
    "task": "PluginTask",
    "exporter": "InMemoryExporter",
    "candidate": "search.SearchCandidate",
    "format": "InactiveReader",
}
ENTRY_POINTS = "\n".join(
    f"[visionkit.{pluralize_kind(kind)}]\nkit_{kind} = whole_kit:{FACTORY_NAMES[kind]}" for kind in KINDS
)
PLUGIN_SOURCE = """
import json
from collections import Counter

import numpy as np
import torch
from torch import nn

from visionkit import search
from visionkit.augmentations import ImageAugmentation
from visionkit.datasets import ImageDataset
from visionkit.deploy import Candidate
from visionkit.engine import Callback
from visionkit.tasks import MulticlassTask

call_counts = Counter()

def create_dataset(count: int = 10):
    images = np.random.default_rng(0).integers(0, 100, (count, 8, 8, 3), np.uint8)
    images[1::2] += 150
    return ImageDataset(images, np.arange(count) % 2, classes=["dark", "light"], name="kit_dataset")

def create_model(num_classes: int, in_channels: int = 3, image_size: int = 8, width: int = 2):
    layers = [nn.Conv2d(in_channels, width, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(width, num_classes))

def create_loss(scale: float = 1.0):
    def compute_scaled_loss(logits, targets):
        call_counts[f"loss {scale}"] += 1
        return scale * nn.functional.cross_entropy(logits, targets)
    return compute_scaled_loss

class VerticalFlip(ImageAugmentation):
    def __call__(self, image, rng):
        call_counts["augmentation"] += 1
        return image[::-1]

def create_optimizer(params, lr: float = 0.1):
    return torch.optim.Adagrad(params, lr=lr)

class OptimizerLogger(Callback):
    def __init__(self, column: str = "optimizer"):
        self.column = column

    def on_epoch_end(self, state):
        state.metrics[self.column] = type(state.optimizer).__name__

def create_recipe():
    return {"epochs": 2, "model": {"name": "kit_model", "width": 3}}

class PluginTask(MulticlassTask):
    name = "kit_task"

class InactiveReader:
    def detect(self, source):
        return False

class InMemoryExporter:
    suffix = ".kit"
    precisions = ("fp32",)
    modules = []

    def convert(self, source, precision):
        self.modules.append(source.module)
        yield Candidate(str(len(self.modules) - 1).encode())

    def pack(self, model, model_card):
        return json.dumps([int(model), model_card]).encode()

    def unpack(self, content):
        index, model_card = json.loads(content)
        module = self.modules[index]
        return model_card, lambda batch: [output.detach().numpy() for output in module(torch.tensor(batch))]
"""
RECIPE = """
epochs = 3
batch_size = 8
data = { count = 60 }
model = { name = "kit_model", width = 5 }
loss = { name = "kit_loss", scale = 2.0 }
optimizer = { name = "kit_optimizer" }
augmentations = [{ name = "kit_augmentation" }]
callbacks = [{ name = "kit_callback", column = "optimizer_class" }]
"""


@pytest.fixture
def plugin(install_plugin):
    return install_plugin("whole-kit", ENTRY_POINTS, PLUGIN_SOURCE)


def check_cli_output(cli, *arguments):
    exit_code, stdout, stderr = cli(*arguments)
    assert exit_code == 0, stderr
    return stdout


def test_plugin_components_train_reproducibly_predict_and_export(plugin, cli, photos, tmp_path):
    first_run = tmp_path / "first"
    second_run = tmp_path / "second"
    export_path = tmp_path / "model.kit"
    (tmp_path / "recipe.toml").write_text(RECIPE)
    check_cli_output(cli, "train", "kit_dataset", "--recipe", tmp_path / "recipe.toml", "--out", first_run)

    assert set(sys.modules["whole_kit"].call_counts) == {"loss 2.0", "augmentation"}
    history = csv.DictReader((first_run / "history.csv").read_text().splitlines())
    assert [row["optimizer_class"] for row in history] == ["Adagrad"] * 3
    assert tomllib.loads((first_run / "recipe.toml").read_text())["optimizer"]["lr"] == 0.1
    assert json.loads((first_run / "metrics.json").read_text())["test"]["accuracy"] == 1

    check_cli_output(cli, "train", "kit_dataset", "--recipe", first_run / "recipe.toml", "--out", second_run)
    assert (first_run / "model.safetensors").read_bytes() == (second_run / "model.safetensors").read_bytes()

    check_cli_output(cli, "export", first_run, "--out", export_path)
    outputs = [check_cli_output(cli, "predict", model, photos / "red") for model in (first_run, export_path)]
    assert len(outputs[0].splitlines()) == 20
    assert outputs[0] == outputs[1]


def test_list_summary_and_audit_support_plugin_components(plugin, cli):
    assert check_cli_output(cli, "list").count("whole-kit") == len(KINDS)
    assert "7 x 10 x 10" in check_cli_output(
        cli, "summary", "kit_model", "--image-size", 12, "--set", "width=7"
    )
    assert json.loads(check_cli_output(cli, "audit", "kit_dataset", "--json"))["images"] == 10


def test_plugin_recipe_is_resolved_by_name(plugin, cli, tmp_path):
    assert tomllib.loads(check_cli_output(cli, "recipe", "kit_recipe"))["model"]["width"] == 3
    run = visionkit.train("kit_dataset", tmp_path / "run", recipe="kit_recipe")
    assert (run.metrics["model"], len(run.history)) == ("kit_model", 2)


def test_recipe_options_are_validated_against_plugin_signature(plugin, cli, tmp_path):
    options = ("--out", tmp_path / "run", "--loss", "kit_loss", "--set")
    assert "Did you mean 'scale'" in cli("train", "kit_dataset", *options, "loss.scal=2")[2]
    assert re.search("invalid `scale`.*got 'big'", cli("train", "kit_dataset", *options, "loss.scale=big")[2])


def test_load_reports_uninstalled_plugin(plugin, photos, tmp_path):
    run = visionkit.train(photos, tmp_path / "run", model="kit_model", epochs=1)
    shutil.rmtree(plugin)
    with pytest.raises(ModelError, match=r"requires the model 'kit_model'.*whole-kit"):
        visionkit.load(run)


def test_summary_and_list_report_invalid_arguments(plugin, cli):
    assert cli("summary", "kit_model", "--set", "widht=3")[2].startswith(
        "Error: The model 'kit_model' has no"
    )
    assert "exporters, recipes" in cli("list", "recipies")[2]
