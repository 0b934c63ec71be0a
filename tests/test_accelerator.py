"""The simulated GPU accepts and rejects the same operations as a real GPU."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.accelerator import simulate_accelerator

DEVICE_MISMATCH = "same device"


@pytest.fixture
def feature_maps():
    with simulate_accelerator("mps"):
        yield torch.arange(36.0).view(2, 2, 3, 3).to("mps")


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda x: x + torch.ones(3), DEVICE_MISMATCH),
        (lambda x: torch.cat([x, x.cpu()]), DEVICE_MISMATCH),
        (lambda x: torch.stack([x.sum(), torch.tensor(1.0)]), DEVICE_MISMATCH),
        (lambda x: torch.tensor(1.0).add_(x.sum()), DEVICE_MISMATCH),
        (lambda x: torch.ones(40)[x.long()], DEVICE_MISMATCH),
        (lambda x: x.index_select(0, torch.tensor([0])), DEVICE_MISMATCH),
        (lambda x: x.__setitem__(torch.tensor([0]), torch.ones(2, 3, 3)), DEVICE_MISMATCH),
        (lambda x: nn.Conv2d(2, 2, 1)(x), DEVICE_MISMATCH),
        (lambda x: nn.CrossEntropyLoss(torch.ones(3))(x[0, 0], x[0, 0]), DEVICE_MISMATCH),
        (lambda x: x.double(), "float64"),
        (lambda x: x.sum(dtype=torch.float64), "float64"),
        (lambda x: torch.from_numpy(np.ones(2)).to(x.device), "float64"),
        (lambda x: torch.as_tensor(np.ones(2), device=x.device), "float64"),
        (lambda x: x[0].detach().numpy(), "to numpy"),
        (lambda x: np.asarray(x), "to numpy"),
        (lambda x: torch.rand(2, device=x.device, generator=torch.Generator()), "generator"),
        (lambda x: x.normal_(generator=torch.Generator()), "generator"),
        (lambda x: functional.adaptive_avg_pool2d(x, 7), "divisible"),
        (lambda x: functional.adaptive_max_pool2d(x, 6), "divisible"),
        (lambda x: functional.max_pool2d(x.contiguous(memory_format=torch.channels_last), 2), "contiguous"),
    ],
)
def test_simulator_rejects_invalid_operation(feature_maps, operation, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        operation(feature_maps)


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x * torch.tensor(2.0, dtype=torch.float64),
        lambda x: x[torch.tensor([1, 0])],
        lambda x: x[np.array([True, False])],
        lambda x: torch.empty_like(x).copy_(x.cpu()),
        lambda x: torch.ones(2, dtype=torch.float64).to(x),
        lambda x: x.new_ones(2),
        copy.deepcopy,
        lambda x: functional.adaptive_avg_pool2d(x, 6),
    ],
)
def test_valid_operation_matches_cpu_result(feature_maps, operation):
    result = operation(feature_maps)
    assert result.device == torch.device("mps:0")
    assert torch.equal(result.cpu(), operation(feature_maps.cpu()))


def test_module_moves_between_devices_in_place(feature_maps):
    layer = nn.Linear(3, 1)
    weight = layer.weight
    detached_weight = layer.weight.detach()
    layer.to(feature_maps.device)(feature_maps).sum().backward()
    assert (layer.weight is weight, weight.is_mps, weight.grad.is_mps, detached_weight.is_cpu) == (True,) * 4
    assert layer.cpu().weight.grad.numpy().tolist() == [[198, 210, 222]]


def test_device_generator_is_independent_of_cpu(feature_maps):
    cpu_rng_state = torch.get_rng_state()
    outputs = []
    for seed in (1, 1, 2):
        torch.mps.manual_seed(seed)
        outputs.append(functional.dropout(feature_maps).tolist())
    assert outputs[0] == outputs[1] != outputs[2]
    assert torch.equal(torch.get_rng_state(), cpu_rng_state)
