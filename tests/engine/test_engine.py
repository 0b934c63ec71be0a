import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import visionkit
from tests.engine.helpers import assert_same_weights, make_engine, make_images, make_network, make_tensors
from visionkit import Engine, build
from visionkit.engine import (
    Callback,
    Checkpoint,
    CosineLR,
    EarlyStopping,
    GradientClipping,
    memory_format,
)
from visionkit.errors import DataError, OptionError, TrainingError


def test_introductory_example_trains_loads_and_predicts(make_photos, tmp_path, cli):
    data_directory = make_photos(tmp_path / "photos", count_per_class=7)
    data = build("dataset", "busi", root=data_directory)
    model = build("model", "resnet18", num_classes=data.num_classes, pretrained=True)
    checkpoint = Checkpoint(tmp_path / "run")
    engine = Engine(
        model,
        loss=build("loss", "focal", gamma=2.0),
        callbacks=[EarlyStopping(patience=10), CosineLR(), GradientClipping(1.0), checkpoint],
    )
    history = engine.train(data, epochs=1)
    result = engine.test(data)

    assert engine.validate(data).loss == pytest.approx(history["val_loss"][0], rel=1e-3)
    assert result.paths == [data.paths[index] for index in data.splits["test"]]
    predictor = visionkit.load(tmp_path / "run")
    assert (predictor.card.preprocessing.size, predictor.card.classes) == (224, ["green", "red"])
    probabilities = [[*prediction.probabilities.values()] for prediction in predictor.predict(result.paths)]
    np.testing.assert_allclose(probabilities, result.probabilities, atol=1e-3)
    assert cli("predict", tmp_path / "run", result.paths[0])[0] == 0


@pytest.mark.parametrize("fused", [False, True])
def test_weights_match_reference_training_loop(fused):
    loader = DataLoader(TensorDataset(*make_tensors(44)), batch_size=8)
    reference_model = make_network(dropout=0)
    model = make_network(dropout=0)
    optimizer = torch.optim.SGD(reference_model.parameters(), 0.02, momentum=0.9)
    for _ in range(3):
        for inputs, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(reference_model(inputs), labels).backward()
            optimizer.step()
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, fused=fused)
    make_engine(model, optimizer=optimizer).train(loader, 3)
    torch.testing.assert_close([*model.parameters()], [*reference_model.parameters()], rtol=0, atol=1e-4)


def test_default_image_training_matches_reference_loop():
    data = build("dataset", "arrays", images=make_images()[0], labels=make_images()[1])
    inputs, labels = (tensor[data.splits["train"]] for tensor in make_tensors())
    reference_model = make_network(norm=False, dropout=0)
    model = make_network(norm=False, dropout=0)
    optimizer = torch.optim.AdamW(reference_model.parameters(), 1e-3)
    for _ in range(5):
        optimizer.zero_grad()
        nn.functional.cross_entropy(reference_model(inputs), labels).backward()
        optimizer.step()
    make_engine(model, batch_size=64).train(data, 5)
    assert_same_weights(model, reference_model, 1e-5)


def test_gradient_accumulation_matches_larger_batch():
    models = []
    for options in ({"batch_size": 16}, {"batch_size": 4, "accumulation": 4}):
        models.append(model := make_network(norm=False, dropout=0))
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        make_engine(model, optimizer=optimizer, **options).train(make_tensors(43), 2)
    assert_same_weights(*models, 1e-6)


@pytest.mark.parametrize(
    "sample_count", [9, 11, 3], ids=["last batch size 1", "odd batch size", "single partial batch"]
)
@pytest.mark.parametrize("augmentation_names", [[], ["mixup", "cutmix"]])
def test_train_handles_partial_batches(sample_count, augmentation_names):
    model = make_network()
    augmentations = [build("augmentation", name) for name in augmentation_names]
    history = make_engine(model, augmentations=augmentations).train(make_tensors(sample_count), 2)
    assert np.isfinite(history["train_loss"]).all()
    assert not torch.equal(model[0].weight, make_network()[0].weight)


@pytest.mark.parametrize("augmentation_names", [[], ["flip"]], ids=["cached", "uncached"])
def test_frozen_stages_preserve_weights_and_statistics(augmentation_names):
    model = build("model", "compact_convnet", num_classes=3, width=4, image_size=16, freeze=2)
    stages = [nn.ModuleList(stage) for stage in model.stages]
    initial_stages = [nn.ModuleList(stage) for stage in copy.deepcopy(model).stages]
    augmentations = [build("augmentation", name) for name in augmentation_names]
    make_engine(model, augmentations=augmentations).train(make_images(), 1)
    assert_same_weights(nn.ModuleList(stages[:2]), nn.ModuleList(initial_stages[:2]))
    assert not torch.equal(next(stages[2].parameters()), next(initial_stages[2].parameters()))


def test_feature_cache_does_not_change_trained_weights(monkeypatch):
    models = []
    for cache_gigabytes in ("1", "0"):
        monkeypatch.setenv("VISIONKIT_CACHE_GB", cache_gigabytes)
        torch.manual_seed(0)
        model = build("model", "compact_convnet", num_classes=3, width=4, image_size=16, freeze=1)
        models.append(model)
        make_engine(model, optimizer=torch.optim.SGD(model.parameters(), 0.01)).train(make_images(seed=7), 1)
        visionkit.datasets.cache.array_cache.clear_arrays()
    assert_same_weights(*models, 1e-4)


class GradientNormRecorder(Callback):
    def __init__(self):
        self.norms = []

    def on_gradients(self, state):
        gradients = torch.cat([parameter.grad.flatten() for parameter in state.model.parameters()])
        self.norms.append(float(gradients.norm()))


