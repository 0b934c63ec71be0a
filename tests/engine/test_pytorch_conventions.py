"""Engine support for the API conventions of Lightning, timm and fastai."""

import copy
import functools
import math

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import visionkit
from tests.engine.helpers import (
    InterruptCallback,
    assert_same_weights,
    make_engine,
    make_images,
    make_network,
    make_tensors,
)
from visionkit import build, seed_everything
from visionkit.datasets import ImageDataset
from visionkit.engine import Callback, Checkpoint, WeightAverage, seeding
from visionkit.errors import DataError, OptionError, VisionkitWarning
from visionkit.images import Preprocessing


class StepRecorder(Callback):
    def __init__(self, stop_step=None):
        self.loss_lr_pairs = []
        self.state_dicts = []
        self.stop_step = stop_step

    def on_step_end(self, state):
        self.loss_lr_pairs.append((state.loss, state.lr))
        self.state_dicts.append(copy.deepcopy(state.model.state_dict()))
        state.stop_now = state.step == self.stop_step


@pytest.mark.parametrize("optimizer", ["sgd", functools.partial(torch.optim.SGD, momentum=0.9)])
@pytest.mark.parametrize("loss", ["focal", build("loss", "focal")])
def test_component_names_with_lr_match_component_instances(loss, optimizer):
    model = make_network()
    reference_model = make_network()
    make_engine(model, loss=loss, optimizer=optimizer, lr=0.05).train(make_tensors(16), 2)
    sgd = build("optimizer", "sgd", params=reference_model.parameters(), lr=0.05)
    make_engine(reference_model, loss=build("loss", "focal"), optimizer=sgd).train(make_tensors(16), 2)
    assert_same_weights(model, reference_model, 1e-6)


def test_loss_name_resolves_to_multilabel_variant():
    inputs, labels = make_tensors(16)
    engine = make_engine(make_network(), loss="focal", lr=0.01)
    engine.train((inputs, np.c_[labels == 0, labels < 2, labels > 0]), 1)
    assert type(engine.loss) is type(build("loss", "focal").for_several_labels())


@pytest.mark.parametrize(
    ("make_options", "message"),
    [
        (lambda model: {"optimizer": torch.optim.SGD(model.parameters()), "lr": 0.1}, "own learning rate"),
        (lambda model: {"optimizer": torch.optim.SGD(make_network().parameters())}, "none of the model's"),
        (lambda model: {"optimizer": "SGD "}, "Unknown optimizer"),
        (lambda model: {"loss": nn.CrossEntropyLoss}, "`loss` must be a registered name or an instance"),
        (lambda model: {"lr": -1}, "`lr` must be a finite number > 0"),
        (lambda model: {"augmentations": [lambda image: image]}, "Lambda"),
    ],
)
def test_engine_rejects_invalid_component_options(make_options, message):
    model = make_network()
    with pytest.raises(visionkit.errors.VisionkitError, match=message):
        make_engine(model, **make_options(model)).train(make_tensors(8), 1)


def test_seed_everything_determines_initialization_and_training(monkeypatch):
    monkeypatch.setattr(seeding, "_default_seed", 0)

    def train_model(seed):
        seed_everything(seed)
        engine = make_engine(build("model", "compact_convnet", num_classes=3, image_size=8, width=4))
        return engine.seed, engine.train(make_tensors(16), 1)["train_loss"]

    assert train_model(3) == train_model(3)
    assert train_model(4)[0] == 4
    assert train_model(4)[1] != train_model(3)[1]


def test_engine_predict_accepts_same_inputs_as_predictor(make_photos, tmp_path):
    image_directory = make_photos(tmp_path / "photos", ("a", "b", "c"), count_per_class=2, size=8)
    jpeg_path = tmp_path / "large.jpg"
    Image.open(image_directory / "a/0.png").resize((64, 64)).save(jpeg_path)
    engine = make_engine(make_network(), Checkpoint(tmp_path / "run"), preprocessing=Preprocessing(8))
    engine.train(ImageDataset(*make_images(12)).resplit(duplicates="exact"), 1)
    predictor = visionkit.load(tmp_path / "run", model=make_network())
    array = make_images(2)[0]
    tensor = torch.from_numpy(array).permute(0, 3, 1, 2)
    for make_input in (
        lambda: image_directory,
        lambda: [image_directory / "a", str(jpeg_path), array[0]],
        lambda: image_directory.glob("a/*.png"),
        lambda: Image.open(jpeg_path),
        jpeg_path.read_bytes,
        lambda: array,
        lambda: array[0, ..., 0],
        lambda: tensor[0],
        lambda: tensor / 255,
        lambda: [*(tensor / 255)],
    ):
        expected = [[*prediction.probabilities.values()] for prediction in predictor.predict(make_input())]
        np.testing.assert_allclose(engine.predict(make_input()), expected, atol=1e-5)
    preprocessed_image = predictor.transform(jpeg_path)
    np.testing.assert_allclose(engine.predict(preprocessed_image), engine.predict(jpeg_path), atol=1e-5)
    with pytest.raises(DataError, match="`images` is empty"):
        engine.predict([])


