"""A loss that sets `uses_indices` receives the dataset index of each sample."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from tests.engine.helpers import make_engine, make_images, make_network, make_tensors
from tests.engine.test_micro_batching import limit_device_memory
from visionkit.datasets import open_data
from visionkit.engine.inputs import TensorData
from visionkit.tasks import MulticlassTask


class RecordingLoss:
    uses_indices = True

    def __init__(self):
        self.calls = []

    def __call__(self, logits, targets, indices=None):
        self.calls.append((targets, indices))
        return functional.cross_entropy(logits, targets)


class TwoHeadOutput(nn.Module):
    def forward(self, logits):
        return torch.stack([logits, logits], dim=1) if self.training else logits


@pytest.mark.parametrize(
    ("create_model", "options"),
    [
        pytest.param(make_network, {}, id="default"),
        pytest.param(
            make_network, {"accumulation": 2, "oversample": True}, id="accumulation and oversampling"
        ),
        pytest.param(make_network, {"augmentations": ["flip"]}, id="batch augmentation"),
        pytest.param(lambda: limit_device_memory(make_network(), 3), {}, id="micro-batching"),
        pytest.param(lambda: make_network().append(TwoHeadOutput()), {}, id="multiple heads"),
    ],
)
def test_indices_identify_each_target(create_model, options):
    inputs, labels = make_tensors(30)
    loss = RecordingLoss()
    make_engine(create_model(), loss=loss, **options).train((inputs, labels), 1)
    assert len(loss.calls) == 4
    for targets, indices in loss.calls:
        assert torch.equal(targets, labels[indices])


def test_indices_cover_training_split_and_are_omitted_in_validation():
    data = open_data(make_images())
    loss = RecordingLoss()
    make_engine(make_network(), loss=loss, augmentations=["mixup"]).train(data, 1)
    *training_indices, validation_indices = (indices for _, indices in loss.calls)
    assert sorted(torch.cat(training_indices).tolist()) == sorted(data.splits["train"].tolist())
    assert validation_indices is None


def test_subset_reports_parent_dataset_indices():
    inputs, labels = make_tensors(8)
    subset = TensorData(inputs, labels.numpy(), MulticlassTask(), dataset_indices=np.arange(100, 108))
    loss = RecordingLoss()
    make_engine(make_network(), loss=loss).train(subset, 1)
    [(targets, indices)] = loss.calls
    assert torch.equal(targets, labels[indices - 100])


def test_data_loader_provides_no_indices():
    loss = RecordingLoss()
    make_engine(make_network(), loss=loss).train(DataLoader(TensorDataset(*make_tensors(16)), 8), 1)
    assert [indices for _, indices in loss.calls] == [None, None]
