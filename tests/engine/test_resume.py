import collections
import contextlib
import os
import random
import stat

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import visionkit
from tests.engine.helpers import (
    InterruptCallback,
    assert_same_weights,
    make_engine,
    make_images,
    make_network,
    make_tensors,
)
from visionkit import build
from visionkit.engine import Callback, Checkpoint, CosineLR, EarlyStopping, ExponentialLR, GradientClipping
from visionkit.errors import ModelError, TrainingError
from visionkit.losses import Focal


class RandomNoiseDataset(Dataset):
    """A dataset that samples from every global random generator, as user transforms do."""

    def __init__(self):
        self.inputs, self.labels = make_tensors(20)

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return self.inputs[index] + random.random() * np.random.rand() * torch.rand(1), self.labels[index]


# Each factory returns (training data, validation data).
DATA_FACTORIES = {
    "images": lambda: (make_images(20), make_images(6, seed=1)),
    "tensors": lambda: (make_tensors(20), make_tensors(6, seed=1)),
    "dataset": lambda: (RandomNoiseDataset(), RandomNoiseDataset()),
    "loader": lambda: (
        DataLoader(RandomNoiseDataset(), 8, shuffle=True),
        DataLoader(RandomNoiseDataset(), 8),
    ),
    "seeded loader": lambda: (
        DataLoader(RandomNoiseDataset(), 8, True, generator=torch.Generator().manual_seed(1)),
        None,
    ),
}


def remove_durations(history):
    return [{key: value for key, value in row.items() if key != "seconds"} for row in history]


@settings(max_examples=15)
@given(
    data_format=st.sampled_from(list(DATA_FACTORIES)),
    optimizer_name=st.sampled_from(["adamw", "sgd", "rmsprop", "muon"]),
    make_schedule=st.sampled_from([lambda: CosineLR(warmup=0.3), lambda: ExponentialLR(0.5)]),
    early_stopping_epochs=st.integers(1, 3),
    accumulation=st.integers(1, 2),
    checkpoint_options=st.sampled_from([{"every_seconds": 0}, {}, {"every_epochs": 2}]),
    interrupt_steps=st.lists(st.integers(0, 8), min_size=1, max_size=2),
)
def test_resume_matches_uninterrupted_run(
    tmp_path_factory,
    data_format,
    optimizer_name,
    make_schedule,
    early_stopping_epochs,
    accumulation,
    checkpoint_options,
    interrupt_steps,
):
    def train_model(run_directory, *extra_callbacks):
        model = make_network()
        data, validation_data = DATA_FACTORIES[data_format]()
        early_stopping = EarlyStopping(early_stopping_epochs, min_delta=0.02)
        callbacks = [make_schedule(), GradientClipping(), early_stopping, *extra_callbacks]
        augmentation_names = ["cutmix", "affine"] if data_format == "images" else ["cutmix"]
        return make_engine(
            model,
            *callbacks,
            Checkpoint(run_directory, **checkpoint_options),
            optimizer=build("optimizer", optimizer_name, params=model.parameters(), lr=0.02),
            augmentations=[build("augmentation", name) for name in augmentation_names],
            accumulation=accumulation,
        ).train(data, 4, val=validation_data, resume=True)

    reference_directory = tmp_path_factory.mktemp("uninterrupted")
    run_directory = tmp_path_factory.mktemp("interrupted")
    expected_history = train_model(reference_directory)
    for step_count in interrupt_steps:
        with contextlib.suppress(KeyboardInterrupt):
            train_model(run_directory, InterruptCallback(step_count))
    assert remove_durations(train_model(run_directory)) == remove_durations(expected_history)
    expected_weights = (reference_directory / "model.safetensors").read_bytes()
    assert (run_directory / "model.safetensors").read_bytes() == expected_weights


@pytest.mark.parametrize("step_count", [3, 8, 13])
@pytest.mark.parametrize("from_first_stage", [True, False], ids=["from first stage", "from second stage"])
def test_frozen_stage_resumes_with_trained_backbone_features(tmp_path, step_count, from_first_stage):
    def train_model(run_directory, *callbacks, stages=("all", "head")):
        torch.manual_seed(0)
        model = build("model", "compact_convnet", num_classes=3, width=4, image_size=16)
        checkpoint = Checkpoint(run_directory, monitor="train_loss", tolerance=9, every_seconds=0)
        for stage in stages:
            engine = make_engine(model.freeze(stage == "head"), *callbacks, checkpoint)
            engine.train(make_images(), 1 if stage == "all" else 2, stage=stage, resume=True)
        return model

    with pytest.raises(KeyboardInterrupt):
        train_model(tmp_path / "interrupted", InterruptCallback(step_count))
    stages = ("all", "head") if from_first_stage or step_count < 6 else ("head",)
    resumed_model = train_model(tmp_path / "interrupted", stages=stages)
    assert_same_weights(resumed_model, train_model(tmp_path / "uninterrupted"))


class LearnableScaleLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, logits, labels):
        return nn.functional.cross_entropy(logits * self.scale, labels)


def test_resume_restores_loss_parameters(tmp_path):
    def train_model(*callbacks, resume=True):
        model = make_network()
        loss = LearnableScaleLoss()
        optimizer = torch.optim.Adam([*model.parameters(), loss.scale], 0.05)
        engine = make_engine(model, *callbacks, loss=loss, optimizer=optimizer)
        engine.train(make_tensors(24), 2, resume=resume)
        return model

    with pytest.raises(KeyboardInterrupt):
        train_model(InterruptCallback(4), Checkpoint(tmp_path))
    assert_same_weights(train_model(Checkpoint(tmp_path)), train_model(resume=False))