def test_callbacks_receive_per_step_loss_and_learning_rate():
    recorder = StepRecorder()
    engine = make_engine(make_network(), recorder, "cosine_lr", lr=0.1, accumulation=2)
    history = engine.train(make_tensors(28), 1)
    losses, learning_rates = zip(*recorder.loss_lr_pairs, strict=True)
    assert learning_rates == pytest.approx((0.1, 0.05))
    assert np.average(losses, weights=[16, 12]) == pytest.approx(history[0]["train_loss"])


def test_mid_epoch_stop_validates_saves_and_completes_run(tmp_path):
    for resume in (False, True):
        model = make_network()
        recorder = StepRecorder(stop_step=6)
        engine = make_engine(model, recorder, Checkpoint(tmp_path, tolerance=1.0))
        history = engine.train(make_tensors(32), 5, val=make_tensors(6), resume=resume)
        assert (len(recorder.loss_lr_pairs), len(history)) == (0 if resume else 6, 2)
        assert history[-1]["val_loss"] == pytest.approx(engine.test(make_tensors(6)).loss)


def test_ema_weights_are_validated_and_retained_without_affecting_training():
    reference_recorder = StepRecorder()
    ema_recorder = StepRecorder()
    model = make_network()
    make_engine(make_network(), reference_recorder, lr=0.05).train(make_tensors(32), 3)
    engine = make_engine(model, ema_recorder, "weight_average", lr=0.05)
    history = engine.train(make_tensors(32), 3, val=make_tensors(6))
    assert ema_recorder.loss_lr_pairs == reference_recorder.loss_lr_pairs
    expected = torch.zeros(())  # arbitrary: the interpolation weight of step 1 is 1
    for step, state_dict in enumerate(reference_recorder.state_dicts, 1):
        expected = torch.lerp(expected, state_dict["0.weight"], 9 / (step + 8))
    torch.testing.assert_close(model[0].weight, expected)
    torch.testing.assert_close(model[4].running_mean, model[:4](make_tensors(32)[0]).mean(0).flatten())
    assert history[-1]["val_loss"] == pytest.approx(engine.test(make_tensors(6)).loss)


@pytest.mark.parametrize(("step_count", "every_seconds"), [(6, 0), (4, 0), (6, 120)])
def test_ema_resumes_exactly(tmp_path, step_count, every_seconds):
    def train_model(run_name, *callbacks):
        checkpoint = Checkpoint(tmp_path / run_name, every_seconds=every_seconds)
        model = make_network()
        make_engine(model, WeightAverage(), checkpoint, *callbacks).train(make_tensors(32), 3, resume=True)
        return model

    with pytest.raises(KeyboardInterrupt):
        train_model("interrupted", InterruptCallback(step_count))
    assert_same_weights(train_model("interrupted"), train_model("uninterrupted"))


def test_find_lr_suggests_converging_learning_rate_without_side_effects(tmp_path):
    def make_engine_and_loader():
        model = make_network()
        loader = DataLoader(
            TensorDataset(*make_tensors(48)), 16, True, generator=torch.Generator().manual_seed(0)
        )
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        return make_engine(model, torch.optim.lr_scheduler.StepLR(optimizer, 1)), loader

    engine, loader = make_engine_and_loader()
    reference_engine, reference_loader = make_engine_and_loader()
    engine.callbacks.append(Checkpoint(tmp_path / "run"))
    initial_rng_state = torch.get_rng_state()
    result = engine.find_lr(loader, steps=60)

    assert torch.equal(initial_rng_state, torch.get_rng_state())
    assert engine.model.training
    assert not (tmp_path / "run").exists()
    assert engine.train(loader, 2)["train_loss"] == reference_engine.train(reference_loader, 2)["train_loss"]
    history = make_engine(make_network(), optimizer="sgd", lr=result.suggestion).train(loader, 10)
    assert history["train_loss"][-1] < 0.4
    assert result.plot().axes[0].get_xscale() == "log"


def test_find_lr_warns_on_constant_loss_and_rejects_decreasing_range():
    with pytest.warns(VisionkitWarning, match="No learning rate decreased the loss"):
        result = make_engine(make_network()).find_lr(make_tensors(16), start=1e-12, end=1e-10, steps=20)
    assert math.isfinite(result.suggestion)
    with pytest.raises(OptionError, match="`start` < `end`"):
        make_engine(make_network()).find_lr(make_tensors(16), start=1, end=0.1)


def test_repr_html_escapes_metric_and_stage_names():
    engine = make_engine(make_network(), metrics={"<b>": lambda *_: 0.5})
    for result in (
        engine.train(make_tensors(8), 1, val=make_tensors(6), stage="<b>"),
        engine.test(make_tensors(6)),
    ):
        assert "&lt;b&gt;" in result._repr_html_()
        assert "<b>" not in result._repr_html_()
