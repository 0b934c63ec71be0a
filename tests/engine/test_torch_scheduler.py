import functools

import pytest
import torch
from timm.scheduler import CosineLRScheduler
from torch.optim import lr_scheduler

from tests.engine.helpers import (
    InterruptCallback,
    assert_same_weights,
    make_engine,
    make_network,
    make_tensors,
)
from visionkit.engine import Callback, Checkpoint, TorchScheduler
from visionkit.errors import OptionError, TrainingError, VisionkitWarning

EPOCH_COUNT = 4
STEPS_PER_EPOCH = 2
TOTAL_STEPS = EPOCH_COUNT * STEPS_PER_EPOCH


def create_sequential_scheduler(optimizer):
    schedulers = [lr_scheduler.LinearLR(optimizer, 0.1, 1, 1), lr_scheduler.MultiStepLR(optimizer, [1])]
    return lr_scheduler.SequentialLR(optimizer, schedulers, [2])


# Each value is (scheduler factory, whether the scheduler advances per step instead of per epoch).
SCHEDULERS = {
    "step": (lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5), False),
    "cosine": (lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, EPOCH_COUNT), False),
    "lambda": (lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 / (1 + epoch)), False),
    "sequential": (create_sequential_scheduler, False),
    "plateau": (functools.partial(lr_scheduler.ReduceLROnPlateau, patience=0, threshold=0.99), False),
    "one cycle": (lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, TOTAL_STEPS), True),
    "cyclic": (lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 3), True),
    "timm": (
        lambda optimizer: CosineLRScheduler(optimizer, EPOCH_COUNT, warmup_t=1, warmup_lr_init=0.01),
        False,
    ),
    "timm per step": (lambda optimizer: CosineLRScheduler(optimizer, TOTAL_STEPS, t_in_epochs=False), True),
}


class LearningRateRecorder(Callback):
    def __init__(self):
        self.learning_rates = []

    def on_step_end(self, state):
        self.learning_rates.append(state.lr)


def create_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train_model(create_scheduler, *callbacks, validate=True, resume=False):
    """Train with a scheduler and return the model, the per-step learning rates and the history."""
    model = make_network()
    recorder = LearningRateRecorder()
    engine = make_engine(model, create_scheduler(create_optimizer(model)), recorder, *callbacks)
    validation_data = make_tensors(6) if validate else None
    history = engine.train(make_tensors(8 * STEPS_PER_EPOCH), EPOCH_COUNT, val=validation_data, resume=resume)
    return model, recorder.learning_rates, history


@pytest.mark.parametrize("name", SCHEDULERS)
def test_learning_rates_match_reference_loop_and_resume_exactly(name, tmp_path):
    create_scheduler, is_per_step = SCHEDULERS[name]
    model, learning_rates, history = train_model(create_scheduler, Checkpoint(tmp_path / "uninterrupted"))

    optimizer = create_optimizer(make_network())
    scheduler = create_scheduler(optimizer)
    expected = []
    for step in range(1, TOTAL_STEPS + 1):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if is_per_step:
            scheduler.step_update(step) if "timm" in name else scheduler.step()
        elif step % STEPS_PER_EPOCH == 0:
            epoch = step // STEPS_PER_EPOCH
            scheduler.step(*{"timm": [epoch], "plateau": [history[epoch - 1]["val_loss"]]}.get(name, []))
    assert learning_rates == expected
    assert len(set(learning_rates)) > 1
    assert history["lr"] == learning_rates[STEPS_PER_EPOCH - 1 :: STEPS_PER_EPOCH]

    run_directory = tmp_path / "interrupted"
    with pytest.raises(KeyboardInterrupt):
        train_model(create_scheduler, Checkpoint(run_directory, every_seconds=0), InterruptCallback(3))
    resumed_model, resumed_lrs, _ = train_model(create_scheduler, Checkpoint(run_directory), resume=True)
    assert resumed_lrs == learning_rates[3:]
    assert_same_weights(resumed_model, model)


def test_step_interval_advances_scheduler_per_step():
    _, learning_rates, _ = train_model(
        lambda optimizer: {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": "step"}
    )
    assert learning_rates[:3] == pytest.approx([0.1, 0.05, 0.025])


def test_scheduler_factory_receives_optimizer_and_total_steps():
    actual = train_model(lambda _: TorchScheduler(functools.partial(lr_scheduler.OneCycleLR, max_lr=0.1)))[1]
    assert actual == train_model(SCHEDULERS["one cycle"][0])[1]


def test_plateau_scheduler_in_max_mode_monitors_accuracy():
    callback = TorchScheduler(lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, "max"))
    history = train_model(lambda _: callback)[2]
    assert callback.scheduler.best == max(history["val_accuracy"])


@pytest.mark.parametrize(
    ("create_scheduler", "callbacks", "message"),
    [
        (lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, EPOCH_COUNT), [], "total_steps=8"),
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 1), ["cosine_lr"], "both set the learning rate"),
        (
            lambda optimizer: lr_scheduler.StepLR(optimizer, 1),
            [lr_scheduler.StepLR(create_optimizer(make_network()), 1)],
            "an optimizer other than the Engine's",
        ),
        (lambda _: lr_scheduler.StepLR(create_optimizer(make_network()), 1), [], "none of the model's"),
        (lr_scheduler.ReduceLROnPlateau, [], "no validation data"),
        (
            lambda optimizer: TorchScheduler(
                lr_scheduler.ReduceLROnPlateau(optimizer), monitor="train_accuracy"
            ),
            [],
            "mode='max'",
        ),
        (
            lambda optimizer: {"scheduler": lr_scheduler.StepLR(optimizer, 1), "frequency": 2},
            [],
            "Unknown scheduler key 'frequency'",
        ),
    ],
)
def test_engine_rejects_misconfigured_scheduler(create_scheduler, callbacks, message):
    with pytest.raises(OptionError, match=message):
        train_model(create_scheduler, *callbacks, validate=False)


def test_per_epoch_scheduler_warns_if_duration_equals_total_steps():
    with pytest.warns(VisionkitWarning, match="has a duration of 8"):
        train_model(lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, TOTAL_STEPS))


def test_resume_rejects_changed_scheduler(tmp_path):
    train_model(lambda optimizer: lr_scheduler.StepLR(optimizer, 2), Checkpoint(tmp_path))
    with pytest.raises(TrainingError, match=r"'step_size': 2.*'step_size': 3"):
        train_model(lambda optimizer: lr_scheduler.StepLR(optimizer, 3), Checkpoint(tmp_path), resume=True)
