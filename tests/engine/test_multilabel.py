import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import visionkit
from visionkit import Engine, build
from visionkit.engine import Callback, Checkpoint
from visionkit.errors import OptionError
from visionkit.testing import check_dataset

RNG = np.random.default_rng(0)
LABEL_MATRIX = (RNG.random((120, 3)) < 0.4).astype(np.float32)
IMAGES = (RNG.integers(0, 130, (120, 8, 8, 3)) + 110 * LABEL_MATRIX[:, None, None]).astype(np.uint8)
INPUTS = torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 255
PARTIAL_LABELS = np.where(RNG.random(LABEL_MATRIX.shape) < 0.4, np.nan, LABEL_MATRIX)


def create_engine(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(3), nn.Linear(3, 3))
    return Engine(model, optimizer=torch.optim.Adam(model.parameters(), 0.1), progress=False, **options)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (
            (IMAGES, PARTIAL_LABELS),
            {"oversample": True, "loss": build("loss", "focal", weights="square_root")},
        ),
        ((IMAGES, [np.flatnonzero(row).tolist() for row in LABEL_MATRIX]), {"loss": nn.BCEWithLogitsLoss()}),
        ((INPUTS, PARTIAL_LABELS), {"augmentations": [build("augmentation", "mixup")]}),
        (DataLoader(TensorDataset(INPUTS, torch.tensor(np.nan_to_num(PARTIAL_LABELS, nan=-1))), 32), {}),
    ],
)
def test_training_converges_for_each_data_format(data, options):
    engine = create_engine(**options)
    history = engine.train(data, epochs=10)
    assert history["train_accuracy"][-1] > 0.6
    assert engine.test(data).mean_average_precision > 0.99
    assert np.mean((engine.predict(INPUTS) >= 0.5) == LABEL_MATRIX) > 0.95


def test_rows_summing_to_one_are_soft_labels_unless_task_is_specified():
    loader = DataLoader(TensorDataset(INPUTS, torch.eye(3)[torch.arange(120) % 3]), 32)
    for task, is_multiclass in ((None, True), ("multi", False)):
        engine = create_engine(task=task)
        engine.train(loader, epochs=1)
        assert np.allclose(engine.predict(INPUTS).sum(axis=1), 1) == is_multiclass


def test_evaluation_before_training_does_not_determine_loss():
    multiclass_data = (INPUTS, LABEL_MATRIX.argmax(axis=1))
    engine = create_engine()
    engine.test((INPUTS, LABEL_MATRIX))
    actual = engine.train(multiclass_data, epochs=1)["train_loss"]
    assert actual == create_engine().train(multiclass_data, epochs=1)["train_loss"]


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (build("loss", "class_weighted"), "does not support multi-label"),
        (nn.CrossEntropyLoss(), "does not support multi-label"),
        (nn.BCEWithLogitsLoss(), "NaN"),
    ],
)
def test_train_rejects_incompatible_loss(loss, message):
    with pytest.raises(OptionError, match=message):
        create_engine(loss=loss).train((IMAGES, PARTIAL_LABELS))


def test_resume_matches_uninterrupted_run_and_loads_as_multilabel(tmp_path):
    class InterruptCallback(Callback):
        def on_step_end(self, state):
            if state.step == 5:
                raise KeyboardInterrupt

    data = build("dataset", "arrays", images=IMAGES, labels=PARTIAL_LABELS, classes=["r", "g", "b"])
    check_dataset(data)
    expected = create_engine(callbacks=[Checkpoint(tmp_path / "uninterrupted")]).train(data, epochs=4)
    engine = create_engine(callbacks=[Checkpoint(tmp_path / "run", every_seconds=0), InterruptCallback()])
    with pytest.raises(KeyboardInterrupt):
        engine.train(data, epochs=4)
    engine = create_engine(callbacks=[Checkpoint(tmp_path / "run")])
    actual = engine.train(data, epochs=4, resume=True)
    assert all(actual[key] == expected[key] for key in expected.columns if key != "seconds")
    predictions = visionkit.load(tmp_path / "run", model=create_engine().model).predict(IMAGES[:9])
    assert [prediction.labels for prediction in predictions] == [
        [*np.array(data.classes)[probabilities >= 0.5]] for probabilities in engine.predict(IMAGES[:9])
    ]