@pytest.fixture
def float16_autocast(monkeypatch):
    """Enable float16 autocast on the CPU, with the loss scaling that older GPUs use."""
    monkeypatch.setattr(memory_format, "select_autocast_dtype", lambda *_: torch.float16)


def test_mixed_precision_unscales_then_clips_then_steps(float16_autocast):
    model = make_network(norm=False)
    initial_model = make_network(norm=False)
    unclipped_recorder = GradientNormRecorder()
    clipped_recorder = GradientNormRecorder()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    callbacks = [unclipped_recorder, GradientClipping(0.01), clipped_recorder]
    make_engine(model, *callbacks, optimizer=optimizer).train(make_tensors(8), 1)
    assert 0.01 < unclipped_recorder.norms[0] < 10
    assert clipped_recorder.norms[0] == pytest.approx(0.01, rel=1e-3)
    parameter_pairs = zip(model.parameters(), initial_model.parameters(), strict=True)
    weight_update = torch.cat([(final - initial).flatten() for final, initial in parameter_pairs])
    assert weight_update.norm().item() == pytest.approx(0.01, rel=1e-3)


def test_first_step_overflow_leaves_momentum_zero(float16_autocast):
    def compute_overflowing_loss(logits, labels):
        return 1e6 * nn.functional.cross_entropy(logits, labels)

    model = make_network(norm=False)
    optimizer = build("optimizer", "sgd", params=model.parameters())
    make_engine(model, optimizer=optimizer, loss=compute_overflowing_loss).train(make_tensors(8), 1)
    assert_same_weights(model, make_network(norm=False))
    assert not any(state["momentum_buffer"].any() for state in optimizer.state.values())


class NanInjector(Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, state):
        if state.step == self.step:
            state.model[0].weight.data.fill_(torch.nan)


@pytest.mark.parametrize("step", [5, 6], ids=["mid-epoch", "last step of epoch"])
@pytest.mark.parametrize("val", [None, make_tensors(9, seed=1)], ids=["no validation", "validation"])
def test_nan_stops_training_and_restores_best_weights(tmp_path, step, val):
    model = make_network()
    expected_model = make_network()
    make_engine(expected_model).train(make_tensors(24), 1)
    engine = make_engine(model, NanInjector(step), Checkpoint(tmp_path, every_seconds=0))
    with pytest.raises(TrainingError, match="NaN in epoch 2"):
        engine.train(make_tensors(24), 3, val=val)
    assert_same_weights(model, expected_model)
    loaded_model = make_network(seed=1)
    visionkit.load(tmp_path, model=loaded_model)
    assert_same_weights(loaded_model, expected_model)


def test_oversampling_balances_classes():
    sampled_labels = []

    def record_labels(logits, labels):
        sampled_labels.extend(labels.tolist())
        return logits.sum() * 0

    labels = torch.tensor([0] * 270 + [1] * 20 + [2] * 10)
    engine = make_engine(make_network(), loss=record_labels, oversample=True, batch_size=100)
    engine.train((make_tensors(300)[0], labels), 1, passes=2)
    np.testing.assert_allclose(np.bincount(sampled_labels), 200, atol=40)


def test_sample_order_differs_across_epochs_and_train_calls():
    label_orders = []

    def record_label_order(logits, labels):
        label_orders.append(tuple(labels.tolist()))
        return logits.sum() * 0

    engine = make_engine(make_network(), loss=record_label_order, batch_size=60)
    engine.train(make_tensors(), 2)
    engine.train(make_tensors(), 1)
    assert len(set(label_orders)) == 3


def test_engine_restores_rng_state_and_memory_format():
    model = make_network()
    data = make_tensors()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    engine = make_engine(model, optimizer=optimizer)
    initial_rng_state = torch.get_rng_state()
    engine.train(data, 1)
    engine.test(data)
    engine.predict(DataLoader(data[0], batch_size=8))
    assert torch.equal(torch.get_rng_state(), initial_rng_state)
    for parameter in model.parameters():
        assert parameter.is_contiguous()
        assert optimizer.state[parameter]["exp_avg"].stride() == parameter.stride()


@pytest.mark.parametrize(
    ("invalid_call", "error_type", "message"),
    [
        (lambda: make_engine(make_network(), batch_size=0), OptionError, "`batch_size` must be"),
        (
            lambda: make_engine(make_network(), EarlyStopping),
            OptionError,
            r"must contain visionkit\.engine\.Callback instances",
        ),
        (
            lambda: make_engine(make_network()).train(make_tensors(), resume=True),
            OptionError,
            "requires a Checkpoint",
        ),
        (
            lambda: make_engine(make_network()).train((make_images()[0], np.arange(60) % 2)),
            OptionError,
            "2 classes, but",
        ),
        (
            lambda: make_engine(make_network()).train((make_tensors()[0], -make_tensors()[1])),
            DataError,
            "class indices >= 0",
        ),
        (
            lambda: make_engine(make_network()).train((torch.rand(6, 1, 8, 8), [0, 1] * 3)),
            DataError,
            r"shape \(1, 8, 8\)",
        ),
        (lambda: make_engine(make_network()).train(DataLoader(make_tensors()[0])), DataError, "pairs"),
        (lambda: make_engine(make_network()).train(TensorDataset(make_tensors()[0])), DataError, "pairs"),
    ],
)
def test_engine_rejects_invalid_arguments(invalid_call, error_type, message):
    with pytest.raises(error_type, match=message):
        invalid_call()