@pytest.fixture
def run_directory(tmp_path):
    make_engine(make_network(), CosineLR(), Checkpoint(tmp_path), loss=Focal(2)).train(make_tensors(), 1)
    return tmp_path


def resume_training(run_directory, model=None, data=None, schedule=None, learning_rate=None, **options):
    model = model or make_network()
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate) if learning_rate else None
    options = {"loss": Focal(2), "optimizer": optimizer} | options
    engine = make_engine(model, schedule or CosineLR(), Checkpoint(run_directory), **options)
    return engine.train(data or make_tensors(), 1, resume=True)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != ".lock"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data": make_tensors(seed=1)}, "the data"),
        ({"batch_size": 4}, "batch_size was 8, and is now 4"),
        ({"seed": 1}, "seed was 0, and is now 1"),
        ({"model": make_network(norm=False)}, "the model was"),
        ({"loss": Focal(1)}, "loss was Focal {'gamma': 2}"),
        ({"schedule": CosineLR(warmup=0.5)}, "'warmup': 0.5"),
        ({"learning_rate": 0.1}, "lr was 0.001, and is now 0.1"),
        ({"augmentations": [build("augmentation", "flip")]}, "augmentations was"),
    ],
)
def test_resume_rejects_changed_settings(run_directory, overrides, message):
    original_files = read_files(run_directory)
    with pytest.raises(TrainingError, match=message):
        resume_training(run_directory, **overrides)
    assert read_files(run_directory) == original_files


def test_resume_rejects_loader_with_changed_data(tmp_path):
    resume_training(tmp_path, data=DataLoader(TensorDataset(*make_tensors()), 8))
    with pytest.raises(TrainingError, match="the data"):
        resume_training(tmp_path, data=DataLoader(TensorDataset(*make_tensors(seed=1)), 8))


def test_train_rejects_existing_run_directory(run_directory):
    original_files = read_files(run_directory)
    with pytest.raises(TrainingError, match="already contains a run"):
        make_engine(make_network(), Checkpoint(run_directory)).train(make_tensors(), 1)
    assert read_files(run_directory) == original_files


def test_resume_of_completed_run_preserves_calibration(run_directory):
    card_path = run_directory / "model.json"
    card_path.write_text(card_path.read_text().replace('"temperature": 1.0', '"temperature": 2.0'))
    original_files = read_files(run_directory)
    assert len(resume_training(run_directory)) == 1
    assert read_files(run_directory) == original_files


@pytest.mark.parametrize(
    ("file_name", "message"),
    [("model.safetensors", "fails its checksum: it is corrupt"), ("model.json", "is corrupt")],
)
def test_load_reports_corrupt_model_file_and_resume_rewrites_it(run_directory, file_name, message):
    original_files = read_files(run_directory)
    (run_directory / file_name).write_bytes(original_files[file_name][:-20])
    with pytest.raises(ModelError, match=f"{file_name} {message}"):
        visionkit.load(run_directory, model=make_network())
    resume_training(run_directory)
    assert read_files(run_directory) == original_files


class UnsafePickle:
    """An object that creates the directory `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("corruption", ["truncated", "bit flip", "unsafe pickle"])
def test_resume_rejects_corrupt_state_without_executing_code(run_directory, corruption):
    path = run_directory / "resume.pt"
    content = path.read_bytes()
    if corruption == "unsafe pickle":
        torch.save(UnsafePickle(run_directory / "executed"), path)
    elif corruption == "truncated":
        path.write_bytes(content[:1000])
    else:
        path.write_bytes(content.replace(b"history", b"History"))
    with pytest.raises(TrainingError, match=r"resume\.pt is corrupt"):
        resume_training(run_directory)
    assert not (run_directory / "executed").exists()


class StatefulCallback(Callback):
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, saved):
        self.value = saved["value"]


def test_callback_state_accepts_numpy_scalars_and_rejects_unsafe_types(tmp_path):
    callback = StatefulCallback(np.float32(0.5))
    make_engine(make_network(), callback, Checkpoint(tmp_path)).train(make_tensors(), 1)
    restored_callback = StatefulCallback(None)
    make_engine(make_network(), restored_callback, Checkpoint(tmp_path)).train(make_tensors(), 1, resume=True)
    assert restored_callback.value == 0.5
    unsafe_callback = StatefulCallback(collections.deque())
    with pytest.raises(TrainingError, match="callback's state or metrics contain a deque"):
        make_engine(make_network(), unsafe_callback, Checkpoint(tmp_path / "unsafe")).train(make_tensors(), 1)


def test_existing_fused_optimizer_state_follows_memory_format():
    models = []
    loader = DataLoader(TensorDataset(*make_tensors(16)), 8)
    for fused in (False, True):
        models.append(model := make_network(norm=False, dropout=0))
        optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=fused)
        nn.functional.cross_entropy(model(make_tensors()[0]), make_tensors()[1]).backward()
        optimizer.step()
        make_engine(model, optimizer=optimizer).train(loader, 1)
    assert_same_weights(*models, 1e-5)


def test_weights_file_has_default_permissions(run_directory):
    (run_directory / "reference").touch()
    file_names = ("reference", "model.safetensors")
    assert len({stat.S_IMODE((run_directory / name).stat().st_mode) for name in file_names}) == 1
