"""Test that each conformance check rejects an invalid component and reports the violated clause."""

import itertools
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from visionkit.augmentations import BatchAugmentation, ImageAugmentation
from visionkit.datasets import ImageDataset
from visionkit.engine import Callback
from visionkit.images import Preprocessing
from visionkit.models import Classifier
from visionkit.registry import get_registry
from visionkit.testing import (
    ContractError,
    check_augmentation,
    check_callback,
    check_dataset,
    check_loss,
    check_model,
)


class LinearModel(nn.Module):
    def __init__(self, num_classes, in_channels=3, image_size=4, note=None):
        super().__init__()
        self.linear = nn.Linear(in_channels, num_classes)
        self.unregistered_bias = torch.randn(num_classes)

    def forward(self, images):
        return self.transform_logits(self.linear(images.mean((2, 3))))

    def transform_logits(self, logits):
        return logits


def create_model_class(transform_logits):
    return type("InvalidModel", (LinearModel,), {"transform_logits": transform_logits})


def create_classifier_factory(*, stage_count=2, pool_in_backbone=True, output_layers=(), channels=None):
    def create_classifier(num_classes, in_channels=3):
        convolutions = [nn.Conv2d(in_channels, 4, 1), nn.Conv2d(4, 4, 1)]
        pooling = [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        return Classifier(
            nn.Sequential(*convolutions, *(pooling if pool_in_backbone else [])),
            nn.Sequential(*([] if pool_in_backbone else pooling), nn.Linear(4, num_classes), *output_layers),
            stages=[[layer] for layer in convolutions[:stage_count]],
            preprocessing=Preprocessing(4, channels or in_channels),
        )

    return create_classifier


INVALID_MODELS = [
    (lambda num_classes: LinearModel(num_classes), "has no `in_channels`"),
    (lambda num_classes, in_channels: None, "be a torch.nn.Module. Got None"),
    (lambda num_classes, in_channels: 1 / 0, "be constructible.*ZeroDivisionError"),
    (
        lambda num_classes, in_channels: LinearModel(3, in_channels),
        r"\(batch_size, 5\) logits.*shape \(1, 3\)",
    ),
    (lambda num_classes, in_channels: LinearModel(num_classes, 3), r"map \(batch_size, 1, 224, 224\) images"),
    (create_model_class(lambda _, logits: logits.squeeze()), r"Got .* shape \(3,\) for batch_size=1"),
    (create_model_class(lambda _, logits: {"logits": logits}), "Got a dict"),
    (create_model_class(lambda _, logits: logits * torch.nan), "NaN"),
    (create_model_class(lambda _, logits: logits.softmax(1)), "logits, not probabilities"),
    (
        create_model_class(lambda self, logits: (logits, logits) if self.training else logits),
        "training mode.*a tuple",
    ),
    (create_model_class(lambda _, logits: logits.detach()), "backpropagate to its parameters"),
    (create_model_class(lambda _, logits: functional.dropout(logits)), "deterministic in eval mode"),
    (
        create_model_class(lambda _, logits: logits - logits.mean(0)),
        "not depend on the other images in the batch",
    ),
    (create_model_class(lambda self, logits: logits + self.unregistered_bias), "its state in `state_dict`"),
    (create_classifier_factory(channels=3), "preprocessing with `in_channels` channels"),
    (create_classifier_factory(pool_in_backbone=False), r"\(batch_size, feature_width\) features"),
    (create_classifier_factory(stage_count=1), "stages that cover its backbone. 1 is in no stage"),
    (create_classifier_factory(output_layers=[nn.Identity()]), "head that ends in nn.Linear"),
]


@pytest.mark.parametrize(("model", "clause"), INVALID_MODELS)
def test_check_model_rejects_invalid_model(model, clause):
    with pytest.raises(ContractError, match=clause):
        check_model(model)


def test_check_model_rejects_non_serializable_options():
    with pytest.raises(ContractError, match="The model 'LinearModel' must have JSON-serializable options"):
        check_model(LinearModel, note=nn.ReLU())


def test_check_model_accepts_valid_model_without_side_effects():
    check_model(LinearModel)
    model = create_classifier_factory()(num_classes=2)
    rng_state = torch.get_rng_state()
    check_model(model)
    assert model.training
    assert model.head[-1].out_features == 2
    assert torch.get_rng_state().equal(rng_state)


def to_probabilities(targets):
    return targets if targets.ndim == 2 else functional.one_hot(targets, 3).float()


class InverseCountLoss(nn.Module):
    def prepare(self, classes, counts):
        self.weights = [1 / count for count in counts.tolist()]


INVALID_LOSSES = [
    (lambda: 3, "be callable"),
    (InverseCountLoss, "count of 0.*ZeroDivisionError"),
    (nn.CrossEntropyLoss(reduction="none"), r"return a scalar. Got .* shape \(7,\)"),
    (lambda logits, targets: functional.cross_entropy(logits, targets).detach(), "no gradient"),
    (lambda logits, targets: functional.cross_entropy(logits.mul_(2), targets), "modified its arguments"),
    (lambda logits, targets: functional.nll_loss(logits.log_softmax(1), targets), "accept probabilities"),
    (lambda logits, targets: functional.cross_entropy(logits, targets) * targets.ndim, "one-hot"),
    (lambda logits, targets: -functional.cross_entropy(logits, targets), "lower for correct predictions"),
    (nn.CrossEntropyLoss(reduction="sum"), "mean over the batch"),
    (lambda logits, targets: -(to_probabilities(targets) * logits.softmax(1).log()).mean(), "extreme logits"),
]


@pytest.mark.parametrize(("loss", "clause"), INVALID_LOSSES)
def test_check_loss_rejects_invalid_loss(loss, clause):
    with pytest.raises(ContractError, match=clause):
        check_loss(loss)


def test_check_loss_accepts_class_instance_function_and_name():
    for loss in (nn.CrossEntropyLoss, nn.CrossEntropyLoss(), functional.cross_entropy):
        check_loss(loss)
    check_loss("class_weighted", class_names=["cat", "dog"], weights={"cat": 2.0})


def test_check_loss_rejects_options_for_instance():
    with pytest.raises(TypeError, match="require a name or a factory; got a loss instance"):
        check_loss(nn.CrossEntropyLoss(), label_smoothing=0.1)


def wrap_image_transform(transform):
    return type(
        "InvalidAugmentation", (ImageAugmentation,), {"__call__": lambda self, *args: transform(*args)}
    )


def wrap_batch_transform(transform):
    return type(
        "InvalidAugmentation", (BatchAugmentation,), {"__call__": lambda self, *args: transform(*args)}
    )


class ThreadUnsafeAugmentation(ImageAugmentation):
    def __call__(self, image, rng):
        self.shift = rng.integers(30)
        time.sleep(0.002)
        return np.roll(image, self.shift, 0)


INVALID_AUGMENTATIONS = [
    (nn.Identity, "an ImageAugmentation or a BatchAugmentation. Got a Identity"),
    (wrap_image_transform(lambda image, rng: image / 255), "Got float64"),
    (wrap_image_transform(lambda image, rng: np.rot90(image)), r"Got uint8 of shape \(32, 40, 3\)"),
    (wrap_image_transform(lambda image, rng: image[..., [2, 1, 0]]), r"shape \(40, 32, 1\).*IndexError"),
    (wrap_image_transform(lambda image, rng: np.invert(image, out=image)), "leave its input unchanged"),
    (
        wrap_image_transform(lambda image, rng: np.roll(image, torch.randint(30, ()).item(), 0)),
        "only the `rng` argument",
    ),
    (ThreadUnsafeAugmentation, "thread-safe"),
    (wrap_batch_transform(lambda images, targets, rng: images), "not a pair"),
    (
        wrap_batch_transform(lambda images, targets, rng: (images[:4], targets[:4])),
        r"Got .* shape \(4, 3, 40, 32\)",
    ),
    (
        wrap_batch_transform(lambda images, targets, rng: (images.neg_(), targets)),
        "leave its input unchanged",
    ),
    (
        wrap_batch_transform(lambda images, targets, rng: (images, targets / 2)),
        "targets that are probabilities",
    ),
    (
        wrap_batch_transform(lambda images, targets, rng: (torch.randn_like(images), targets)),
        "only the `rng` argument",
    ),
]


@pytest.mark.parametrize(("augmentation", "clause"), INVALID_AUGMENTATIONS)
def test_check_augmentation_rejects_invalid_augmentation(augmentation, clause):
    with pytest.raises(ContractError, match=clause):
        check_augmentation(augmentation)


IMAGES = np.random.default_rng(0).integers(0, 256, (12, 8, 8), np.uint8)
LABELS = np.arange(12) % 2
SPLITS = ["train"] * 6 + ["test"] * 6
SHIFT_COUNTER = itertools.count()


def create_dataset_with_invalid_labels():
    data = ImageDataset(IMAGES, LABELS)
    data.labels = data.labels + 1
    return data


INVALID_DATASETS = [
    (lambda: (IMAGES, LABELS), "ImageDataset. Got a tuple"),
    (lambda: ImageDataset(IMAGES, LABELS[:5]), r"one entry per image \(12\); got 5"),
    (lambda: ImageDataset(IMAGES, LABELS * 0), "at least two classes"),
    (lambda: ImageDataset(IMAGES, LABELS, classes=["a", "a"]), "unique names"),
    (create_dataset_with_invalid_labels, "`labels` has values outside"),
    (lambda: ImageDataset([__file__, *IMAGES[1:]], LABELS), "only readable images"),
    (
        lambda: ImageDataset(IMAGES, LABELS, groups=np.arange(12) // 4, splits=SPLITS),
        "group '1' is in 2 splits",
    ),
    (lambda: ImageDataset(IMAGES, LABELS, classes=["a", "b", "c"]), "class 'c' has none"),
    (
        lambda: ImageDataset(np.roll(IMAGES, next(SHIFT_COUNTER), 0), LABELS),
        "same content and order.*images changed",
    ),
]


@pytest.mark.parametrize(("dataset", "clause"), INVALID_DATASETS)
def test_check_dataset_rejects_invalid_dataset(dataset, clause):
    with pytest.raises(ContractError, match=clause):
        check_dataset(dataset)


def test_check_dataset_requires_name_prefix_in_image_paths(monkeypatch):
    check_dataset(ImageDataset(IMAGES, LABELS, groups=np.arange(12) // 2, splits=SPLITS))
    monkeypatch.setattr(
        get_registry("dataset"), "_user_factories", {"custom": lambda: ImageDataset(IMAGES, LABELS)}
    )
    with pytest.raises(ContractError, match="Pass name='custom'"):
        check_dataset("custom")


class NonResumableCallback(Callback):
    def on_train_start(self, state):
        self.epochs = 0

    def on_epoch_end(self, state):
        self.epochs += 1
        state.metrics["clock"] = time.perf_counter_ns()


class ResumableCallback(NonResumableCallback):
    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state_dict):
        self.epochs = state_dict["epochs"]


class NonResumableScheduler(Callback):
    def on_train_start(self, state):
        self.learning_rates = (0.1**power for power in itertools.count(2))

    def on_gradients(self, state):
        state.optimizer.param_groups[0]["lr"] = next(self.learning_rates)


def create_callback_class(**methods):
    return type("InvalidCallback", (Callback,), methods)


INVALID_CALLBACKS = [
    (object, "be a visionkit.engine.Callback"),
    (
        create_callback_class(on_epoch_ends=lambda self, state: None),
        "Unknown hook on_epoch_ends. Did you mean 'on_epoch_end'",
    ),
    (create_callback_class(on_step_end=lambda self: None), "complete a training run.*TypeError"),
    (create_callback_class(state_dict=lambda self: None), "from `state_dict`. Got None"),
    (
        create_callback_class(state_dict=lambda self: {"layer": nn.ReLU()}),
        "from `state_dict`.*contain a ReLU",
    ),
    (NonResumableCallback, "self.epochs is 2 after resuming, not 4"),
    (NonResumableScheduler, "resuming is exact. History column"),
]


@pytest.mark.parametrize(("callback", "clause"), INVALID_CALLBACKS)
def test_check_callback_rejects_invalid_callback(callback, clause):
    with pytest.raises(ContractError, match=clause):
        check_callback(callback)


def test_check_callback_accepts_valid_callback_and_removes_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check_callback(ResumableCallback())
    check_callback("checkpoint", folder="run")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("multilabel_loss", "message"),
    [
        (functional.binary_cross_entropy_with_logits, "ignore a label whose target is NaN"),
        (
            lambda logits, targets: functional.binary_cross_entropy_with_logits(logits, targets.nan_to_num()),
            "ignore a label",
        ),
        (
            lambda logits, targets: (
                (logits - logits.mean(1, True) - targets).square().mean().round(decimals=1)
            ),
            "each label independently",
        ),
    ],
)
def test_check_loss_rejects_invalid_multilabel_loss(multilabel_loss, message):
    class LossWithMultilabelVariant(nn.CrossEntropyLoss):
        def for_several_labels(self):
            return multilabel_loss

    with pytest.raises(ContractError, match=message):
        check_loss(LossWithMultilabelVariant())
