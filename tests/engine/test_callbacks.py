import contextlib
import copy
import itertools
import math
from pathlib import Path

import pytest
import torch
from torch.optim import lr_scheduler

from tests.engine.helpers import assert_same_weights, make_engine, make_network, make_tensors
from visionkit.engine import (
    Callback,
    Checkpoint,
    CosineLR,
    EarlyStopping,
    ExponentialLR,
    GradientClipping,
    TensorBoard,
)
from visionkit.errors import OptionError, TrainingError
from visionkit.utils.csv_files import read_csv


class TrainingRecorder(Callback):
    def __init__(self):
        self.learning_rates = []
        self.epoch_models = []
        self.max_gradient_norm = 0.0

    def on_step_end(self, state):
        self.learning_rates.append([group["lr"] for group in state.optimizer.param_groups])

    def on_gradients(self, state):
        norms = (float(parameter.grad.norm()) for parameter in state.model.parameters())
        self.max_gradient_norm = max(self.max_gradient_norm, *norms)

    def on_epoch_end(self, state):
        self.epoch_models.append(copy.deepcopy(state.model))


def train_with_scores(model, scores, *callbacks):
    """Train one epoch per element of `scores`, which the custom metric `merit` returns in order."""
    score_iterator = iter(scores)
    engine = make_engine(model, *callbacks, metrics={"merit": lambda *_: next(score_iterator)})
    return engine.train(make_tensors(8), len(scores), val=make_tensors(6))


@pytest.mark.parametrize(
    ("scores", "options", "expected_epoch_count", "best_epoch"),
    [
        ([1, 3, 2, 2, 9], {"mode": "max"}, 4, 2),
        ([3, 4, 2, 5, 1], {"mode": "min"}, 5, 5),
        ([1, 1.1, 1.2, 9], {"mode": "max", "min_delta": 0.5}, 3, 1),
        ([math.nan, 1, math.nan, math.nan, 9], {"mode": "max"}, 4, 2),
    ],
)
def test_early_stopping_monitors_custom_metric(scores, options, expected_epoch_count, best_epoch):
    model = make_network()
    recorder = TrainingRecorder()
    history = train_with_scores(model, scores, recorder, EarlyStopping(2, "val_merit", **options))
    assert len(history) == expected_epoch_count
    assert_same_weights(model, recorder.epoch_models[best_epoch - 1])


@pytest.mark.parametrize(("tolerance", "best_epoch"), [(0, 2), (0.5, 3)])
def test_checkpoint_saves_best_epoch_and_full_history(tmp_path, tolerance, best_epoch):
    model = make_network()
    recorder = TrainingRecorder()
    checkpoint = Checkpoint(tmp_path, "merit", "max", tolerance)
    train_with_scores(model, [1, 3, 2.8, 1], recorder, checkpoint)
    assert checkpoint.best_epoch == best_epoch
    assert_same_weights(model, recorder.epoch_models[best_epoch - 1])
    assert [row["val_merit"] for row in read_csv(tmp_path / "history.csv")] == ["1.0", "3.0", "2.8", "1.0"]


def test_monitor_rejects_missing_mode_and_unknown_metric():
    with pytest.raises(OptionError, match="`mode` must be 'min' or 'max'"):
        EarlyStopping(monitor="merit")
    with pytest.raises(OptionError, match="Did you mean 'val_loss'"):
        train_with_scores(make_network(), [1], EarlyStopping(monitor="val_losss"))


@pytest.mark.parametrize(
    ("schedule", "create_torch_scheduler"),
    [
        (CosineLR(), lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 12)),
        (
            CosineLR(restart_epochs=2),
            lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 6),
        ),
        (ExponentialLR(0.5), lambda optimizer: lr_scheduler.StepLR(optimizer, 3, 0.5)),
        (ExponentialLR(0.9, every_steps=1), lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9)),
    ],
)
def test_schedule_matches_torch_for_each_parameter_group(schedule, create_torch_scheduler):
    def create_optimizer(model):
        return torch.optim.SGD(
            [{"params": model[0].parameters(), "lr": 0.01}, {"params": model[7].parameters()}], 0.1
        )

    model = make_network()
    recorder = TrainingRecorder()
    optimizer = create_optimizer(model)
    make_engine(model, schedule, recorder, optimizer=optimizer).train(make_tensors(24), 4)
    reference_optimizer = create_optimizer(make_network())
    reference_scheduler = create_torch_scheduler(reference_optimizer)
    assert len(recorder.learning_rates) == 12
    for learning_rates in recorder.learning_rates:
        assert learning_rates == pytest.approx(reference_scheduler.get_last_lr())
        reference_optimizer.step()
        reference_scheduler.step()
    assert [group["lr"] for group in optimizer.param_groups] == [0.01, 0.1]


def test_warmup_reaches_base_learning_rate():
    factors = [CosineLR(final=0.1, warmup=0.3).factor(step, 10, 5) for step in range(10)]
    assert factors[:4] == [0.25, 0.5, 0.75, 1]
    assert factors[3:] == sorted(factors[3:], reverse=True)
    assert factors[-1] > 0.1


def test_per_tensor_clipping_limits_gradient_norm():
    recorder = TrainingRecorder()
    make_engine(make_network(), GradientClipping(0.01, per_tensor=True), recorder).train(make_tensors(16), 1)
    assert recorder.max_gradient_norm == pytest.approx(0.01, rel=1e-3)


def test_tensorboard_logs_metric_for_each_epoch(tmp_path):
    event_accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train_with_scores(make_network(), [1, 2], TensorBoard(tmp_path))
    events = event_accumulator.EventAccumulator(str(tmp_path)).Reload().Scalars("val_merit")
    assert [(event.step, event.value) for event in events] == [(1, 1), (2, 2)]


@pytest.mark.parametrize("failure_count", [1, 7, 99])
def test_checkpoint_recovers_from_locked_history_file(failure_count, tmp_path, monkeypatch):
    original_replace = Path.replace
    attempt_counter = itertools.count()

    def replace_unless_locked(temporary_path, path):
        if path.name == "history.csv" and next(attempt_counter) < failure_count:
            raise PermissionError(13, "Access is denied")
        return original_replace(temporary_path, path)

    def train_model(**options):
        return make_engine(make_network(), Checkpoint(tmp_path)).train(make_tensors(), epochs=3, **options)

    should_fail = failure_count == 99
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_unless_locked)
        patch.setattr("time.sleep", lambda _: None)
        with pytest.raises(TrainingError, match="--resume") if should_fail else contextlib.nullcontext():
            train_model()
    if should_fail:
        train_model(resume=True)
    assert [row["epoch"] for row in read_csv(tmp_path / "history.csv")] == ["1", "2", "3"]
