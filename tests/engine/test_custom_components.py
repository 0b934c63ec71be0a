"""Training with user-defined layers and losses."""

import gc
import weakref

import pytest
import torch
from torch import nn

import visionkit
from tests.engine.helpers import make_engine, make_tensors
from visionkit.engine import Callback
from visionkit.registry import get_registry


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(144, 3))


class TrainingModeRecorder(Callback):
    def on_step_end(self, state):
        self.training_flags = [layer.training for layer in state.model]


@pytest.mark.parametrize(
    "freeze_layer",
    [lambda norm: norm.requires_grad_(False).eval(), lambda norm: norm.requires_grad_(False), nn.Module.eval],
    ids=["frozen and eval", "frozen", "eval"],
)
def test_frozen_batch_norm_preserves_statistics_across_train_calls(freeze_layer):
    model = make_model()
    freeze_layer(model[1])
    engine = make_engine(model)
    for _ in range(2):
        engine.train(make_tensors(), 2, val=make_tensors(6, seed=1))
    assert not model[1].running_mean.any()
    assert not torch.equal(model[0].weight, make_model()[0].weight)


def test_unfrozen_batch_norm_trains_and_dropout_stays_in_eval_mode():
    model = make_model()
    recorder = TrainingModeRecorder()
    model[1].requires_grad_(False).eval()
    model[2].eval()
    engine = make_engine(model, recorder)
    engine.train(make_tensors(), 1)
    model[1].requires_grad_(True)
    engine.train(make_tensors(), 1)
    assert recorder.training_flags == [True, True, False, True, True]


def test_model_in_eval_mode_switches_to_train_mode():
    recorder = TrainingModeRecorder()
    make_engine(make_model().eval(), recorder).train(make_tensors(), 1)
    assert all(recorder.training_flags)


@pytest.fixture
def loss_instances(monkeypatch):
    instances = []

    class LearnableScaleLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(()))
            instances.append(self)

        def forward(self, logits, labels):
            return nn.functional.cross_entropy(logits * self.scale, labels)

    monkeypatch.setitem(get_registry("loss")._user_factories, "learnable_scale", LearnableScaleLoss)
    return instances


def test_engine_and_recipe_train_loss_parameters(loss_instances, photos, tmp_path):
    make_engine(make_model(), loss=visionkit.build("loss", "learnable_scale")).train(make_tensors(), 1)
    assert loss_instances[-1].scale != 1
    recipe = {"model": {"name": "simple_convnet"}, "loss": {"name": "learnable_scale"}, "epochs": 1}
    visionkit.train(photos, tmp_path, recipe=recipe)
    assert loss_instances[-1].scale != 1


def test_engine_warns_if_optimizer_omits_loss_parameters(loss_instances, capsys):
    model = make_model()
    loss = visionkit.build("loss", "learnable_scale")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    make_engine(model, loss=loss, optimizer=optimizer, progress=True).train(make_tensors(), 1)
    assert loss.scale == 1
    assert "`optimizer` omits parameters of `loss`" in capsys.readouterr().err


def test_engine_releases_data_of_previous_train_call():
    engine = make_engine(make_model())
    first_data = make_tensors()
    engine.train(first_data, 1)
    inputs_reference = weakref.ref(first_data[0])
    del first_data
    engine.train(make_tensors(seed=1), 1)
    gc.collect()
    assert inputs_reference() is None
